//! Consecutive rows of a source, read and decoded together and held as narrow ids.

use std::ops::Range;

use futures::{StreamExt, TryStreamExt, stream};
use shardmill_shards::Tokens;
use shardmill_store::{Error, Result};

use crate::{
    rows::{Piece, Rows},
    state::merged,
};

const READS_IN_FLIGHT: usize = 8;

pub(crate) struct Extent {
    pub tokens: Tokens,
    /// The pieces of all rows, each with its offset in `tokens`.
    pieces: Vec<(Piece, usize)>,
    /// For each row: its part of `pieces`, and the tokens that did not fit it.
    rows: Vec<(Range<usize>, u64)>,
}

impl Extent {
    pub async fn read(source: &Rows, numbers: Range<u64>, width: u64) -> Result<Self> {
        let dataset = &source.view.dataset;
        let (mut pieces, mut rows) = (Vec::new(), Vec::new());
        for (row, truncated) in source.get(numbers.clone(), width).await? {
            rows.push((pieces.len()..pieces.len() + row.len(), truncated));
            pieces.extend(row.into_iter().map(|piece| (piece, 0)));
        }
        if rows.len() as u64 != numbers.end - numbers.start {
            return Err(Error::invalid(format!(
                "the plan in cache_dir does not fit {}; delete it",
                dataset.store().location()
            )));
        }
        let needed = merged(pieces.iter().map(|(piece, _)| piece.tokens()).collect(), 0);
        let mut offsets = Vec::with_capacity(needed.len());
        let tokens = if let [only] = &needed[..] {
            offsets.push(0);
            dataset.read(only.clone()).await?
        } else {
            // Ranges that may share a frame are read together, and what lies between is dropped.
            let reads = merged(needed.clone(), dataset.manifest().frame_tokens);
            let read = async |range: Range<u64>| Ok((range.clone(), dataset.read(range).await?));
            let mut reads = stream::iter(reads).map(read).buffered(READS_IN_FLIGHT);
            let mut tokens = Tokens::new(dataset.manifest().token_width);
            let total: u64 = needed.iter().map(|range| range.end - range.start).sum();
            tokens.ids.reserve_exact(total as usize * tokens.width);
            while let Some::<(Range<u64>, Tokens)>((range, found)) = reads.try_next().await? {
                for part in needed[offsets.len()..].iter().take_while(|part| part.end <= range.end)
                {
                    offsets.push(tokens.len());
                    let [start, end] = [part.start, part.end].map(|at| (at - range.start) as usize);
                    tokens.extend(&found, start..end);
                }
            }
            tokens
        };
        for (piece, offset) in &mut pieces {
            let at = needed.partition_point(|range| range.start <= piece.start) - 1;
            *offset = offsets[at] + (piece.start - needed[at].start) as usize;
        }
        Ok(Self { tokens, pieces, rows })
    }

    /// A row's pieces, and the tokens that did not fit it.
    pub fn row(&self, index: usize) -> (&[(Piece, usize)], u64) {
        let (part, truncated) = &self.rows[index];
        (&self.pieces[part.clone()], *truncated)
    }
}
