//! Telling a reader that a later save than the store's waits on this machine's disk.

use shardmill_store::log::State;

use super::{disk::Disk, recover::may_commit};

/// The newest step that a dead job has left in `local_dir` for `store`, and that its restart would
/// try to commit. A disk that cannot be read, such as another machine's, has none.
pub(crate) async fn stranded_step(
    local_dir: &str,
    store: &str,
    state: &State,
    run: &str,
) -> Option<u64> {
    let disk = Disk::new(local_dir, &*shardmill_store::open(store).ok()?, run).ok()?;
    let owners = disk.survey().await.ok()?.into_values();
    let saves = owners.filter(|owner| owner.same_place && !owner.alive).flat_map(|it| it.saves);
    let mut newest = None;
    for (folder, _) in saves.filter(|(_, marks)| marks.whole && !marks.durable) {
        let label = disk.read_part(&folder).await.ok().map(|part| part.label);
        newest = newest.max(label.filter(|it| may_commit(state, run, it)).map(|it| it.step));
    }
    newest
}
