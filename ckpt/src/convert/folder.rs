//! What the folder of an export will hold, decided before any of it is written.

use std::{cmp::Reverse, collections::BTreeSet};

use shardmill_store::{Bytes, Error, Result};

use super::{
    ExportOptions, Skipped, Transform, adapters,
    assets::{self, Assets, CONFIG, GENERATION_CONFIG},
    dtypes,
    framing::Framing,
    keys,
    model::{Model, Source},
    names::KeyMap,
    record::Record,
    safetensors::{self, File},
    transform::{Step, check_names},
};
use crate::{Checkpoint, Dtype, Header, cast::Float, load::listing, pattern::below};

/// Stored tensors, each with its header under the name that it is given.
pub(super) type Selected<'a> = Vec<(&'a Header, Header)>;

#[derive(Default)]
pub(super) struct Folder<'a> {
    pub steps: Vec<Step<&'a Header>>,
    /// The outputs of the steps in order, under the names and types that they are written as.
    pub tensors: Vec<Header>,
    /// Each adapter's file, and how many of the tensors go into it. It is empty for a whole model.
    pub adapters: Vec<(String, usize)>,
    pub assets: Assets,
    pub skipped: Vec<Skipped>,
}

impl<'a> Folder<'a> {
    /// `present` is the config that the folder holds already.
    pub(super) fn plan(
        checkpoint: &'a Checkpoint,
        options: &ExportOptions,
        present: Option<Bytes>,
        transform: &mut Option<&mut dyn Transform>,
    ) -> Result<Self> {
        let dtype = options.dtype.as_deref().map(float_named).transpose()?;
        let (selected, skipped) = select(checkpoint, options)?;
        let mut folder = Self { skipped, ..Self::default() };
        if options.tensors_only {
            folder.add(selected, dtype.as_ref(), transform)?;
            return Ok(folder);
        }
        let record = Record::find(checkpoint, &options.prefix)?.unwrap_or_default();
        let framing = Framing::of(checkpoint)?;
        if let Some(why) = record.data_error.as_ref().filter(|_| options.assets.is_empty()) {
            return Err(Error::invalid(format!(
                "{} was saved while its data could not be read ({why}), so it does not say how the \
                 model starts and stops; export another step, or name an export of one as assets",
                checkpoint.name()
            )));
        }
        let source = folder.gather(checkpoint, options, &record, framing.as_ref(), present)?;
        let is_changed = transform.is_some() || !options.names.is_empty();
        let is_adapter = !record.adapters.is_empty() && !is_changed;
        if is_adapter {
            adapters::add_recorded(&mut folder, &record, &selected, dtype.as_ref())?;
        } else {
            folder.add(selected, dtype.as_ref(), transform)?;
            adapters::recognize(&mut folder, &checkpoint.name())?;
        }
        if folder.adapters.is_empty() {
            let model = Model { checkpoint, options, record: &record, source, is_changed };
            model.settle(&mut folder, transform.is_some())?;
        }
        if let Some(framing) = framing {
            framing.apply(&mut folder.assets)?;
        }
        if !folder.adapters.is_empty() {
            folder.assets.remove(CONFIG);
        }
        Ok(folder)
    }

    /// Plans more tensors, and gives their number.
    pub(super) fn add(
        &mut self,
        mut selected: Selected<'a>,
        dtype: Option<&Dtype>,
        transform: &mut Option<&mut dyn Transform>,
    ) -> Result<usize> {
        let cast = |header: &Header| match dtype {
            Some(to) if Float::of(&header.dtype).is_some() => {
                Header { dtype: to.clone(), ..header.clone() }
            }
            _ => header.clone(),
        };
        // With the widest elements first, every tensor starts at a multiple of its own.
        selected.sort_by_key(|(stored, _)| Reverse(cast(stored).dtype.size));
        let plan = |(stored, input)| Step::new(stored, input, transform);
        let steps: Vec<Step<&Header>> = selected.into_iter().map(plan).collect::<Result<_>>()?;
        let all = || steps.iter().flat_map(|step| step.outputs.iter().map(|h| (h, step.source)));
        check_names(all().map(|(new, old)| (new.key.clone(), &*old.key)))?;
        let count = all().count();
        if count == 0 {
            return Err(Error::invalid("every tensor is left out, so there is nothing to export"));
        }
        self.tensors.extend(all().map(|(header, _)| cast(header)));
        self.steps.extend(steps);
        Ok(count)
    }

