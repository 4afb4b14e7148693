//! Puts pieces that are no longer than a row into rows, without cutting any.

use std::collections::BTreeSet;

use shardmill_shards::vectorized;

use super::{Piece, Row};

/// A row is filled from so many of the next pieces only, so that they lie near each other.
const NEARBY_PIECES: usize = 64;
/// In version 1, the next pieces also make up at least this many rows.
const NEARBY_ROWS: u64 = 16;
/// The next piece is taken without a search while this many of its length would fit.
const SMALL: u32 = 4;

/// `version` is that of the sample order.
pub(super) fn fit(pieces: &[Piece], width: u64, version: u32) -> Vec<Row> {
    if version == 1 { longest_first(pieces, width) } else { in_order_if_small(pieces, width) }
}

/// Each row starts with the earliest piece left. It goes on with the earliest if that is small, and
/// otherwise with the longest that fits. Short documents so stay in their order, and in few frames.
fn in_order_if_small(pieces: &[Piece], width: u64) -> Vec<Row> {
    // No row has over 2^24 tokens. The lengths past the end fit none.
    let lengths = pieces.iter().map(|piece| piece.len as u32).chain([u32::MAX; NEARBY_PIECES]);
    let (mut lengths, mut order) = (Vec::from_iter(lengths), Vec::from_iter(0..pieces.len()));
    let (mut rows, mut next) = (Vec::new(), 0);
    while next < pieces.len() {
        let (first, mut room) = (next, width as u32 - lengths[next]);
        next += 1;
        while let Some(nearby) = lengths[next..].first_chunk() {
            if nearby[0] > room / SMALL {
                let Some(best) = longest_within(nearby, room) else { break };
                lengths[next..=next + best].rotate_right(1);
                order[next..=next + best].rotate_right(1);
            }
            (next, room) = (next + 1, room - lengths[next]);
        }
        rows.push(order[first..next].iter().map(|&at| pieces[at]).collect());
    }
    rows
}

/// The place of the longest of `lengths` that fits `room`, and of the earliest among equals.
fn longest_within(lengths: &[u32; NEARBY_PIECES], room: u32) -> Option<usize> {
    const PLACES: u32 = NEARBY_PIECES as u32;
    // The place goes in the low bits, so that the search needs no branch.
    let key = |(&length, place): (&u32, u32)| match length <= room {
        true => length * PLACES + (PLACES - 1 - place),
        false => 0,
    };
    let best = vectorized(|| lengths.iter().zip(0..).map(key).fold(0, u32::max));
    (best > 0).then_some((PLACES - 1 - best % PLACES) as usize)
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
        let (mut row, mut room) = (Row::new(), width);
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
