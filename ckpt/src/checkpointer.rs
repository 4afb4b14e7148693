//! One rank's handle on a run's checkpoints.

use std::{net::IpAddr, sync::Arc, time::Duration};

use shardmill_gpu::{Device, Path};
use shardmill_store::{Error, Result, Store, block_on, check_writable};

use crate::{
    group::Group,
    history::History,
    load::{Checkpoint, Contents, Load, Wanted},
    options::{LoadOptions, Options},
    save::{Monitor, Request, Saver, Saving, Snapshot, State, Stats},
    stores::{Hold, Stores, follow},
    tiers::{Disk, Kind, Tier},
};

/// Saves and loads a run's checkpoints. All ranks of its group make the same calls in the same
/// order, except where a method says that it is local.
pub struct Checkpointer {
    stores: Arc<Stores>,
    group: Box<dyn Group>,
    saver: Saver,
    process: u32,
}

impl Checkpointer {
    /// Touches no storage, and no other rank.
    pub fn new(store: Arc<dyn Store>, options: Options, group: Box<dyn Group>) -> Result<Self> {
        options.check()?;
        let disk = |folder: &str| {
            Result::<_>::Ok(Arc::new(Disk::new(folder, &*store, &options.run)?) as _)
        };
        Self::open(&store, options.local_dir.as_deref().map(disk).transpose()?, options, group)
    }

    /// As [`new`](Self::new), with saves that go through `tier` as they would through a
    /// `local_dir`. Each rank has its own handle on a tier.
    pub fn with_tier(
        store: Arc<dyn Store>,
        tier: Arc<dyn Tier>,
        options: Options,
        group: Box<dyn Group>,
    ) -> Result<Self> {
        options.check_ranges()?;
        if options.local_dir.is_some() {
            return Err(Error::invalid("give a tier or a local_dir, not both"));
        }
        Self::open(&store, Some(tier), options, group)
    }

    fn open(
        store: &Arc<dyn Store>,
        tier: Option<Arc<dyn Tier>>,
        options: Options,
        group: Box<dyn Group>,
    ) -> Result<Self> {
        let stores = Arc::new(Stores::open(store, options, group.rank(), group.size())?);
        let saver = Saver::new(&stores, tier, group.rank(), group.size());
        Ok(Self { stores, group, saver, process: std::process::id() })
    }

    /// Adds a mirror that is open already, as [`Options::mirrors`] does by its location. All ranks
    /// add the same ones in the same order, before they save or load.
    pub fn add_mirror(&mut self, store: Arc<dyn Store>) -> Result<()> {
        self.stores.add_mirror(store)
    }

    /// Starts a save, and returns once the state's [`Data::Now`](crate::Data) memory may change.
    ///
    /// If an earlier save failed and no caller has heard of it, all ranks get that error instead.
    pub fn save(&mut self, step: u64, state: State<'_>) -> Result<Saving> {
        self.check_process()?;
        let milestone =
            self.stores.options.keep_every.is_some_and(|every| step.is_multiple_of(every));
        let kind = if milestone { Kind::Milestone } else { Kind::Save };
        self.saver.save(&*self.group, Request { step, kind }, Ok(state))
    }

    /// Saves as [`save`](Self::save) does, but no newer save supersedes this one.
    pub fn save_milestone(&mut self, step: u64, state: State<'_>) -> Result<Saving> {
        self.check_process()?;
        self.saver.save(&*self.group, Request { step, kind: Kind::Milestone }, Ok(state))
    }

    /// Starts a save that stays in `local_dir` and on the `peer_copies` other nodes, and returns as
    /// [`save`](Self::save) does. A restart goes on from it, and [`close`](Self::close) uploads it.
    ///
    /// All ranks skip it if the last save or snapshot is still on its way to those places. What
    /// goes wrong with a tier costs a warning, and is no error.
    pub fn snapshot(&mut self, step: u64, state: State<'_>) -> Result<Snapshot> {
        self.check_process()?;
        self.saver.snapshot(&*self.group, step, state)
    }

    /// Waits until this rank's part of the last save or snapshot has come as far as it will in the
    /// tiers, and says whether its peers have it. This is local.
    pub fn wait_replicated(&self) -> Result<bool> {
        self.check_process()?;
        self.saver.wait_replicated()
    }

    /// The steps of this job's snapshots that all ranks still have and that no save has followed,
    /// oldest first. These are the last one or two, and [`load`](Self::load) takes any of them.
    pub fn snapshots(&mut self) -> Result<Vec<u64>> {
        self.check_process()?;
        self.saver.snapshot_steps(&*self.group)
    }

    /// Deletes this job's snapshots of the steps `after` this one, from all nodes.
    pub fn drop_snapshots(&mut self, after: u64) -> Result<()> {
        self.check_process()?;
        self.saver.drop_snapshots(&*self.group, after)
    }

    /// The upload of the state that a load has taken from a dead job's tiers, until the next save.
    /// This is local.
    pub fn recovered(&self) -> Option<Saving> {
        self.saver.recovered()
    }

    /// Names this rank's node and the address to listen on, in place of the environment.
    #[doc(hidden)]
    pub fn set_node(&mut self, name: &str, address: IpAddr) {
        self.saver.node = Some((name.into(), address));
    }

    /// Takes this rank's place in a save or a snapshot for which it has no state, so that every rank fails with
    /// `error` and none is left waiting.
    pub fn fail_save(&mut self, error: Error) -> Error {
        let request = Request { step: 0, kind: Kind::Save };
        self.saver.save(&*self.group, request, Err(error.clone())).err().unwrap_or(error)
    }

