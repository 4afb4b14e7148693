//! C4's rules (Raffel et al. 2020), which remove lines as well as documents.

use std::{borrow::Cow, sync::LazyLock};

use memchr::memmem::Finder;

use super::{
    Failure, Outcome, is_terminal, split,
    words::{Words, key},
};

const LEAST_WORDS: usize = 3;
const LEAST_SENTENCES: usize = 5;
const LONGEST_WORD: usize = 1000;
const POLICIES: [&str; 6] = [
    "terms of use",
    "privacy policy",
    "cookie policy",
    "uses cookies",
    "use of cookies",
    "use cookies",
];
/// A text without any of these has none of the phrases that the rules look for.
static CLUES: LazyLock<[Finder; 5]> = LazyLock::new(|| {
    ["lorem ipsum", "javascript", "cookie", "terms of use", "privacy policy"].map(Finder::new)
});

/// Whether a line must end like a sentence. FineWeb does without this rule.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum LineEnds {
    Punctuated,
    Any,
}

/// The lines that stay.
pub(super) fn clean(text: &str, ends: LineEnds, words: &mut Words) -> Outcome<String> {
    let lower = text.to_ascii_lowercase();
    let has_phrases = CLUES.iter().any(|clue| clue.find(lower.as_bytes()).is_some());
    let mut kept = String::with_capacity(text.len());
    let mut sentences = 0;
    for whole in split(text, "\n").map(str::trim) {
        let line = without_citations(whole);
        let is_punctuated = || line.ends_with(['.', '?', '!', '"', '\'']) && !line.ends_with("...");
        let is_long = |word: &str| word.chars().nth(LONGEST_WORD).is_some();
        if (ends == LineEnds::Punctuated && !is_punctuated())
            || whole.split_whitespace().nth(LEAST_WORDS - 1).is_none()
            || (whole.len() > LONGEST_WORD && long_runs(whole).any(is_long))
        {
            continue;
        }
        let lower = if has_phrases { line.to_ascii_lowercase() } else { String::new() };
        if has_phrases && lower.contains("lorem ipsum") {
            return Err(Failure { rule: "c4:lorem_ipsum", cause: "it has \"lorem ipsum\"".into() });
        } else if has_phrases && lower.contains("javascript") {
            continue;
        } else if memchr::memchr(b'{', line.as_bytes()).is_some() {
            return Err(Failure {
                rule: "c4:curly_bracket",
                cause: "it has a curly bracket".into(),
            });
        } else if has_phrases && POLICIES.iter().any(|phrase| lower.contains(phrase)) {
            continue;
        }
        if sentences < LEAST_SENTENCES {
            sentences += count_sentences(&line, words);
        }
        kept.push_str(&line);
        kept.push('\n');
    }
    if sentences < LEAST_SENTENCES {
        let cause =
            format!("its good lines have {sentences} sentences, and need {LEAST_SENTENCES}");
        return Err(Failure { rule: "c4:sentences", cause });
    }
    kept.truncate(kept.trim_end().len());
    kept.drain(..kept.len() - kept.trim_start().len());
    Ok(kept)
}

/// The words of a line, unless its spaces show at a glance that none is too long.
fn long_runs(line: &str) -> impl Iterator<Item = &str> {
    let mut blocks = line.as_bytes().chunks_exact(LONGEST_WORD / 2);
    let is_doubtful = blocks.any(|block| !block.contains(&b' '));
    is_doubtful.then(|| line.split_whitespace()).into_iter().flatten()
}

/// Removes Wikipedia's marks: `[1]`, `[edit]` and `[citation needed]`.
fn without_citations(line: &str) -> Cow<'_, str> {
    let mut kept = String::new();
    let mut from = 0;
    for open in memchr::memchr_iter(b'[', line.as_bytes()) {
        let inside = &line[open + 1..];
        let named = ["edit", "citation needed"].iter().find_map(|name| inside.strip_prefix(name));
        let rest = named.unwrap_or_else(|| inside.trim_start_matches(|c: char| c.is_ascii_digit()));
        if rest.starts_with(']') {
            kept.push_str(&line[from..open]);
            from = line.len() - rest.len() + 1;
        }
    }
    if from == 0 { line.into() } else { (kept + &line[from..]).into() }
}

/// A sentence starts at the line's start, and at the first word after each terminal mark.
fn count_sentences(line: &str, words: &mut Words) -> usize {
    words.split(line);
    let (mut sentences, mut ended) = (usize::from(words.len() > 0), false);
    for word in &words.keys {
        let bytes = word.to_le_bytes();
        let mark = str::from_utf8(&bytes).ok().and_then(|word| word.chars().next());
        let mark = mark.filter(|c| !c.is_alphanumeric() && key(&bytes, 0..c.len_utf8()) == *word);
        match mark {
            Some(mark) => ended |= is_terminal(mark),
            None => sentences += usize::from(std::mem::take(&mut ended)),
        }
    }
    sentences
}
