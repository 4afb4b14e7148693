//! A text's language, as `whatlang` tells it from a sample.

use whatlang::{Detector, Script};

use super::script::{is_latin, is_other_script};
use crate::options::CODES;

/// The sample is taken at several places, so that a menu or a licence does not decide.
const WINDOWS: usize = 4;
const WINDOW_BYTES: usize = 256;
/// One sentence is seldom told reliably, so it gets the likeliest language.
const SHORT_BYTES: usize = 128;

/// The two-letter code of the text's language, or `None` if that cannot be told.
pub(crate) fn detect(text: &str) -> Option<&'static str> {
    let latin = is_latin(text);
    if latin && is_plainly_english(text) {
        return Some("en");
    }
    let sample = sample(text, latin);
    let found = whatlang::detect(&sample)?;
    let (code, _) = CODES.iter().find(|(_, language)| *language == found.lang())?;
    // An unknown language is about as far from many known ones. A close call between two that both
    // stand out, such as Danish and Norwegian, goes to the better.
    let is_one_of_two = || {
        let second = Detector::with_denylist(vec![found.lang()]).detect(&sample);
        second.is_some_and(|second| second.is_reliable())
    };
    // Where kana are few, the library doubts only whether it is Chinese or Japanese.
    let needs_no_proof = text.len() <= SHORT_BYTES || found.script() == Script::Mandarin;
    (needs_no_proof || found.is_reliable() || is_one_of_two()).then_some(code)
}

/// The text cut into [`WINDOWS`] parts, or whole if it is short.
fn parts(text: &str) -> impl Iterator<Item = &str> {
    let count = if text.len() > WINDOWS * WINDOW_BYTES { WINDOWS } else { 1 };
    let cut = move |part| text.floor_char_boundary(text.len() * part / count);
    (0..count).map(move |part| &text[cut(part)..cut(part + 1)])
}

/// The middle of each part.
fn windows(text: &str) -> impl Iterator<Item = &str> {
    parts(text).map(|part| {
        let spare =
            if part.len() == text.len() { 0 } else { part.len() - WINDOW_BYTES.min(part.len()) };
        &part[part.floor_char_boundary(spare / 2)..part.ceil_char_boundary(part.len() - spare / 2)]
    })
}

/// In a text of another script, Latin names and markup are left out.
fn sample(text: &str, latin: bool) -> String {
    if latin {
        return windows(text).collect::<Vec<_>>().join(" ");
    }
    let mut sample = String::new();
    for part in parts(text) {
        let words = part.split(|c| !is_other_script(c)).filter(|word| !word.is_empty());
        sample.extend(words.flat_map(|word| word.chars().chain([' '])).take(WINDOW_BYTES / 2));
    }
    sample
}

/// Whether the sample is full of words that only English uses often. This spares most of a crawl
/// the comparison with every Latin language, which costs more than tokenizing it.
fn is_plainly_english(text: &str) -> bool {
    #[rustfmt::skip]
    const MARKERS: [&str; 32] = [
        "the", "and", "of", "that", "with", "this", "which", "from", "have", "you", "not", "it",
        "they", "were", "been", "would", "their", "there", "when", "what", "should", "can", "if",
        "or", "your", "she", "his", "are", "but", "its", "than", "these",
    ];
    const fn pack(word: &[u8]) -> u64 {
        let (mut packed, mut at) = (0, 0);
        while at < word.len() {
            packed = packed << 8 | (word[at] | 0x20) as u64;
            at += 1;
        }
        packed
    }
    let markers = MARKERS.map(|word| pack(word.as_bytes()));
    let (mut words, mut hits, mut kinds) = (0, 0, 0_u32);
    for window in windows(text) {
        let is_gap = |byte: &u8| byte.is_ascii() && !byte.is_ascii_alphabetic();
        for word in window.as_bytes().split(is_gap).filter(|word| word.len() > 1) {
            words += 1;
            let word = pack(word);
            if let Some(marker) = markers.iter().position(|marker| *marker == word) {
                hits += 1;
                kinds |= 1 << marker;
            }
        }
    }
    kinds.count_ones() >= (1 + words / 8).clamp(2, 4) && 8 * hits >= words
}
