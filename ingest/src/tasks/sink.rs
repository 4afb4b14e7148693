//! Where a task's documents go: into one series of shards, or with `split_by` one for each value.

use std::{collections::HashMap, sync::Arc};

use shardmill_shards::{Batch, Layout, Series, Shard};
use shardmill_store::Result;

use super::Workspace;
use crate::{
    packed::{BATCH_BYTES, pack_head, unpack},
    spill::Sorter,
    split,
};

/// The first values that a task meets are written as they come. Each open series holds a few
/// megabytes, so the documents of all others are sorted by value, and written one value at a time.
const OPEN_SERIES: usize = 4;

pub(crate) struct Sink {
    workspace: Workspace,
    folder: String,
    layout: Layout,
    split_by: Option<String>,
    /// The number of each value that was met, by its JSON.
    numbers: HashMap<String, usize>,
    /// The name of each of those values' datasets.
    names: Vec<String>,
    /// The one series, or those of the first values.
    open: Vec<Series>,
    waiting: Option<Sorter>,
    documents: u64,
}

impl Workspace {
    /// For the shards that will be committed.
    pub(crate) fn sink(&self, folder: &str) -> Result<Sink> {
        Sink::new(self, folder, self.context.layout(), self.context.options.split_by.clone())
    }

    /// For the documents as they are tokenized.
    pub(super) fn first_sink(&self, folder: &str) -> Result<Sink> {
        match self.context.rewrites() {
            true => Sink::new(self, folder, self.context.first_layout(), None),
            false => self.sink(folder),
        }
    }
}

impl Sink {
    fn new(
        workspace: &Workspace,
        folder: &str,
        layout: Layout,
        split_by: Option<String>,
    ) -> Result<Self> {
        let mut sink = Self {
            workspace: workspace.clone(),
            folder: folder.into(),
            layout,
            split_by,
            numbers: HashMap::new(),
            names: Vec::new(),
            open: Vec::new(),
            waiting: None,
            documents: 0,
        };
        if sink.split_by.is_none() {
            sink.open.push(sink.series(folder.into())?);
        }
        Ok(sink)
    }

    fn series(&self, folder: String) -> Result<Series> {
        let Workspace { context, store } = &self.workspace;
        let series = Series::new(Arc::clone(store), folder, &context.tokenizer, self.layout)?;
        Ok(series.with_fields(&context.fields))
    }

    fn series_of(&self, value: usize) -> Result<Series> {
        self.series(split::shard_folder(&self.names[value], &self.folder))
    }

    /// The number of a value. The number 3 and the text "3" share theirs.
    fn number(&mut self, json: &str) -> Result<usize> {
        if let Some(number) = self.numbers.get(json) {
            return Ok(*number);
        }
        let name = split::name(split::value(json).as_deref());
        let number = self.names.iter().position(|known| *known == name).unwrap_or(self.names.len());
        if number == self.names.len() {
            self.names.push(name);
            if number < OPEN_SERIES {
                self.open.push(self.series_of(number)?);
            }
        }
        self.numbers.insert(json.into(), number);
        Ok(number)
    }

    pub(crate) fn write(&mut self, batch: &Batch) -> Result<()> {
        let Some(field) = self.split_by.clone() else { return self.open[0].write(batch) };
        let mut head = Vec::new();
        let mut numbers = Vec::new();
        for document in batch.iter() {
            let number = self.number(document.origin.field(&field).unwrap_or("null"))?;
            numbers.push(number);
            if number >= OPEN_SERIES {
                pack_head(document, &mut head);
                self.documents += 1;
                let key = (number as u128) << 64 | u128::from(self.documents);
                self.waiting.get_or_insert_with(Sorter::new).push(key, &[&head, document.ids])?;
            }
        }
        for (number, series) in self.open.iter_mut().enumerate() {
            series.write_some(batch, |place| numbers[place] == number)?;
        }
        Ok(())
    }

    /// Makes the shards durable.
    pub(crate) fn finish(mut self) -> Result<Vec<Shard>> {
        let mut shards = Vec::new();
        for series in self.open.drain(..) {
            shards.extend(series.finish()?);
        }
        let Some(waiting) = self.waiting.take() else { return Ok(shards) };
        let Workspace { context, store } = &self.workspace;
        let mut sorted = waiting.finish()?;
        let mut current = OPEN_SERIES;
        let mut series = self.series_of(current)?;
        let mut batch = Batch::new(&context.tokenizer);
        let mut bytes = 0;
        while let Some((key, value)) = sorted.next()? {
            let number = (key >> 64) as usize;
            if number != current || bytes >= BATCH_BYTES {
                series.write(&batch)?;
                (batch, bytes) = (Batch::new(&context.tokenizer), 0);
            }
            if number != current {
                shards.extend(std::mem::replace(&mut series, self.series_of(number)?).finish()?);
                current = number;
            }
            unpack(value, &mut batch, &**store)?;
            bytes += value.len();
        }
        series.write(&batch)?;
        shards.extend(series.finish()?);
        Ok(shards)
    }
}
