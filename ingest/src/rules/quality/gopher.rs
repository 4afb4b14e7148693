//! Gopher's quality rules (Rae et al. 2021).

use memchr::{memchr_iter, memmem};

use super::{
    Buffers, Failure, Outcome, at_least, at_most, split,
    words::{Words, key},
};

const STOP_WORDS: [&str; 8] = ["the", "be", "to", "of", "and", "that", "have", "with"];

/// The cheap rules come first. `is_foreign` says whether the text is in another language.
pub(super) fn check(text: &str, buffers: &mut Buffers, is_foreign: impl Fn() -> bool) -> Outcome {
    let Buffers { words, repeats } = buffers;
    let chars = text.chars().count();
    let lines: Vec<_> = split(text.strip_suffix('\n').unwrap_or(text), "\n").collect();
    repeats.check_lines(text, &lines, chars)?;

    let bullets = lines.iter().filter(|line| line.trim_start().starts_with(['•', '-'])).count();
    at_most("gopher:bullet_lines", bullets, lines.len(), 0.9, "of its lines start with a bullet")?;
    let ends = lines.iter().map(|line| line.trim_end());
    let cut = ends.filter(|line| line.ends_with("...") || line.ends_with('…')).count();
    at_most("gopher:ellipsis_lines", cut, lines.len(), 0.3, "of its lines end in an ellipsis")?;

    words.split(text);
    let count = words.len() - words.marks;
    if !(50..=100_000).contains(&count) {
        let cause = format!("it has {count} words, and needs 50 to 100,000");
        return Err(Failure { rule: "gopher:word_count", cause });
    }
    let hashes = memchr_iter(b'#', text.as_bytes()).count();
    at_most("gopher:hashes", hashes, words.len(), 0.1, "of its words are hash signs")?;
    let ellipses = ["...", "…"].map(|mark| memmem::find_iter(text.as_bytes(), mark).count());
    let ellipses = ellipses.iter().sum();
    at_most("gopher:ellipses", ellipses, words.len(), 0.1, "of its words are ellipses")?;
    let lettered = words.len() - words.letterless;
    let what = "of its words and punctuation marks have a letter";
    at_least("gopher:alphabetic_words", lettered, words.len(), 0.8, what)?;
    check_english(words).or_else(|failure| if is_foreign() { Ok(()) } else { Err(failure) })?;
    repeats.check_grams(words, chars)
}

/// The two rules that good text in another language would fail.
fn check_english(words: &Words) -> Outcome {
    let chars = words.offsets[words.len()] as usize - words.mark_chars;
    let mean = chars as f64 / (words.len() - words.marks) as f64;
    if !(3.0..=10.0).contains(&mean) {
        let cause = format!("its mean word has {mean:.1} characters, and needs 3 to 10");
        return Err(Failure { rule: "gopher:word_length", cause });
    }
    let stop_words = STOP_WORDS.map(|word| key(word.as_bytes(), 0..word.len()));
    let mut found = words.keys.iter().filter(|word| stop_words.contains(word));
    if found.next().is_some_and(|first| found.any(|other| other != first)) {
        return Ok(());
    }
    let cause = format!("it has fewer than two of the words {}", STOP_WORDS.join(", "));
    Err(Failure { rule: "gopher:stop_words", cause })
}
