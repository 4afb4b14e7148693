//! `--export`: the finished model, as a folder for transformers.

use shardmill_ckpt::{
    History,
    convert::{ExportOptions, export},
};
use shardmill_store::{Error, ErrorKind, Result, block_on, open_with_timeout};

use crate::{
    Options,
    run::{MAIN, checkpoints_of},
};

/// An export replaces no file, and the end of a run is a bad time to learn that.
pub(crate) fn check_room(options: &Options, has_steps: bool) -> Result<()> {
    let Some(folder) = options.export.as_ref().filter(|_| has_steps) else {
        return Ok(());
    };
    let store = open_with_timeout(folder, options.storage_timeout)?;
    let (files, _) = block_on(store.children(""))?;
    files.iter().find(|file| file.path.ends_with(".safetensors")).map_or(Ok(()), |file| {
        let url = store.url(&file.path);
        Err(Error::invalid(format!("{url} is in the way; delete it, or give another --export")))
    })
}

/// Unless the job `has_trained`, an earlier one may have exported the same step.
pub(crate) fn write(options: &Options, has_trained: bool) -> Result<()> {
    let Some(folder) = &options.export else { return Ok(()) };
    let open = |location: &str| open_with_timeout(location, options.storage_timeout);
    let checkpoint = History::new(open(&checkpoints_of(&options.run_dir))?).open(MAIN, None)?;
    match export(&checkpoint, &*open(folder)?, &ExportOptions::default(), None, &mut |_, _| ()) {
        Err(error) if error.kind() == ErrorKind::Exists && !has_trained => {
            log::warn!("nothing is exported: {error}");
            Ok(())
        }
        done => done.map(drop).map_err(|error| error.context("the run is saved, but not exported")),
    }
}