    /// Loads a checkpoint into the memory that `wanted` names for it, after waiting for this
    /// checkpointer's own saves. `None` if the run has no checkpoint.
    ///
    /// A newer snapshot or save that only the tiers have is loaded in its place. If a dead job left
    /// it, it is uploaded in the background.
    ///
    /// `wanted` is asked again if the checkpoint proves damaged and an older one is tried. Keys
    /// and shapes are checked on all ranks before any memory is written.
    pub fn load<'a>(
        &mut self,
        options: &LoadOptions,
        wanted: impl FnMut(&Arc<Contents>) -> Result<Wanted<'a>>,
    ) -> Result<Option<Arc<Checkpoint>>> {
        self.check_process()?;
        let holdings = self.saver.holdings(&*self.group)?;
        Load::new(&*self.group, &mut self.saver, options, &holdings).run(wanted)
    }

    /// Waits until the run has a checkpoint newer than log entry `after`, and holds the oldest
    /// such against pruning; with no `after`, the latest. `None` if `timeout` passes first.
    ///
    /// It writes nothing to the log. Where it cannot write at all, the checkpoint may be pruned
    /// meanwhile, and a load of it then fails as `NotFound`.
    pub fn follow(
        &mut self,
        after: Option<u64>,
        timeout: Option<Duration>,
    ) -> Result<Option<Hold>> {
        self.check_process()?;
        follow(&self.stores, &*self.group, after, timeout)
    }

    /// Fails now, and not only at the first save, if the store cannot be written safely.
    #[doc(hidden)]
    pub fn check_store(&mut self) -> Result<()> {
        self.check_process()?;
        let check = || block_on(check_writable(&*self.stores.primary));
        self.group.broadcast("store", check)?;
        self.saver.judge(&*self.group)
    }

    /// Has the same found out in the background, before any save that begins from now on is
    /// committed. Neither this call nor that save waits for the store.
    #[doc(hidden)]
    pub fn check_store_later(&mut self) -> Result<()> {
        self.check_process()?;
        self.saver.judge_later(&*self.group)
    }

    /// Fences the run's earlier writers now, and not only at the first save, so that of two jobs
    /// the one that started last goes on. This is local.
    #[doc(hidden)]
    pub fn claim(&mut self) -> Result<()> {
        self.check_process()?;
        self.saver.claim()
    }

    /// Gets the memory for a first snapshot of about `bytes` ready in the background, so that the
    /// first save pauses no longer than later ones. This is local.
    pub fn reserve(&mut self, bytes: u64) {
        self.saver.reserve(bytes);
    }

    /// The same for a state that may be on the GPU of that ordinal, with
    /// [`pin_buffers`](Self::pin_buffers).
    pub fn reserve_on(&mut self, gpu: Option<u32>, bytes: u64) {
        if let Some(gpu) = gpu {
            self.pin_buffers(gpu, bytes);
        }
        self.reserve(bytes);
    }

    /// Takes the device memory and the pinned buffers that saves of about `bytes` from a GPU need.
    /// Call it before the first step. What cannot be had now is asked for again by each save. This
    /// is local.
    pub fn pin_buffers(&mut self, gpu: u32, bytes: u64) {
        if let Ok(device) = Device::get(gpu)
            && device.prepare_checkpoints().path != Path::Plain
        {
            self.saver.pin(device, bytes);
        }
    }

    /// Frees the pinned buffers, and the files in a `local_dir` in memory, that no save is using.
    ///
    /// A drop only leaves the buffers for reuse, since freeing can wait for the device: it spoils a
    /// capture, and hangs behind a collective whose other rank is dead. So call this on the training
    /// thread, after a healthy end. This is local.
    pub fn free_buffers(&self) {
        if !self.is_forked() {
            self.saver.free_buffers();
        }
    }

    /// Waits for all saves, and fails if one did that no caller has heard of. This is local.
    /// Dropping a checkpointer does not wait.
    pub fn wait(&mut self) -> Result<()> {
        if self.is_forked() { Ok(()) } else { self.saver.wait() }
    }

    /// Waits as [`wait`](Self::wait) does, and then for the mirrors. One that fails, or is silent
    /// for a minute, is left behind with a warning. This is local.
    ///
    /// `upload_limit` is lifted, and with a `local_dir` older saves make way for the newest, unless
    /// they are milestones. If the store is slow to take those, they go to the mirrors at once too.
    ///
    /// A snapshot that is newer than any save is uploaded too, which takes the same call on all
    /// ranks.
    pub fn close(&mut self) -> Result<()> {
        self.without_limit(Saver::close)
    }

    /// Closes without uploading a snapshot, for a job whose other ranks may never get here. The
    /// snapshots stay in the tiers for its restart.
    pub fn close_alone(&mut self) -> Result<()> {
        self.without_limit(Saver::flush)
    }

    fn without_limit(&mut self, flush: fn(&mut Saver) -> Result<()>) -> Result<()> {
        if self.is_forked() {
            return Ok(());
        }
        self.stores.limit.set(None);
        let flushed = flush(&mut self.saver);
        self.stores.limit.set(self.stores.options.upload_limit);
        flushed
    }

    /// The checkpoints of the store and its mirrors, for listing, pinning and pruning. This is
    /// local.
    pub fn history(&self) -> History {
        History::of(Arc::clone(&self.stores))
    }

    /// How this rank's saves have fared. This is local, and touches no storage.
    pub fn stats(&self) -> Stats {
        self.monitor().stats()
    }

    /// Gives the same to other threads, also while this one is inside a call.
    #[doc(hidden)]
    pub fn monitor(&self) -> Monitor {
        self.saver.monitor()
    }

    fn is_forked(&self) -> bool {
        self.process != std::process::id()
    }

    fn check_process(&self) -> Result<()> {
        if self.is_forked() {
            return Err(Error::invalid("this Checkpointer was made before a fork; make a new one"));
        }
        Ok(())
    }
}
