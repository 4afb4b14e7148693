//! The code points that the two engines may treat differently, since their Unicode tables are of
//! different years. Text around one goes to the reference engine.

/// First and last, rising. `docs/ingest.md` lists them too.
#[rustfmt::skip]
const RANGES: &[(usize, usize)] = &[
    (0x61D, 0x61D), (0x7FD, 0x7FD), (0x88F, 0x88F), (0x897, 0x89F), (0x8CA, 0x8D3), (0x9FD, 0x9FE),
    (0xA76, 0xA76), (0xC3C, 0xC3C), (0xC5C, 0xC5C), (0xC77, 0xC77), (0xC84, 0xC84), (0xCDC, 0xCDC),
    (0xD3B, 0xD3C), (0xEBA, 0xEBA), (0x166D, 0x166D), (0x1715, 0x1715), (0x1ABF, 0x1ADD),
    (0x1AE0, 0x1AEB), (0x1B4E, 0x1B4F), (0x1B7D, 0x1B7F), (0x1DF6, 0x1DFA), (0x2E43, 0x2E4F),
    (0x2E52, 0x2E5D), (0x32FF, 0x32FF), (0xA7CE, 0xA7CF), (0xA7D2, 0xA7D2), (0xA7D4, 0xA7D4),
    (0xA7F1, 0xA7F4), (0xA82C, 0xA82C), (0xAB69, 0xAB69), (0x105C9, 0x12FF2), (0x1611E, 0x16FF6),
    (0x187F8, 0x18DF2), (0x1CCD6, 0x1CCF9), (0x1E030, 0x1E95F), (0x1F16C, 0x1F16C),
    (0x1FBF0, 0x1FBF9), (0x2B73A, 0x2B73F), (0x2CEA2, 0x2CEAD), (0x323B0, 0x33479),
];

const WORDS: usize = RANGES[RANGES.len() - 1].1 / 64 + 1;
/// A bit for each code point.
static DISPUTED: [u64; WORDS] = {
    let (mut bits, mut range) = ([0; WORDS], 0);
    while range < RANGES.len() {
        let (mut point, last) = RANGES[range];
        while point <= last {
            bits[point / 64] |= 1 << (point % 64);
            point += 1;
        }
        range += 1;
    }
    bits
};

/// Text is passed over in blocks of this many bytes, while they are ASCII.
const BLOCK: usize = 128;

pub(super) fn within(text: &str) -> bool {
    let disputed = |c: char| {
        DISPUTED.get(c as usize / 64).is_some_and(|bits| bits >> (c as u32 % 64) & 1 == 1)
    };
    let holds = |(block, at): (&[u8], usize)| {
        let whole = || &text[text.floor_char_boundary(at)..text.floor_char_boundary(at + BLOCK)];
        !block.is_ascii() && may_hold(whole().as_bytes()) && whole().chars().any(disputed)
    };
    text.as_bytes().chunks(BLOCK).zip((0..).step_by(BLOCK)).any(holds)
}

/// Whether a character starts as a disputed one does, as Chinese and Japanese ones do not. Without
/// a branch, it looks at many bytes at once.
fn may_hold(bytes: &[u8]) -> bool {
    bytes.iter().zip(bytes.get(1..).unwrap_or_default()).fold(false, |any, (&first, &second)| {
        any | (first == 0xD8)
            | (first.wrapping_sub(0xDF) < 3)
            | (first == 0xE2) & (second == 0xB9)
            | (first == 0xE3) & (second == 0x8B)
            | (first == 0xEA)
            | (first == 0xF0)
    })
}

#[test]
fn every_listed_code_point_is_seen_and_no_other() {
    let mut text = " ".repeat(BLOCK - 1);
    for c in char::MIN..=char::MAX {
        let listed = RANGES.iter().any(|&(first, last)| (first..=last).contains(&(c as usize)));
        text.replace_range(BLOCK - 1.., c.encode_utf8(&mut [0; 4]));
        assert_eq!(within(&text), listed, "{c:?}");
    }
}
