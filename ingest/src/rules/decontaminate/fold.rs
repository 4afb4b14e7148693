//! A text's letters and digits alone, without case, accents or width.

use std::sync::LazyLock;

use icu_normalizer::DecomposingNormalizerBorrowed;

const BLOCK: usize = 32;
/// The length in [`COMMON`] of a character that folds to more than three bytes.
const TOO_LONG: u8 = u8::MAX;

/// What each ASCII character becomes, or 0.
static ASCII: [u8; 256] = {
    let (mut table, mut byte) = ([0; 256], 0_u8);
    while byte < 128 {
        table[byte as usize] = byte.to_ascii_lowercase() * byte.is_ascii_alphanumeric() as u8;
        byte += 1;
    }
    table
};

/// For each character below U+10000, up to three bytes and then their number.
static COMMON: LazyLock<Vec<[u8; 4]>> = LazyLock::new(|| {
    let mut bytes = Vec::new();
    let entry = |code| {
        bytes.clear();
        char::from_u32(code).into_iter().for_each(|c| fold_char(c, &mut bytes));
        let length = if bytes.len() > 3 { TOO_LONG } else { bytes.len() as u8 };
        bytes.resize(3, 0);
        [bytes[0], bytes[1], bytes[2], length]
    };
    (0..0x1_0000).map(entry).collect()
});

/// Appends the folded text. A letter of any alphabet takes one byte, a kana two and a Chinese
/// character three, so that the same number of bytes says about as much in every script.
pub(super) fn fold(mut text: &str, out: &mut Vec<u8>) {
    out.reserve(text.len());
    // A block of two-byte characters may grow by half, and the last write may be four bytes wide.
    let mut block = [0; 256];
    while !text.is_empty() {
        let mut length = 0_u8;
        while length < 128
            && let Some(ascii) = text.as_bytes().first_chunk::<BLOCK>()
            && ascii.is_ascii()
        {
            for byte in ascii {
                let folded = ASCII[usize::from(*byte)];
                block[usize::from(length)] = folded;
                length = length.wrapping_add(u8::from(folded != 0));
            }
            text = &text[BLOCK..];
        }
        let mut length = usize::from(length);
        if length < 128 {
            let (mixed, rest) = text.split_at(text.floor_char_boundary(BLOCK));
            for c in mixed.chars() {
                let entry = match c.is_ascii() {
                    true => [ASCII[c as usize], 0, 0, u8::from(ASCII[c as usize] != 0)],
                    false => COMMON.get(c as usize).copied().unwrap_or([TOO_LONG; 4]),
                };
                if entry[3] == TOO_LONG {
                    out.extend_from_slice(&block[..std::mem::take(&mut length)]);
                    fold_char(c, out);
                } else {
                    block[length..length + 4].copy_from_slice(&entry);
                    length += usize::from(entry[3]);
                }
            }
            text = rest;
        }
        out.extend_from_slice(&block[..length]);
    }
}

fn fold_char(c: char, out: &mut Vec<u8>) {
    let [low, middle, ..] = u32::from(c).to_le_bytes();
    // These are the bulk of the table, and have neither case nor decomposition.
    if ('\u{3400}'..'\u{4DC0}').contains(&c) || ('\u{4E00}'..'\u{A000}').contains(&c) {
        return out.extend([0x80, middle, low]);
    }
    let parts = DecomposingNormalizerBorrowed::new_nfkd().normalize_iter([c].into_iter());
    // Going by way of capitals makes ß ss, and both Greek sigmas one.
    let parts = parts.flat_map(char::to_lowercase).flat_map(char::to_uppercase);
    for c in parts.flat_map(char::to_lowercase).filter(|c| c.is_alphanumeric()) {
        let [low, middle, high, _] = u32::from(c).to_le_bytes();
        match u32::from(c) {
            ..0x80 => out.push(low),
            0x3040..0x3100 => out.extend([0x80, low]),
            0x3100.. => out.extend([0x80 | high, middle, low]),
            _ => out.push(0x80 | low),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn folded(text: &str) -> Vec<u8> {
        let mut out = Vec::new();
        fold(text, &mut out);
        out
    }

    #[test]
    fn spellings_of_one_text_fold_alike() {
        for (a, b) in [
            ("The “ﬁrst” Straße, No. 7", "the first\nSTRASSE no７"),
            ("caf\u{e9} ΟΔΟΣ Привет", "CAFE\u{301} οδος ПРИВЕТ"),
            ("北京，是首都。", "北 京, 是首都"),
            ("データ、ですか？", "ﾃﾞｰﾀ ですか?"),
            ("한국", "\u{1112}\u{1161}\u{11ab}\u{1100}\u{116e}\u{11a8}"),
        ] {
            assert_eq!(folded(a), folded(b), "{a}");
        }
        assert_ne!(folded("北京"), folded("南京"));
    }

    #[test]
    fn blocks_fold_as_their_characters_do() {
        let mut rng = fastrand::Rng::with_seed(0);
        for rare in [2, 10, 300] {
            let any = |_| match rng.u32(..rare) {
                0 => rng.char('\u{80}'..'\u{1FFFF}'),
                _ => rng.char('\0'..'\u{80}'),
            };
            let text: String = (0..5000).map(any).collect();
            let mut expected = Vec::new();
            text.chars().for_each(|c| fold_char(c, &mut expected));
            assert_eq!(folded(&text), expected);
        }
    }
}
