//! A checkpoint's model, as a folder that transformers' `from_pretrained` loads.

use std::{
    cmp::Reverse,
    collections::{BTreeMap, BTreeSet},
    slice,
};

use clap::Args;
use serde::Deserialize;
use shardmill_store::{Bytes, Error, ErrorKind, Pool, Result, Store, Writer, block_on, put};

use super::{
    Converted, MODEL, Names, Progress, Skipped, Transform,
    assets::{self, Assets, CONFIG},
    dtypes, keys,
    names::KeyMap,
    safetensors::{self, EXTENSION, File, INDEX},
    transform::{Step, check_names, room_for},
};
use crate::{
    Checkpoint, Dtype, Header, Layout, Part, Target, cast::Float, load::listing, pattern::below,
};

/// One window is read while the one before it is written.
const WINDOW_BYTES: usize = 128 << 20;
const WRITE_BYTES: usize = 32 << 20;
const CAST_BYTES: usize = 1 << 20;

/// The settings of an export, which are also flags of `shardmill ckpt export`.
#[derive(Clone, Debug, Args, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct ExportOptions {
    /// Export what is under this key, or everything if it is ''
    #[arg(long, value_name = "KEY", default_value_t = Self::default().prefix)]
    pub prefix: String,
    /// Cast floating-point tensors of 16 bits or more
    #[arg(long, value_parser = ["bfloat16", "float16", "float32", "float64"])]
    pub dtype: Option<String>,
    /// A folder with a config or a tokenizer, which replace the checkpoint's own
    #[arg(long, value_name = "FOLDER")]
    pub assets: Vec<String>,
    /// The most bytes of tensors in a file, such as 2GB
    #[arg(long, value_name = "SIZE", default_value_t = Self::default().shard_bytes)]
    #[arg(value_parser = shardmill_store::parse_bytes)]
    pub shard_bytes: u64,
    /// Over the names below the prefix.
    #[command(flatten)]
    pub names: Names,
}

impl Default for ExportOptions {
    fn default() -> Self {
        let (prefix, names) = (MODEL.into(), Names::default());
        Self { prefix, dtype: None, assets: Vec::new(), shard_bytes: 5_000_000_000, names }
    }
}

/// Writes safetensors files, their index, the config and the tokenizer into the folder `out`.
/// It replaces no file, and takes its own away again if it fails.
pub fn export(
    checkpoint: &Checkpoint,
    out: &dyn Store,
    options: &ExportOptions,
    mut transform: Option<&mut dyn Transform>,
    progress: Progress<'_>,
) -> Result<Converted> {
    let cast = options.dtype.as_deref().map(float_named).transpose()?;
    let cast = |header: &Header| match &cast {
        Some(to) if Float::of(&header.dtype).is_some() => {
            Header { dtype: to.clone(), ..header.clone() }
        }
        _ => header.clone(),
    };
    let (mut selected, skipped) = select(checkpoint, options)?;
    // With the widest elements first, every tensor starts at a multiple of its own.
    selected.sort_by_key(|(stored, _)| Reverse(cast(stored).dtype.size));
    let plan = |(stored, input)| Step::new(stored, input, &mut transform);
    let steps: Vec<Step<&Header>> = selected.into_iter().map(plan).collect::<Result<_>>()?;
    let all = || steps.iter().flat_map(|step| step.outputs.iter().map(move |h| (h, step.source)));
    check_names(all().map(|(new, old)| (new.key.clone(), &*old.key)))?;
    let tensors: Vec<Header> = all().map(|(header, _)| cast(header)).collect();
    if tensors.is_empty() {
        return Err(Error::invalid("every tensor is left out, so there is nothing to export"));
    }
    let files = safetensors::lay_out(&tensors, options.shard_bytes)?;
    let assets = assets_for(checkpoint, options, &tensors)?;
    let mut small = check_room(out, &assets)?;
    small.push((INDEX, safetensors::index(&files).into()));

    let bytes = tensors.iter().map(Header::bytes).sum();
    let mut progress = |done| progress(done, bytes);
    let mut sink = Sink { out, files: files.iter(), open: None, done: 0, progress: &mut progress };
    let written = match transform {
        Some(transform) => transformed(checkpoint, &steps, &tensors, transform, &mut sink),
        None => streamed(checkpoint, &steps, &files, &mut sink),
    };
    let write_small =
        |(name, data): &(&str, Bytes)| block_on(put(out, name, data.clone())).map(drop);
    let weights = || files.iter().map(|file| &*file.name);
    if let Err(error) =
        written.and_then(|()| sink.finish()).and_then(|()| small.iter().try_for_each(write_small))
    {
        let mut names = weights().chain(small.iter().map(|(name, _)| *name));
        drop(names.try_for_each(|name| block_on(out.delete(name))));
        return Err(error);
    }
    let names = weights().chain([INDEX]).map(str::to_owned).chain(assets.keys().cloned());
    let description = checkpoint.description();
    let (run, step, tensors) = (description.run.clone(), description.step, tensors.len() as u64);
    Ok(Converted { run, step, tensors, bytes, values: 0, files: names.collect(), skipped })
}

