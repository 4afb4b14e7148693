//! The code points that the two engines treat differently, since their Unicode tables are of
//! different years. A document that holds one goes to the reference engine.

/// First and last, rising.
#[rustfmt::skip]
const RANGES: &[(u32, u32)] = &[
    (0x88F, 0x88F), (0xC5C, 0xC5C), (0xCDC, 0xCDC), (0xA7CE, 0xA7CF), (0xA7D2, 0xA7D2),
    (0xA7D4, 0xA7D4), (0xA7F1, 0xA7F1), (0x10940, 0x10959), (0x10EC5, 0x10EC7), (0x11DB0, 0x11DE9),
    (0x16EA0, 0x16ED3), (0x16FF2, 0x16FF6), (0x187F8, 0x187FF), (0x18D09, 0x18DF2),
    (0x1E6C0, 0x1E6FF), (0x2B73A, 0x2B73F), (0x2CEA2, 0x2CEAD), (0x323B0, 0x33479),
];

const BLOCK: usize = 64;

pub(super) fn within(text: &str) -> bool {
    let disputed = |c: char| {
        let next = RANGES.partition_point(|&(_, last)| last < c as u32);
        RANGES.get(next).is_some_and(|&(first, _)| first <= c as u32)
    };
    // Each has three bytes or four, and the commonest of those (CJK) need no look.
    let may_start = |byte: &u8| matches!(byte, 0xE0..) && !matches!(byte, 0xE3..=0xE9);
    let holds = |(block, start): (&[u8], usize)| {
        let at = |(_, at): (&u8, usize)| text[at..].chars().next().is_some_and(disputed);
        !block.is_ascii() && block.iter().zip(start..).filter(|(byte, _)| may_start(byte)).any(at)
    };
    text.as_bytes().chunks(BLOCK).zip((0..).step_by(BLOCK)).any(holds)
}

#[test]
fn every_listed_code_point_is_seen_and_no_other() {
    for c in char::MIN..=char::MAX {
        let listed = RANGES.iter().any(|&(first, last)| (first..=last).contains(&(c as u32)));
        assert_eq!(within(&format!("{:1$}{c}", "", BLOCK - 1)), listed, "{c:?}");
    }
}