    /// Collects the small files. Those that the user names count first, and the record's last.
    fn gather(
        &mut self,
        checkpoint: &Checkpoint,
        options: &ExportOptions,
        record: &Record,
        framing: Option<&Framing>,
        present: Option<Bytes>,
    ) -> Result<Source> {
        let given = assets::gather(&options.assets)?;
        let files = &checkpoint.description().files;
        for name in files.keys().filter(|name| assets::is_asset(name)) {
            if !given.contains_key(name) {
                self.assets.insert(name.clone(), checkpoint.file(name)?);
            }
        }
        framing.map_or(Ok(()), |framing| framing.adapt_templates(&mut self.assets))?;
        let source = match (given.contains_key(CONFIG), files.contains_key(CONFIG)) {
            (false, true) => Source::Attached,
            (false, false) if present.is_none() => Source::Recorded,
            _ => Source::Given,
        };
        self.assets.extend(given);
        let recorded = |text: &Option<String>| text.clone().map(Bytes::from);
        let config = present.or(recorded(&record.config));
        for (name, data) in
            [(CONFIG, config), (GENERATION_CONFIG, recorded(&record.generation_config))]
        {
            if let Some(data) = data {
                self.assets.entry(name.into()).or_insert(data);
            }
        }
        Ok(source)
    }

    /// Shares the tensors out among safetensors files.
    pub(super) fn lay_out(&self, shard_bytes: u64) -> Result<Vec<File<'_>>> {
        if self.adapters.is_empty() {
            return safetensors::lay_out(&self.tensors, shard_bytes);
        }
        let (mut files, mut rest) = (Vec::new(), &self.tensors[..]);
        for (name, count) in &self.adapters {
            let own;
            (own, rest) = rest.split_at(*count);
            files.push(File::new(name.clone(), own)?);
        }
        Ok(files)
    }
}

pub(super) fn float_named(name: &str) -> Result<Dtype> {
    dtypes::named(name).filter(|dtype| Float::of(dtype).is_some()).ok_or_else(|| {
        Error::invalid(format!("cannot cast to {name}; use bfloat16, float16, float32 or float64"))
    })
}

/// The stored tensors to export, each with its new name, and the plain values among them.
fn select<'a>(
    checkpoint: &'a Checkpoint,
    options: &ExportOptions,
) -> Result<(Selected<'a>, Vec<Skipped>)> {
    let prefix = &options.prefix;
    let name = |key: &str| {
        let rest = below(key, prefix)?;
        Some(keys::dotted(rest.strip_prefix(['/', '.']).unwrap_or(rest)))
    };
    if !checkpoint.tensors().any(|header| name(&header.key).is_some()) {
        let roots = checkpoint.tensors().filter_map(|header| header.key.split('/').next());
        let roots = Vec::from_iter(BTreeSet::from_iter(roots.map(str::to_owned)));
        return Err(Error::invalid(format!(
            "{} has no tensor under {prefix:?}; it has {}. Give one of those as the prefix, or an \
             empty prefix for all",
            checkpoint.name(),
            listing(&roots)
        )));
    }
    let mut map = KeyMap::new(&options.names)?;
    let mut renamed = |key: &str| map.apply(&name(key)?);
    let selected = checkpoint
        .tensors()
        .filter_map(|stored| {
            Some((stored, Header { key: renamed(&stored.key)?, ..stored.clone() }))
        })
        .collect();
    let skipped = checkpoint.values().filter(|(key, _)| renamed(key).is_some()).map(|(key, _)| {
        Skipped { key: key.into(), reason: "safetensors holds only tensors".into() }
    });
    let skipped = skipped.collect();
    map.warn_of_unused();
    Ok((selected, skipped))
}
