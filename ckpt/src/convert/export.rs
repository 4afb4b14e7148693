//! A checkpoint's model, as a folder that transformers' `from_pretrained` loads.

use std::collections::BTreeMap;

use clap::Args;
use serde::Deserialize;
use serde_json::Value;
use shardmill_store::{Bytes, Error, ErrorKind, Result, Store, block_on, put};

use super::{
    Converted, MODEL, Names, Progress, Transform,
    assets::{self, ADAPTER_CONFIG, Assets, CONFIG},
    folder::Folder,
    safetensors::{self, EXPORTED_FROM, EXTENSION, INDEX},
    write::{Sink, streamed, transformed},
};
use crate::{Checkpoint, Header};

/// The settings of an export, which are also flags of `shardmill ckpt export`.
#[derive(Clone, Debug, Args, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct ExportOptions {
    /// Export what is under this key, or everything if it is ''
    #[arg(long, value_name = "KEY", default_value_t = Self::default().prefix)]
    pub prefix: String,
    /// Cast floating-point tensors of 16 bits or more, except those that the model keeps in float32
    #[arg(long, value_parser = ["bfloat16", "float16", "float32", "float64"])]
    pub dtype: Option<String>,
    /// A folder with a config or a tokenizer, which replace the checkpoint's own
    #[arg(long, value_name = "FOLDER")]
    pub assets: Vec<String>,
    /// Write the tensors alone, without a config or a tokenizer, whether or not they are a whole model
    #[arg(long, conflicts_with = "assets")]
    pub tensors_only: bool,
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
        Self {
            prefix: MODEL.into(),
            dtype: None,
            assets: Vec::new(),
            tensors_only: false,
            shard_bytes: 5_000_000_000,
            names: Names::default(),
        }
    }
}

/// Writes safetensors files, their index, the config and the tokenizer into the folder `out`, or
/// for a peft model its adapters. It replaces no file, and takes its own away again if it fails.
pub fn export(
    checkpoint: &Checkpoint,
    out: &dyn Store,
    options: &ExportOptions,
    mut transform: Option<&mut dyn Transform>,
    progress: Progress<'_>,
) -> Result<Converted> {
    let description = checkpoint.description();
    let present = Vec::from_iter(block_on(out.list(""))?.into_iter().map(|file| file.path));
    let has_config = present.iter().any(|name| name == CONFIG);
    let config = has_config.then(|| assets::read_text(out, CONFIG)).transpose()?;
    let folder = Folder::plan(checkpoint, options, config, &mut transform)?;
    let files = folder.lay_out(options.shard_bytes)?;
    let mut small = check_room(out, &present, &folder.assets)?;
    let index = folder.adapters.is_empty().then_some(INDEX);
    small.extend(index.map(|name| (name, safetensors::index(&files, &description.id).into())));

    let bytes = folder.tensors.iter().map(Header::bytes).sum();
    let mut progress = |done| progress(done, bytes);
    let mut sink = Sink::new(out, &files, &mut progress);
    let Folder { steps, tensors, .. } = &folder;
    let written = match transform {
        Some(transform) => transformed(checkpoint, steps, tensors, transform, &mut sink),
        None => streamed(checkpoint, steps, &files, &mut sink),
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
    let names = weights().chain(index).map(str::to_owned).chain(folder.assets.keys().cloned());
    Ok(Converted {
        run: description.run.clone(),
        step: description.step,
        tensors: tensors.len() as u64,
        bytes,
        values: 0,
        files: names.collect(),
        skipped: folder.skipped.clone(),
    })
}

/// Whether `out` holds a finished export of this checkpoint's model.
pub fn holds_export(out: &dyn Store, checkpoint: &Checkpoint) -> Result<bool> {
    match assets::read_text(out, INDEX) {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(false),
        index => {
            let index: Value = serde_json::from_slice(&index?).unwrap_or_default();
            Ok(index["metadata"][EXPORTED_FROM] == checkpoint.description().id)
        }
    }
}

/// Refuses a folder that holds other weights or other assets. Gives the assets that it lacks.
fn check_room<'a>(
    out: &dyn Store,
    present: &[String],
    assets: &'a Assets,
) -> Result<Vec<(&'a str, Bytes)>> {
    let mut lacking: BTreeMap<_, _> =
        assets.iter().map(|(name, data)| (&**name, data.clone())).collect();
    // transformers tells an adapter from a whole model by which of the two configs it finds.
    let other_kind = if assets.contains_key(ADAPTER_CONFIG) { CONFIG } else { ADAPTER_CONFIG };
    for name in present {
        let is_weights = name == INDEX || name.ends_with(EXTENSION) && !name.contains('/');
        let taken = match lacking.remove(&**name) {
            Some(data) => block_on(out.read(name, 0..data.len() as u64 + 1))? != data,
            None => is_weights || name == other_kind,
        };
        if taken {
            let url = out.url(name);
            let message = format!("{url} is in the way; delete it, or export to another folder");
            return Err(Error::new(ErrorKind::Exists, message));
        }
    }
    Ok(lacking.into_iter().collect())
}
