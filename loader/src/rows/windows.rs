//! Best-fit rows. Documents are packed in independent windows, so the whole plan is one count of
//! rows a window, and any row can be found again by packing its window alone.

use std::{ops::Range, sync::Arc};

use futures::{
    FutureExt, StreamExt, TryStreamExt,
    future::{BoxFuture, try_join_all},
    stream,
};
use serde::{Deserialize, Serialize};
use shardmill_store::{Error, ErrorKind, Hash, Result, Store, compute, put, sealed};

use super::{Piece, Row, View, best_fit, joined, running_sums};
use crate::{Packing, order::Lanes};

/// A window wastes about one row.
const WINDOW_ROWS: u64 = 512;
/// A window takes documents from this many distant places, so that in sorted data the long
/// documents of one part can fill the gaps of another.
const BLOCKS: u64 = 4;
const WINDOWS_IN_FLIGHT: usize = 32;
/// As many as a dataset may have tokens.
const MAX_ROWS: u64 = 1 << 56;

pub(super) struct Windows {
    input: Input,
    /// `BestFit` or `Whole`.
    packing: Packing,
    width: u64,
    /// How many there are.
    count: u64,
    /// The rows before each window, and then all of them.
    before: Vec<u64>,
}

enum Input {
    Whole(Arc<View>),
    /// The rows that an epoch had not taken when their length changed.
    Rest {
        before: Arc<Windows>,
        lanes: Lanes,
        /// The slots of those rows.
        left: Vec<Range<u64>>,
    },
}

#[derive(Serialize, Deserialize)]
struct Plan {
    /// What it was made from, which is also its name.
    of: Hash,
    rows: Vec<u64>,
}

impl Plan {
    fn is_of(&self, windows: u64) -> bool {
        let rows = self.rows.iter().copied().fold(0, u64::saturating_add);
        self.rows.len() as u64 == windows && rows <= MAX_ROWS
    }
}

impl sealed::Sealed for Plan {
    const FORMAT: &'static str = "shardmill-plan";
    const VERSION: u32 = 1;
}

impl Windows {
    pub async fn whole(
        view: &Arc<View>,
        packing: Packing,
        width: u64,
        cache: Option<&dyn Store>,
    ) -> Result<Self> {
        let count = view.tokens().div_ceil(WINDOW_ROWS * width).min(view.documents());
        Self::plan(Input::Whole(Arc::clone(view)), packing, width, count, cache).await
    }

    pub async fn rest(
        self: &Arc<Self>,
        (lanes, taken): (Lanes, u64),
        width: u64,
        cache: Option<&dyn Store>,
    ) -> Result<Self> {
        let input = Input::Rest { before: Arc::clone(self), left: lanes.left(taken), lanes };
        Self::plan(input, self.packing, width, self.count, cache).await
    }

    pub fn len(&self) -> u64 {
        self.before[self.before.len() - 1]
    }

    pub async fn rows(&self, rows: Range<u64>) -> Result<Vec<Row>> {
        let mut found = Vec::new();
        let mut next = rows.start;
        while next < rows.end {
            let window = self.before.partition_point(|&before| before <= next) - 1;
            let (first, end) = (self.before[window], self.before[window + 1].min(rows.end));
            let packed = self.planned(window).await?.into_iter();
            found.extend(packed.take((end - first) as usize).skip((next - first) as usize));
            next = end;
        }
        Ok(found)
    }

    /// A window's rows, which are as many as the plan says.
    fn planned(&self, window: usize) -> BoxFuture<'_, Result<Vec<Row>>> {
        let pack = async move {
            let rows = self.pack(window as u64).await?;
            if rows.len() as u64 != self.before[window + 1] - self.before[window] {
                let plan = Hash::of(bytemuck::cast_slice(&self.identity()));
                let message =
                    format!("plans/{plan}.json in cache_dir does not fit the data; delete it");
                return Err(Error::invalid(message));
            }
            Ok(rows)
        };
        pack.boxed()
    }

    async fn plan(
        input: Input,
        packing: Packing,
        width: u64,
        count: u64,
        cache: Option<&dyn Store>,
    ) -> Result<Self> {
        use sealed::Sealed;
        let mut windows = Self { input, packing, width, count, before: Vec::new() };
        let of = Hash::of(bytemuck::cast_slice(&windows.identity()));
        let path = format!("plans/{of}.json");
        let mut stored = None;
        if let Some(cache) = cache {
            let read = cache.read(&path, 0..sealed::MAX_BYTES).await;
            match read.and_then(|data| Plan::unseal(&data, &cache.url(&path))) {
                Ok(plan) if plan.of == of && plan.is_of(count) => stored = Some(plan),
                Err(error) if error.kind() != ErrorKind::NotFound => {
                    log::warn!("making a plan again: {error}");
                }
                _ => {}
            }
        }
        let plan = match stored {
            Some(plan) => plan,
            None => {
                let rows = stream::iter(0..count).map(|window| windows.pack(window));
                let rows = rows.buffered(WINDOWS_IN_FLIGHT).map_ok(|rows| rows.len() as u64);
                let plan = Plan { of, rows: rows.try_collect().await? };
                if let Some(cache) = cache
                    && let Err(error) = put(cache, &path, plan.seal()?).await
                {
                    log::warn!("the plan is not kept: {error}");
                }
                plan
            }
        };
        windows.before = running_sums(plan.rows.into_iter());
        Ok(windows)
    }

    /// All that the rows depend on.
    fn identity(&self) -> Vec<u64> {
        let mut words = match &self.input {
            Input::Whole(view) => view.identity(),
            Input::Rest { before, lanes, left } => {
                let left = left.iter().flat_map(|slots| [slots.start, slots.end]).collect();
                [before.identity(), lanes.identity().into(), left].concat()
            }
        };
        words.push(self.width);
        // No row is this wide, so the two packings never share a plan.
        words.extend((self.packing == Packing::Whole).then_some(u64::MAX));
        words
    }

    async fn pack(&self, window: u64) -> Result<Vec<Row>> {
        let documents: Vec<Piece> = match &self.input {
            Input::Whole(view) => {
                let blocks = u128::from(BLOCKS * self.count);
                let edge =
                    |block| (u128::from(view.documents()) * u128::from(block) / blocks) as u64;
                let block = |n| n * self.count + window;
                let reads =
                    (0..BLOCKS).map(block).map(|b| view.read_documents(edge(b)..edge(b + 1)));
                try_join_all(reads).await?.concat()
            }
            Input::Rest { before, lanes, left } => {
                let rows = before.planned(window as usize).await?.into_iter();
                let numbered = rows.zip(before.before[window as usize]..);
                let left = numbered.filter(|(_, number)| {
                    let slot = lanes.slot_of(*number);
                    let run = left.get(left.partition_point(|run| run.end <= slot));
                    run.is_some_and(|run| run.contains(&slot))
                });
                let mut pieces: Vec<Piece> = left.flat_map(|(row, _)| row).collect();
                pieces.sort_unstable_by_key(|piece| piece.start);
                joined(pieces)
            }
        };
        let width = self.width;
        let pack =
            if self.packing == Packing::Whole { best_fit::pack_whole } else { best_fit::pack };
        Ok(compute(move || pack(&documents, width)).await)
    }
}
