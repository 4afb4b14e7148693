//! What the folder of an export will hold, decided before any of it is written.

use std::{
    cmp::Reverse,
    collections::{BTreeMap, BTreeSet},
};

use shardmill_store::{Bytes, Error, Result};

use super::{
    ExportOptions, Skipped, Transform, adapters,
    assets::{self, Assets, CONFIG, GENERATION_CONFIG},
    config, dtypes,
    framing::Framing,
    inspector::{Reading, inspect},
    keys,
    names::KeyMap,
    record::Record,
    safetensors::{self, File},
    transform::{Step, check_names},
};
use crate::{Checkpoint, Dtype, Header, cast::Float, load::listing, pattern::below};

/// The levels that `torch.compile`, activation checkpointing and FSDP add to a `state_dict`'s names.
const WRAPPERS: [&str; 3] = ["_orig_mod", "_checkpoint_wrapped_module", "_fsdp_wrapped_module"];
/// What DDP puts before all of them.
const PARALLEL: &str = "module.";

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

/// Where the model's config comes from, which says how sure it is that these tensors are meant.
#[derive(Clone, Copy, PartialEq)]
enum Source {
    Given,
    Attached,
    Recorded,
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
        framing.map_or(Ok(()), |framing| framing.start_templates(&mut self.assets))?;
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

/// The export of a whole model, as opposed to that of an adapter.
struct Model<'a> {
    checkpoint: &'a Checkpoint,
    options: &'a ExportOptions,
    record: &'a Record,
    source: Source,
    /// Whether the user has given a key map or a transform.
    is_changed: bool,
}

impl Model<'_> {
    /// Makes the tensors' names and types and the config suit each other, or refuses.
    fn settle(&self, folder: &mut Folder<'_>, is_transformed: bool) -> Result<()> {
        let (name, dtype) = (self.checkpoint.name(), self.options.dtype.as_deref());
        let mut float32 = BTreeSet::new();
        if config::read(&folder.assets, CONFIG)?["model_type"].is_string() {
            let tensors = unwrapped(&folder.tensors, self.record);
            let reading = inspect(&folder.assets[CONFIG], &tensors, dtype)?;
            if self.is_another_thing(reading.as_ref(), &tensors) {
                folder.assets.retain(|name, _| name != CONFIG && name != GENERATION_CONFIG);
            } else {
                float32 = self.check(reading, folder)?;
                let sources = folder.steps.iter().flat_map(|s| s.outputs.iter().map(|h| &*h.key));
                check_names(tensors.iter().map(|header| header.key.clone()).zip(sources))?;
                folder.tensors = tensors;
            }
        }
        if !folder.assets.contains_key(CONFIG) {
            log::warn!(
                "{name} has no {CONFIG} for these tensors, which from_pretrained needs; name a \
                 folder with one as assets, or a transformers model within them as the prefix"
            );
        }
        if let Some(dtype) = dtype.or(commonest_float(&folder.tensors)) {
            config::set_dtype(&mut folder.assets, dtype)?;
        }
        for header in folder.tensors.iter_mut().filter(|header| float32.contains(&header.key)) {
            if Float::of(&header.dtype).is_some() {
                header.dtype = float_named("float32")?;
            }
        }
        // A transform has to see the tensors in the order in which it has planned them.
        if !is_transformed {
            let mut planned = Vec::from_iter(folder.steps.drain(..).zip(folder.tensors.drain(..)));
            planned.sort_by_key(|(_, header)| Reverse(header.dtype.size));
            (folder.steps, folder.tensors) = planned.into_iter().unzip();
        }
        Ok(())
    }

    /// Whether the tensors are not meant for the config that the checkpoint happens to carry, as
    /// with an optimizer's, or with a model that is renamed for another library.
    fn is_another_thing(&self, reading: Option<&Reading>, tensors: &[Header]) -> bool {
        let is_chosen = self.is_changed || self.options.prefix != super::MODEL;
        let is_foreign = |reading: &Reading| reading.unused.len() == tensors.len();
        match self.source {
            Source::Given => false,
            Source::Attached => is_chosen && reading.is_some_and(is_foreign),
            Source::Recorded => reading.map_or(self.is_changed, is_foreign),
        }
    }

    /// Refuses a folder that would not load whole. Gives the tensors that a cast must spare.
    fn check(&self, reading: Option<Reading>, folder: &Folder<'_>) -> Result<BTreeSet<String>> {
        let (name, dtype) = (self.checkpoint.name(), self.options.dtype.as_deref());
        let recorded = dtype.and_then(|dtype| self.record.float32.get(dtype));
        let mut float32 = recorded.cloned().unwrap_or_default();
        let Some(Reading { model, missing, unused, float32: kept }) = reading else {
            if self.record.config.is_some() && !self.is_changed {
                return Ok(float32);
            }
            let planned = folder.steps.iter().flat_map(|step| &step.outputs);
            if planned.zip(&folder.tensors).any(|(old, new)| new.dtype.size < old.dtype.size.min(4))
            {
                return Err(Error::invalid(format!(
                    "only transformers can tell which tensors of {name} must stay float32; export \
                     with shardmill's Python package where transformers is installed, or give no dtype"
                )));
            }
            log::warn!(
                "without transformers, the names in {name} are not checked against {CONFIG}"
            );
            return Ok(float32);
        };
        if missing.is_empty() {
            float32.extend(kept);
            return Ok(float32);
        }
        let mut message = format!(
            "{name} is not exported, as from_pretrained would leave weights of a {model} random\n  \
             missing: {}",
            listing(&missing)
        );
        if !unused.is_empty() {
            message += &format!("\n  not in the model: {}", listing(&unused));
        }
        Err(Error::invalid(format!(
            "{message}\nGive the prefix or the renames that make the names fit, or the right \
             {CONFIG} as assets. --tensors-only writes the tensors as they are."
        )))
    }
}

/// The tensors under the names that the model has without the modules that are wrapped around it.
fn unwrapped(tensors: &[Header], record: &Record) -> Vec<Header> {
    let mut tensors = tensors.to_vec();
    for header in &mut tensors {
        let levels = header.key.split('.').filter(|level| !WRAPPERS.contains(level));
        header.key = Vec::from_iter(levels).join(".");
    }
    for start in [PARALLEL, &record.outer_name("")] {
        if tensors.iter().all(|header| header.key.starts_with(start)) {
            tensors.iter_mut().for_each(|header| header.key.replace_range(..start.len(), ""));
        }
    }
    tensors
}

/// The type of most of the floating-point elements.
fn commonest_float(tensors: &[Header]) -> Option<&str> {
    let mut elements = BTreeMap::new();
    for header in tensors.iter().filter(|header| Float::of(&header.dtype).is_some()) {
        *elements.entry(&*header.dtype.name).or_insert(0) +=
            header.bytes() / u64::from(header.dtype.size);
    }
    elements.into_iter().max_by_key(|(_, count)| *count).map(|(name, _)| name)
}

fn float_named(name: &str) -> Result<Dtype> {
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
