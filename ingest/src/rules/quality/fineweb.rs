//! The rules that FineWeb adds to Gopher's and C4's (Penedo et al. 2024).

use super::{Buffers, Outcome, at_least, at_most, is_terminal, split};

const SHORT_LINE_CHARS: usize = 30;

pub(super) fn check(text: &str, Buffers { words, repeats }: &mut Buffers) -> Outcome {
    let mut lines: Vec<_> = split(text, "\n").collect();
    let breaks = lines.len() - 1;
    lines.retain(|line| !line.trim_start().is_empty());

    let ended = lines.iter().filter(|line| line.ends_with(is_terminal)).count();
    at_least("fineweb:punctuated_lines", ended, lines.len(), 0.12, "of its lines end a sentence")?;
    let short = lines.iter().filter(|line| line.chars().nth(SHORT_LINE_CHARS).is_none()).count();
    at_most("fineweb:short_lines", short, lines.len(), 0.67, "of its lines are short")?;
    let repeated = repeats.duplicates(&lines).chars;
    let what = "of its characters are in duplicate lines";
    at_most("fineweb:duplicate_line_chars", repeated, text.chars().count() - breaks, 0.01, what)?;
    // Most texts have enough words even before their marks are split off.
    if text.split_ascii_whitespace().nth(4 * breaks).is_some() {
        return Ok(());
    }
    words.split(text);
    at_most("fineweb:list", breaks, words.len(), 0.3, "of its words are followed by a line break")
}
