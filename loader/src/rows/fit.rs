//! Puts pieces that are no longer than a row into rows, without cutting any.

use std::collections::BTreeSet;

use super::{Piece, Row};

/// A row is filled from so many of the next pieces only, so that they lie near each other.
const NEARBY_PIECES: usize = 64;
/// In version 1, the next pieces also make up at least this many rows.
const NEARBY_ROWS: u64 = 16;
/// The next piece is taken without a search while this many of its length would fit.
const SMALL: u64 = 4;

/// `version` is that of the sample order.
pub(super) fn fit(pieces: &[Piece], width: u64, version: u32) -> Vec<Row> {
    if version == 1 { longest_first(pieces, width) } else { in_order_if_small(pieces, width) }
}

/// Each row starts with the earliest piece left. It goes on with the earliest if that is small, and
/// otherwise with the longest that fits. Short documents so stay in their order, and in few frames.
fn in_order_if_small(pieces: &[Piece], width: u64) -> Vec<Row> {
    let (mut pieces, mut rows) = (pieces.to_vec(), Vec::new());
    let mut left = &mut pieces[..];
    while !left.is_empty() {
        let (mut taken, mut room) = (1, width - left[0].len);
        while let Some(next) = left.get(taken) {
            if next.len * SMALL > room {
                let nearby = left[taken..].iter().take(NEARBY_PIECES).zip((0..NEARBY_PIECES).rev());
                // The place goes in the low bits, so that the search needs no branch.
                let key = |(piece, from_end): (&Piece, usize)| match piece.len <= room {
                    true => piece.len as usize * NEARBY_PIECES + from_end,
                    false => 0,
                };
                let best @ 1.. = nearby.map(key).fold(0, usize::max) else { break };
                left[taken..taken + NEARBY_PIECES - best % NEARBY_PIECES].rotate_right(1);
            }
            (taken, room) = (taken + 1, room - left[taken].len);
        }
        let row;
        (row, left) = left.split_at_mut(taken);
        rows.push(row.to_vec());
    }
    rows
}

/// Each row starts with the earliest piece left, then takes the longest that fits until none does.
fn longest_first(pieces: &[Piece], width: u64) -> Vec<Row> {
    // Of equal lengths the earliest sorts last, and so is taken first.
    let entry = |at: usize| (pieces[at].len, usize::MAX - at);
    let (mut nearby, mut tokens, mut next, mut rows) = (BTreeSet::new(), 0, 0, Vec::new());
    for first in 0..pieces.len() {
        while next < pieces.len() && (nearby.len() < NEARBY_PIECES || tokens < NEARBY_ROWS * width)
        {
            nearby.insert(entry(next));
            tokens += pieces[next].len;
            next += 1;
        }
        let (mut row, mut room) = (Vec::new(), width);
        let mut chosen = nearby.get(&entry(first)).copied();
        while let Some((len, from_end)) = chosen {
            nearby.remove(&(len, from_end));
            row.push(pieces[usize::MAX - from_end]);
            (room, tokens) = (room - len, tokens - len);
            chosen = nearby.range(..=(room, usize::MAX)).next_back().copied();
        }
        if !row.is_empty() {
            rows.push(row);
        }
    }
    rows
}
