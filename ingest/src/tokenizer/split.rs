//! A text to its words, by the engine's pre-tokenizer.

use tokenizers::{
    SplitDelimiterBehavior::Isolated,
    pipeline::{PreTokenize, PreTokenizer, PreTokenizerScratch, Span},
};

use super::boundaries::Boundaries;

#[derive(Default)]
pub(super) struct Splitter {
    scratch: PreTokenizerScratch,
    parts: Vec<Span>,
    words: Vec<Span>,
}

impl Splitter {
    pub(super) fn words(
        &mut self,
        rules: &PreTokenizer,
        boundaries: Option<&Boundaries>,
        text: &str,
    ) -> tokenizers::Result<&[Span]> {
        let Self { scratch, parts, words } = self;
        u32::try_from(text.len())?;
        words.clear();
        parts.clear();
        if let Some(boundaries) = boundaries {
            rules.pre_tokenize(text, scratch, parts)?;
            parts.iter().for_each(|part| boundaries.cut_quickly(text, *part, words));
            return Ok(words);
        }
        let Some((digits, pattern)) = digits_and_pattern(rules) else {
            rules.pre_tokenize(text, scratch, words)?;
            return Ok(words);
        };
        digits.pre_tokenize(text, scratch, parts)?;
        for part in parts {
            // The engine would run the pattern on each digit, at the cost of a whole line.
            if part.end - part.start == 1 {
                words.push(*part);
                continue;
            }
            let first = words.len();
            pattern.pre_tokenize(&text[part.range()], scratch, words)?;
            for word in &mut words[first..] {
                (word.start, word.end) = (word.start + part.start, word.end + part.start);
            }
        }
        Ok(words)
    }
}

/// The two steps of rules such as SmolLM2's, of which the second cuts and never removes.
fn digits_and_pattern(rules: &PreTokenizer) -> Option<(&impl PreTokenize, &impl PreTokenize)> {
    use PreTokenizer::{Digits, Sequence, Split};
    let Sequence(steps) = rules else { return None };
    match steps.pre_tokenizers() {
        [Digits(digits), Split(pattern)] if pattern.behavior == Isolated => Some((digits, pattern)),
        _ => None,
    }
}
