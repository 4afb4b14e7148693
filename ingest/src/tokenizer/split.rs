//! A text to its words, by the fast engine's pre-tokenizer.

use tokenizers_fast::{
    SplitDelimiterBehavior::Isolated,
    pipeline::{PipelinePreTokenizer, PreTokenizer, PreTokenizerScratch, Span},
};

#[derive(Default)]
pub(super) struct Splitter {
    scratch: PreTokenizerScratch,
    parts: Vec<Span>,
    words: Vec<Span>,
}

impl Splitter {
    pub(super) fn words(
        &mut self,
        rules: &PipelinePreTokenizer,
        text: &str,
    ) -> tokenizers::Result<&[Span]> {
        let Self { scratch, parts, words } = self;
        u32::try_from(text.len())?;
        words.clear();
        let Some((digits, pattern)) = digits_and_pattern(rules) else {
            rules.pre_tokenize(text, scratch, words)?;
            return Ok(words);
        };
        parts.clear();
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
fn digits_and_pattern(
    rules: &PipelinePreTokenizer,
) -> Option<(&impl PreTokenizer, &impl PreTokenizer)> {
    use PipelinePreTokenizer::{Digits, Sequence, Split};
    let Sequence(steps) = rules else { return None };
    match steps.pre_tokenizers() {
        [Digits(digits), Split(pattern)] if pattern.behavior == Isolated => Some((digits, pattern)),
        _ => None,
    }
}
