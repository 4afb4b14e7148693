//! Copying a store, with the checkpoint that a torn last log entry stands for.

use std::sync::Arc;

use shardmill_store::{
    Result, Store,
    copy::{Copied, Only, Options, Progress, copy_with},
    log::Log,
};

use super::rebuild::recover_torn;

/// As [`shardmill_store::copy::copy`], but it sees the same checkpoints as a load does after a crash
/// inside a commit. It writes nothing to the source.
pub async fn copy(
    source: &Arc<dyn Store>,
    destination: &Arc<dyn Store>,
    only: Option<&Only>,
    options: &Options,
    progress: &Progress,
) -> Result<Copied> {
    let recover = async |log: &mut Log| recover_torn(&**source, log).await;
    copy_with(source, destination, only, options, progress, recover).await
}
