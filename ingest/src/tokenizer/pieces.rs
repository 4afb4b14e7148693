//! Cutting a long text for the reference engine, which needs over a hundred bytes of memory for
//! each byte that it is given at once.

const PIECE_BYTES: usize = 16 << 10;
/// The text on each side of a cut that must give the same ids apart as together.
const CONTEXT_BYTES: usize = 128;
/// The places tried before a piece grows.
const TRIES: usize = 3;

/// Takes a piece from the start of `text`. It ends where a word does and `encode` shows no change,
/// or else with the text.
pub(super) fn next<'a>(text: &mut &'a str, encode: impl Fn(&str) -> Option<Vec<u32>>) -> &'a str {
    let whole = *text;
    let harmless = |&(end, start): &(usize, usize)| {
        let from = whole.floor_char_boundary(end - CONTEXT_BYTES);
        let to = whole.ceil_char_boundary(start + CONTEXT_BYTES);
        let apart = encode(&whole[from..end]).zip(encode(&whole[start..to]));
        apart.is_some_and(|(left, right)| encode(&whole[from..to]) == Some([left, right].concat()))
    };
    let word_ends = |from: usize| {
        let near = whole.as_bytes()[from..from + PIECE_BYTES].windows(3).zip(from + 1..);
        let lone_space = |bytes: &[u8]| bytes[0] > b' ' && bytes[2] > b' ';
        let ends = near.filter(move |(bytes, _)| b" \n".contains(&bytes[1]) && lone_space(bytes));
        ends.map(|(_, at)| at).take(TRIES)
    };
    // The space goes with the next word, stays with this one, or is put back by the tokenizer.
    let cuts = |at| [(at, at), (at + 1, at + 1), (at, at + 1)];
    let places = (PIECE_BYTES..whole.len().saturating_sub(PIECE_BYTES)).step_by(PIECE_BYTES);
    let cut = places.flat_map(word_ends).flat_map(cuts).find(harmless);
    let (end, start) = cut.unwrap_or((whole.len(), whole.len()));
    *text = &whole[start..];
    &whole[..end]
}