fn float_named(name: &str) -> Result<Dtype> {
    dtypes::named(name).filter(|dtype| Float::of(dtype).is_some()).ok_or_else(|| {
        Error::invalid(format!("cannot cast to {name}; use bfloat16, float16, float32 or float64"))
    })
}

type Selected<'a> = Vec<(&'a Header, Header)>;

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

fn assets_for(
    checkpoint: &Checkpoint,
    options: &ExportOptions,
    tensors: &[Header],
) -> Result<Assets> {
    let mut assets = assets::gather(&options.assets)?;
    for name in checkpoint.description().files.keys() {
        if assets::is_asset(name) && !assets.contains_key(name) {
            assets.insert(name.clone(), checkpoint.file(name)?);
        }
    }
    let mut elements = BTreeMap::new();
    for header in tensors.iter().filter(|header| Float::of(&header.dtype).is_some()) {
        *elements.entry(&header.dtype.name).or_insert(0) +=
            header.bytes() / u64::from(header.dtype.size);
    }
    match (assets.get_mut(CONFIG), elements.into_iter().max_by_key(|(_, count)| *count)) {
        (Some(config), Some((commonest, _))) => assets::set_dtype(config, commonest),
        (Some(_), None) => {}
        (None, _) => log::warn!(
            "{} has no {CONFIG}, which from_pretrained needs; name a folder with one as assets",
            checkpoint.name()
        ),
    }
    Ok(assets)
}

/// Refuses a folder that holds other weights or other assets. Gives the assets that it lacks.
fn check_room<'a>(out: &dyn Store, assets: &'a Assets) -> Result<Vec<(&'a str, Bytes)>> {
    let mut lacking: BTreeMap<_, _> =
        assets.iter().map(|(name, data)| (&**name, data.clone())).collect();
    for file in block_on(out.list(""))?.iter().filter(|file| !file.path.contains('/')) {
        let name = &*file.path;
        let taken = match lacking.remove(name) {
            Some(data) => block_on(out.read(name, 0..data.len() as u64 + 1))? != data,
            None => name == INDEX || name.ends_with(EXTENSION),
        };
        if taken {
            let url = out.url(name);
            let message = format!("{url} is in the way; delete it, or export to another folder");
            return Err(Error::new(ErrorKind::Exists, message));
        }
    }
    Ok(lacking.into_iter().collect())
}

