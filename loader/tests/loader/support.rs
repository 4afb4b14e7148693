//! Datasets in which no id occurs twice, so that a batch shows exactly which tokens it holds.

use std::{ops::Range, sync::Arc};

use shardmill_loader::{Array, Batch, Loader, LoaderOptions, NO_LOSS, Schedule, Source, State};
use shardmill_shards::{Dataset, Layout, Origin, TokenizerInfo, Writer};
use shardmill_store::{Result, Store};
use shardmill_testkit::scratch;
use tempfile::TempDir;

/// Sentinels and mode tokens are the ids from here on. 0 pads, and ends a corrupted row.
pub const VOCAB: i64 = 1 << 20;

pub struct Data {
    pub folder: TempDir,
    pub dataset: Dataset,
    /// The ids of each document.
    pub documents: Vec<Range<i64>>,
}

impl Data {
    /// Documents of 1 to `longest` tokens, whose ids count up through `ids`.
    pub fn new(ids: Range<i64>, longest: i64) -> Self {
        Self::with_loss(ids, longest, |_| true)
    }

    /// `has_loss` takes a token's place in its document.
    pub fn with_loss(ids: Range<i64>, longest: i64, has_loss: fn(usize) -> bool) -> Self {
        let (mut rng, mut documents) = (fastrand::Rng::with_seed(ids.start as u64), Vec::new());
        let mut start = ids.start;
        while start < ids.end {
            // Drawn as u64, whose stream is the same on every platform.
            let end = ids.end.min(start + rng.u64(1..=longest as u64) as i64);
            documents.push(start..end);
            start = end;
        }
        Self::of(documents, has_loss)
    }

    pub fn of(documents: Vec<Range<i64>>, has_loss: fn(usize) -> bool) -> Self {
        let (folder, store) = scratch();
        let vocabulary = [(0, "<eos>"), (VOCAB as u32 - 1, "last")];
        let tokenizer = TokenizerInfo { eos: Some(0), ..TokenizerInfo::new("ids", "", vocabulary) };
        // Three uneven shards, and rows that cross frames.
        let tokens: i64 = documents.iter().map(|ids| ids.end - ids.start).sum();
        let shard_tokens = (tokens as u64 * 2).div_ceil(5);
        let layout = Layout { shard_tokens, frame_tokens: 100, ..Layout::default() };
        let mut writer = Writer::create(store, tokenizer, Vec::new(), layout).unwrap();
        let mut batch = writer.batch();
        for (ids, number) in documents.iter().zip(0..) {
            let ids: Vec<u32> = ids.clone().map(|id| id as u32).collect();
            let mask: Vec<bool> = (0..ids.len()).map(has_loss).collect();
            let file = format!("part{}.jsonl", number / 10);
            batch.push(&ids, Some(&mask), Origin::new(file, number % 10 + 1)).unwrap();
        }
        writer.write(&batch).unwrap();
        Self { folder, dataset: writer.commit(serde_json::Value::Null).unwrap(), documents }
    }

    pub fn location(&self) -> &str {
        self.store().location()
    }

    pub fn store(&self) -> &Arc<dyn Store> {
        self.dataset.store()
    }

    pub fn source(&self, weight: impl Into<Schedule<f64>>) -> Source {
        Source::new(self.location(), weight)
    }

    pub fn options(&self, seq_len: usize, rows: u64) -> LoaderOptions {
        let (sources, global_batch_size) = (vec![self.source(1.0)], rows.into());
        LoaderOptions { sources, seq_len, global_batch_size, ..LoaderOptions::default() }
    }

    pub fn ids(&self) -> Range<i64> {
        self.documents[0].start..self.documents[self.documents.len() - 1].end
    }

    /// The number of the document that holds `id`.
    pub fn document_of(&self, id: i64) -> usize {
        self.documents.partition_point(|ids| ids.end <= id)
    }
}

pub fn open(options: &LoaderOptions) -> Loader {
    Loader::open(options.clone()).unwrap()
}

pub fn take(loader: &mut Loader, steps: usize) -> Vec<Batch> {
    loader.take(steps).collect::<Result<_>>().unwrap()
}

/// The state, as it comes back from a checkpoint.
pub fn stored(loader: &Loader) -> State {
    let text = serde_json::to_string(&loader.state()).unwrap();
    State::from_json(serde_json::from_str(&text).unwrap()).unwrap()
}

pub fn resumed(options: &LoaderOptions, from: &Loader) -> Loader {
    let mut loader = open(options);
    loader.load_state(stored(from)).unwrap();
    loader
}

/// The message of a call that must fail.
pub fn refusal<T>(result: Result<T>) -> String {
    result.err().unwrap().to_string()
}

/// Each row of a batch, with its part of every matrix side by side.
pub fn rows(batch: &Batch) -> Vec<Vec<i64>> {
    fn add<T: Copy + Into<i64>>(rows: &mut [Vec<i64>], array: Option<&Array<T>>) {
        for (row, values) in rows.iter_mut().zip(array.into_iter().flat_map(Array::rows)) {
            row.extend(values.iter().map(|&value| value.into()));
        }
    }
    let mut rows = vec![Vec::new(); batch.input_ids.shape()[0]];
    add(&mut rows, Some(&batch.input_ids));
    add(&mut rows, Some(&batch.targets));
    add(&mut rows, batch.position_ids.as_ref());
    add(&mut rows, batch.segment_ids.as_ref());
    add(&mut rows, batch.prefix_mask.as_ref());
    add(&mut rows, batch.attention_mask.as_ref());
    add(&mut rows, batch.decoder_input_ids.as_ref());
    rows
}

/// The dataset's tokens in each row of a batch, with hidden spans put back in their places.
pub fn originals(batch: &Batch, sentinels: &[u32]) -> Vec<Vec<i64>> {
    let is_text = |id: &i64| (1..VOCAB).contains(id);
    let restore = |(inputs, targets): (&[i64], &[i64])| {
        let answer: Vec<i64> = targets.iter().copied().filter(|&id| id != NO_LOSS).collect();
        let mut tokens = Vec::new();
        for id in inputs.iter().take_while(|&&id| id != 0) {
            if is_text(id) {
                tokens.push(*id);
            } else if sentinels.contains(&(*id as u32)) {
                let span = answer.iter().skip_while(|&other| other != id).skip(1);
                tokens.extend(span.take_while(|id| is_text(id)));
            }
        }
        tokens
    };
    batch.input_ids.rows().zip(batch.targets.rows()).map(restore).collect()
}

/// All tokens of some batches of next-token prediction, sorted.
pub fn sorted_tokens(batches: &[Batch]) -> Vec<i64> {
    let mut tokens: Vec<i64> = batches.iter().flat_map(|b| originals(b, &[]).concat()).collect();
    tokens.sort_unstable();
    tokens
}
