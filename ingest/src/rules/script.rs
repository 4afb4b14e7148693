//! Whether a text is written in Latin letters.

/// Whether `c` belongs to a script other than Latin. Punctuation, symbols and emoji belong to none.
pub(super) fn is_other_script(c: char) -> bool {
    matches!(u32::from(c),
        0x370..=0x1CFF
        | 0x1F00..=0x1FFF
        | 0x2C80..=0x2DFF
        | 0x3041..=0xA6FF
        | 0xA800..=0xD7FF
        | 0xF900..=0xFAFF
        | 0xFB13..=0xFDFF
        | 0xFE70..=0xFEFC
        | 0xFF66..=0xFFDC
        | 0x1_0000..=0x1_BFFF
        | 0x1_E000..=0x1_EFFF
        | 0x2_0000..=0x3_FFFF)
}

/// Whether other scripts have less than a quarter of the bytes of the letters.
///
/// The bar is low, because texts in every script are full of Latin names, links and markup, and the
/// reverse is rare.
pub(super) fn is_latin(text: &str) -> bool {
    if text.is_ascii() {
        return true;
    }
    let bytes = text.as_bytes();
    let latin = count(bytes, |byte| byte.is_ascii_alphabetic());
    if 3 * count(bytes, |byte| !byte.is_ascii()) <= latin {
        return true;
    }
    let mut other = 0;
    !text.chars().filter(|c| is_other_script(*c)).any(|c| {
        other += c.len_utf8();
        3 * other > latin
    })
}

/// Counts in blocks whose sums fit a byte, which the compiler turns into vector instructions.
fn count(bytes: &[u8], test: impl Fn(u8) -> bool) -> usize {
    let block = |block: &[u8]| block.iter().map(|byte| u8::from(test(*byte))).sum::<u8>();
    bytes.chunks(192).map(block).map(usize::from).sum()
}