/// Reads each window of each file straight into place, whatever the tensors' sizes.
fn streamed(
    checkpoint: &Checkpoint,
    steps: &[Step<&Header>],
    files: &[File<'_>],
    sink: &mut Sink<'_>,
) -> Result<()> {
    let (pool, mut steps) = (Pool::new(2 * WINDOW_BYTES), steps.iter());
    for file in files {
        let wanted =
            file.tensors.iter().zip(steps.by_ref()).map(|(header, step)| {
                (Header { key: step.source.key.clone(), ..header.clone() }, 0)
            });
        // Each with the number of its bytes that earlier windows hold.
        let mut wanted = wanted.collect::<Vec<(Header, u64)>>().into_iter().peekable();
        let size = file.data_bytes();
        for start in (0..size).step_by(WINDOW_BYTES) {
            let mut window = pool.take(WINDOW_BYTES.min((size - start) as usize))?;
            let (mut free, mut targets) = (&mut window[..], Vec::new());
            while !free.is_empty()
                && let Some((header, done)) = wanted.peek_mut()
            {
                let len = (header.bytes() - *done).min(free.len() as u64);
                let item = u64::from(header.dtype.size);
                let memory;
                (memory, free) = free.split_at_mut(len as usize);
                let parts = Part::flat(&header.shape, *done / item..(*done + len) / item, 1);
                let layout = Layout { header: header.clone(), parts };
                targets.push(Target { layout, memory: memory.into() });
                *done += len;
                wanted.next_if(|(header, done)| header.bytes() == *done);
            }
            checkpoint.read(&targets)?;
            sink.append(window.freeze())?;
        }
    }
    Ok(())
}

fn transformed(
    checkpoint: &Checkpoint,
    steps: &[Step<&Header>],
    tensors: &[Header],
    transform: &mut dyn Transform,
    sink: &mut Sink<'_>,
) -> Result<()> {
    let mut tensors = tensors.iter();
    for step in steps {
        let Header { key, dtype, shape } = step.source;
        let mut data = room_for(step.source)?;
        let layout = Layout::whole(key, dtype.clone(), shape);
        checkpoint.read(&[Target { layout, memory: data.as_mut_slice().into() }])?;
        let outputs = step.apply(transform, data)?.into_iter().zip(&step.outputs);
        for ((data, given), wanted) in outputs.zip(tensors.by_ref()) {
            sink.append(cast(data, given, &wanted.dtype)?)?;
        }
    }
    Ok(())
}

fn cast(data: Bytes, header: &Header, dtype: &Dtype) -> Result<Bytes> {
    match Float::of(&header.dtype).zip(Float::of(dtype)) {
        Some((from, to)) if from != to => {
            let mut all = Vec::new();
            for data in data.chunks(CAST_BYTES) {
                all.extend(from.convert(data, to, &header.key, dtype)?);
            }
            Ok(all.into())
        }
        _ => Ok(data),
    }
}

/// Takes the data of all files in order, and starts and finishes each file at its time.
struct Sink<'a> {
    out: &'a dyn Store,
    files: slice::Iter<'a, File<'a>>,
    /// With the bytes that it still lacks.
    open: Option<(Box<dyn Writer>, u64)>,
    done: u64,
    progress: &'a mut dyn FnMut(u64),
}

impl Sink<'_> {
    fn append(&mut self, mut data: Bytes) -> Result<()> {
        while !data.is_empty() {
            match &mut self.open {
                Some((writer, left @ 1..)) => {
                    let piece = data.split_to(data.len().min(WRITE_BYTES).min(*left as usize));
                    *left -= piece.len() as u64;
                    self.done += piece.len() as u64;
                    block_on(writer.append(piece))?;
                    (self.progress)(self.done);
                }
                _ => assert!(self.next_file()?, "more data than the files were planned for"),
            }
        }
        Ok(())
    }

    /// Finishes the open file, and says whether there was another to open.
    fn next_file(&mut self) -> Result<bool> {
        block_on(async {
            if let Some((writer, _)) = self.open.take() {
                writer.finish().await?;
            }
            let Some(file) = self.files.next() else { return Ok(false) };
            let left = file.data_bytes();
            let mut writer = self.out.write(&file.name, file.table.len() as u64 + left).await?;
            writer.append(file.table.clone().into()).await?;
            self.open = Some((writer, left));
            Ok(true)
        })
    }

    fn finish(mut self) -> Result<()> {
        while self.next_file()? {}
        Ok(())
    }
}
