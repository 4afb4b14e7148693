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

pub(super) fn within(text: &str) -> bool {
    let disputed = |c: char| {
        let next = RANGES.partition_point(|&(_, last)| last < c as u32);
        RANGES.get(next).is_some_and(|&(first, _)| first <= c as u32)
    };
    !text.is_ascii() && text.chars().any(disputed)
}
