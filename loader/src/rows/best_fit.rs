//! Packs documents into rows, cutting only those that are longer than a row.

use std::collections::BTreeSet;

use super::{Piece, Row};

/// A row is filled from the next pieces only, so that its tokens lie near each other in storage:
/// at least this many pieces, and at least this many rows' worth.
const NEARBY_PIECES: usize = 64;
const NEARBY_ROWS: u64 = 16;
/// A gap under this share of a row stays padding: so short a fragment teaches nothing.
const SMALLEST_FILLER: u64 = 64;

/// Rows of at most `width` tokens, in the order of their first tokens. `documents` are in order.
pub(super) fn pack(documents: &[Piece], width: u64) -> Vec<Row> {
    let (mut full, mut short) = (Vec::new(), Vec::new());
    let mut rows = Vec::new();
    for &document in documents {
        let mut rest = document;
        while rest.len > width {
            full.push(rest.take(width));
        }
        short.push(rest);
    }
    fit(&short, width, &mut rows);
    fill(&mut rows, &mut full, width);
    rows.extend(full.into_iter().map(|piece| vec![piece]));
    rows.sort_unstable_by_key(|row| row[0].start);
    rows
}

/// The same, but a document longer than `width` is a row of its own, still at its full length.
pub(super) fn pack_whole(documents: &[Piece], width: u64) -> Vec<Row> {
    let (long, short): (Vec<Piece>, _) = documents.iter().partition(|piece| piece.len > width);
    let mut rows = long.into_iter().map(|piece| vec![piece]).collect();
    fit(&short, width, &mut rows);
    rows.sort_unstable_by_key(|row: &Row| row[0].start);
    rows
}

/// Each row starts with the earliest piece left, then takes the longest that fits until none does.
fn fit(pieces: &[Piece], width: u64, rows: &mut Vec<Row>) {
    // Of equal lengths the earliest sorts last, and so is taken first.
    let entry = |at: usize| (pieces[at].len, usize::MAX - at);
    let (mut nearby, mut tokens, mut next) = (BTreeSet::new(), 0, 0);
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
}

/// Cuts up as many of the long documents' `full` rows as vanish into the gaps of `rows`. Where most
/// documents are over half a row, no arrangement of whole pieces could close those gaps.
fn fill(rows: &mut [Row], full: &mut Vec<Piece>, width: u64) {
    let gap = |row: &Row| {
        let room = width - row.iter().map(|piece| piece.len).sum::<u64>();
        if room * SMALLEST_FILLER >= width { room } else { 0 }
    };
    let count = (rows.iter().map(gap).sum::<u64>() / width).min(full.len() as u64);
    let mut filler = super::joined(full.drain(full.len() - count as usize..));
    filler.reverse();
    for row in rows {
        let mut room = gap(row);
        while let Some(piece) = filler.last_mut().filter(|_| room > 0) {
            let len = room.min(piece.len);
            row.push(piece.take(len));
            room -= len;
            filler.pop_if(|piece| piece.len == 0);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn documents(lengths: impl Iterator<Item = u64>) -> Vec<Piece> {
        let mut end = 0;
        let place = |len| {
            end += len;
            Piece { start: end - len, len, follows: false }
        };
        lengths.map(place).collect()
    }

    fn padding(documents: &[Piece], width: u64) -> f64 {
        let tokens: u64 = documents.iter().map(|document| document.len).sum();
        1.0 - tokens as f64 / (pack(documents, width).len() as u64 * width) as f64
    }

    #[test]
    fn every_token_is_placed_once_and_only_long_documents_are_cut() {
        for seed in 0..200 {
            let mut rng = fastrand::Rng::with_seed(seed);
            let (width, longest) = (rng.u64(1..100), rng.u64(1..400));
            let documents = documents((0..rng.u64(0..300)).map(|_| rng.u64(1..=longest)));
            let rows = pack(&documents, width);
            assert!(rows.iter().all(|row| row.iter().map(|p| p.len).sum::<u64>() <= width));
            let mut pieces = rows.concat();
            pieces.sort_unstable_by_key(|piece| piece.start);
            for document in documents.iter().filter(|document| document.len <= width) {
                assert!(pieces.contains(document), "seed {seed}: {document:?} was cut");
            }
            assert_eq!(super::super::joined(pieces), documents, "seed {seed}");
        }
    }

    #[test]
    fn padding_is_under_one_percent() {
        let mut rng = fastrand::Rng::with_seed(0);
        let short = documents((0..4000).map(|_| rng.u64(20..500)));
        assert!(padding(&short, 2048) < 0.01, "{}", padding(&short, 2048));
        let awkward =
            documents((0..400).map(|n| if n < 380 { rng.u64(1500..1900) } else { 30_000 }));
        assert!(padding(&awkward, 2048) < 0.01, "{}", padding(&awkward, 2048));
    }
}
