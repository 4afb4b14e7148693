//! The calling thread's side of a rank's saves.

use std::{
    collections::BTreeMap,
    sync::{Arc, atomic::Ordering::Relaxed},
    time::{Duration, Instant},
};

use futures::{
    FutureExt, TryFutureExt,
    future::{BoxFuture, Shared},
};
use parking_lot::Mutex;
use shardmill_gpu::Device;
use shardmill_store::{Error, ErrorKind, Result, block_on, interruptible, spawn};
use tokio::task::AbortHandle;

use super::{
    agree::Planner,
    buffers::Buffers,
    capture::{Capture, InTier},
    chunk,
    destination::{Destination, Waits},
    failover::Failover,
    finite,
    hello::Hello,
    plan::Plan,
    queue::{Queue, common},
    saving::{Copier, Purpose, Reporter, Saving, Spooler},
    snapshot::Snapshot,
    spool::Spool,
    state::State,
    stats::Monitor,
    upload::{Outgoing, upload},
};
use crate::{
    format::{Attempt, JobId},
    group::Group,
    stores::Stores,
    tiers::{Kind, Node, Peers, RankPart, Recycler, Tier},
};

const NOTABLE_WAIT: Duration = Duration::from_secs(1);
/// An overlapped copy begins this late, or after a hundredth of the time since the last. It would
/// otherwise take the cores from those ranks of its node that have yet to return from the call.
const COPY_DELAY: Duration = Duration::from_millis(10);

pub(crate) struct Saver {
    pub destination: Arc<Destination>,
    pub(super) spool: Option<Arc<Spool>>,
    /// This rank's node, unless the environment is to say.
    pub node: Option<Node>,
    /// Rank 0's names the job.
    pub(super) job: JobId,
    /// That of the last save or snapshot.
    pub(super) counter: u64,
    /// Whether the ranks have tried the primary together.
    pub(super) is_judged: bool,
    pub(super) planner: Planner,
    buffers: Option<Buffers>,
    /// The memory disk's files, if they have been reserved.
    pub(super) warming: Option<Arc<Recycler>>,
    /// The same, once a save has used them.
    recycler: Option<Arc<Recycler>>,
    pub(super) queue: Queue,
    /// The last save or snapshot that was begun.
    pub(super) last: Option<Saving>,
    /// Rank 0's claim on the run, if it has been begun in the background.
    pub(super) claiming: Option<Claiming>,
    failovers: Mutex<BTreeMap<u64, Saving>>,
}

pub(super) struct Claiming {
    pub outcome: Shared<BoxFuture<'static, Result<()>>>,
    pub task: AbortHandle,
}

/// A call of `save` or `snapshot`.
pub(crate) struct Request {
    pub step: u64,
    pub kind: Kind,
}

impl Saver {
    pub fn new(
        stores: &Arc<Stores>,
        tier: Option<Arc<dyn Tier>>,
        rank: usize,
        ranks: usize,
    ) -> Self {
        let waits = if tier.is_some() { Waits::InTier } else { Waits::InMemory };
        let destination =
            Arc::new(Destination::new(stores, Arc::clone(&stores.options), rank, ranks, waits));
        Self {
            spool: tier.map(|tier| Arc::new(Spool::new(tier, &destination))),
            destination,
            node: None,
            job: JobId::random(),
            counter: 0,
            is_judged: false,
            planner: Planner::default(),
            buffers: None,
            warming: None,
            recycler: None,
            queue: Queue::default(),
            last: None,
            claiming: None,
            failovers: Mutex::default(),
        }
    }

    /// Agrees on a save with the other ranks, and starts it. A rank without a `state` makes all
    /// fail.
    pub fn save(
        &mut self,
        group: &dyn Group,
        mut request: Request,
        state: Result<State<'_>>,
    ) -> Result<Saving> {
        let start = Instant::now();
        // An earlier save takes its buffers first, or both could wait for ever with half of theirs.
        let state = state.and_then(|state| {
            self.last.as_ref().map_or(Ok(()), Saving::wait_copied).map(|()| state)
        });
        let behind = start.elapsed();
        let (hellos, mut state) = self.greet(group, &request, state)?;
        self.judge(group)?;
        let plan = self.plan(group, &hellos, &mut state)?;

        if hellos.iter().any(|hello| hello.kind == Kind::Milestone) {
            request.kind = Kind::Milestone;
        }
        let has_optimizer = hellos.iter().any(|hello| hello.has_optimizer);
        // A save of the weights alone cannot take the place of one that a job could resume from.
        if !has_optimizer && let Some(saving) = self.queue.last_with_optimizer.take() {
            saving.make_milestone();
        }
        self.supersede(group, &hellos, request.step)?;
        let started = self.start(&request, &plan, state, start, behind);
        if has_optimizer {
            self.queue.last_with_optimizer.clone_from(&self.queue.last);
        }
        started
    }

    /// Agrees on a snapshot with the other ranks and starts it, unless one of them is still busy.
    pub fn snapshot(&mut self, group: &dyn Group, step: u64, state: State<'_>) -> Result<Snapshot> {
        let (start, request) = (Instant::now(), Request { step, kind: Kind::Snapshot });
        let no_tier = || {
            Error::invalid("a snapshot needs a folder on each node")
                .with_hint("give {local_dir}, such as /dev/shm/job")
        };
        let state = self.spool.as_ref().map(|_| state).ok_or_else(no_tier);
        let (hellos, mut state) = self.greet(group, &request, state)?;
        let mut saving = None;
        if !hellos.iter().any(|hello| hello.is_busy) {
            let plan = self.plan(group, &hellos, &mut state)?;
            // The claim fences what earlier jobs have left, on any node that may come back.
            if self.queue.open.iter().all(Saving::is_finished) {
                self.begin_claim(None);
            }
            saving = Some(self.start(&request, &plan, state, start, Duration::ZERO)?);
        }
        let stats = &mut self.destination.counters.lock().stats;
        *if saving.is_some() { &mut stats.snapshots } else { &mut stats.snapshots_skipped } += 1;
        stats.snapshot_blocked_seconds += start.elapsed().as_secs_f64();
        Ok(Snapshot { step, blocked: start.elapsed(), saving })
    }

    fn plan(
        &mut self,
        group: &dyn Group,
        hellos: &[Hello],
        state: &mut State<'_>,
    ) -> Result<Arc<Plan>> {
        let digests = hellos.iter().map(|hello| hello.digest).collect();
        self.planner.agree(group, &self.destination.options, state, digests)
    }

    /// Starts to serve the other ranks, if the job has `peer_copies` and has not done so yet.
    pub(super) fn connect(&self, group: &dyn Group) -> Result<()> {
        let options = &self.destination.options;
        if let Some(spool) = &self.spool
            && options.peer_copies > 0
            && spool.peers.get().is_none()
        {
            let peers =
                Peers::connect(group, &spool.tier, &spool.guests, options, self.node.clone())?;
            spool.peers.get_or_init(|| Arc::new(peers));
        }
        Ok(())
    }

    /// Lets the save of `step` take the place of those that wait on all ranks.
    fn supersede(&self, group: &dyn Group, hellos: &[Hello], step: u64) -> Result<()> {
        let waiting = common(hellos.iter().map(|hello| &hello.waiting));
        if waiting.is_empty() {
            return Ok(());
        }
        for saving in self.queue.supersede(group, &waiting)? {
            let mut counters = self.destination.counters.lock();
            counters.superseded(saving);
            if self.destination.rank == 0 {
                log::warn!(
                    "{} is behind, so step {step} supersedes step {}; {}",
                    self.destination.store.location(),
                    saving.step(),
                    counters.staleness()
                );
            }
        }
        Ok(())
    }

    /// Starts the background work and copies the state. The call began at `start`, and has been
    /// `behind` an earlier save for so long.
    pub(super) fn start(
        &mut self,
        request: &Request,
        plan: &Arc<Plan>,
        state: State<'_>,
        start: Instant,
        behind: Duration,
    ) -> Result<Saving> {
        let (step, to) = (request.step, Arc::clone(&self.destination));
        let attempt = self.next_attempt(step, 0);
        let is_snapshot = request.kind == Kind::Snapshot;
        let purpose = if is_snapshot { Purpose::Snapshot } else { Purpose::Save };
        let mut saving = Saving::new(&attempt, purpose, start);
        if request.kind == Kind::Milestone {
            saving.make_milestone();
        }

        let State { tensors, values, datasets, metadata, files, finite, watch, .. } = state;
        let values = values.into_iter().zip(&plan.own_values).filter(|(_, own)| **own);
        let part = Arc::new(RankPart {
            attempt,
            map: Arc::clone(&plan.map),
            values: values.map(|(value, _)| value).collect(),
            datasets,
            metadata,
            files,
            time: None,
            former_ranks: None,
        });
        // This is brief, and the other ranks have begun the save, so Ctrl-C has to wait for it.
        let recycler = |spool: &Arc<Spool>| {
            interruptible(|| false, || block_on(spool.recycler(&self.job).map(Ok)))
        };
        let in_tier = self.spool.as_ref().map_or(Ok(None), recycler)?;
        self.recycler = in_tier.clone().or(self.recycler.take());
        let in_tier =
            in_tier.map(|recycler| InTier { recycler, is_required: is_snapshot, rest: None });
        let (capture, chunks) = Capture::new(plan, self.buffers(), in_tier);
        let mut chunks = chunk::hashed(&plan.map, chunks);
        if is_snapshot {
            chunks = finite::checked(&plan.map, &finite, chunks);
        }
        // The last chunk waits for the lender's approval. By then all chunks have been copied, so
        // the wait keeps no buffer from the copy.
        if let Some(watch) = watch.as_ref().filter(|_| plan.chunks_copied_at_once() < chunks.len())
            && let Some(last) = chunks.pop()
        {
            let decision = watch.approval().decision();
            chunks.push(last.and_then(|chunk| decision.map_ok(|()| chunk)).boxed());
        }
        let before = self.last.replace(saving.clone());
        let is_delayed = is_snapshot && to.ranks > 1 && watch.is_some();
        let delay = before.as_ref().filter(|_| is_delayed).map(|it| COPY_DELAY.min(it.age() / 100));
        match &self.spool {
            Some(spool) => chunks = spool.intercept(&part, chunks, &saving, before),
            None => drop(Spooler(saving.clone())),
        }
        if is_snapshot {
            drop(chunks);
        } else {
            self.enqueue(&saving, |reporter, previous| {
                upload(Outgoing { part, chunks, previous, reporter }, to)
            });
        }

        let sources = tensors.into_iter().map(|source| source.data).collect();
        let taken = capture.take(
            sources,
            Copier { saving: saving.clone(), watch },
            delay.unwrap_or_default(),
            // A snapshot's buffers wait for nothing but a local disk.
            !is_snapshot && self.destination.ranks > 1,
        );
        saving.returned(behind + taken.inspect_err(|error| saving.give_up(error))?);
        if !is_snapshot {
            self.destination.counters.lock().returned(&saving);
        }
        if saving.waited() > NOTABLE_WAIT {
            log::warn!(
                "the save of step {step} waited {:.1?} for a free buffer: the store is behind, or \
                 the state is larger than memory_budget or than the cgroup can spare",
                saving.waited()
            );
        }
        Ok(saving)
    }

    /// Names the job's next save, whose counter is `wanted` if that is still free.
    pub(super) fn next_attempt(&mut self, step: u64, wanted: u64) -> Attempt {
        // A stop may send the last save to each mirror, under the counters that follow its own.
        let may_fail_over = self.spool.is_some() && self.counter > 0;
        let stride = if may_fail_over { self.destination.stores.all().len() as u64 } else { 1 };
        self.counter = wanted.max(self.counter + stride);
        let (run, job) = (self.destination.options.run.clone(), self.job.clone());
        Attempt { run, step, job, counter: self.counter }
    }

    /// Starts a save's `upload`, which is given the save before it.
    pub(super) fn enqueue<F: Future<Output = Reporter> + Send + 'static>(
        &mut self,
        saving: &Saving,
        upload: impl FnOnce(Reporter, Option<Saving>) -> F,
    ) {
        self.destination.counters.lock().began(saving);
        let (upload, spool) =
            (upload(Reporter::new(saving), self.queue.last.clone()), self.spool.clone());
        spawn(async move {
            let reporter = upload.await;
            if let Some(spool) = spool {
                spool.ended(&reporter.saving).await;
            }
        });
        self.queue.push(saving);
    }

    /// Waits until no save is under way, and the last snapshot is in this rank's tier.
    pub fn settle(&self) -> Result<()> {
        self.wait_for_snapshot()?;
        self.queue.settle()
    }

    pub(super) fn wait_for_snapshot(&self) -> Result<()> {
        let last = self.last.as_ref().filter(|last| last.is_snapshot());
        last.map_or(Ok(()), |snapshot| block_on(snapshot.spooled().map(|_| Ok(()))))
    }

    /// Settles, and fails if a save did that no caller has heard of.
    pub fn wait(&mut self) -> Result<()> {
        self.settle()?;
        self.queue.dismiss_excused(false);
        let failure = self.queue.untold_failure();
        failure.map_or(Ok(()), |(counter, error)| Err(self.queue.tell(counter, error)))
    }

    /// Makes the newest save and the milestones durable as fast as it can, and then waits for the
    /// mirrors.
    pub fn flush(&mut self) -> Result<()> {
        if let Some(spool) = &self.spool {
            spool.is_quiet.store(true, Relaxed);
            self.queue.cancel_older();
            let failover = Failover { spool, primary: &self.destination, begun: &self.failovers };
            if block_on(async { Ok(failover.run(&self.queue).await) })? {
                self.queue.open.clear();
                return Ok(());
            }
        }
        let saved = self.wait();
        if !saved.as_ref().is_err_and(|error| error.kind() == ErrorKind::Interrupted) {
            block_on(self.destination.stores.flush_mirrors().map(Ok))?;
        }
        saved
    }

    /// Gets the memory for a first copy of about `bytes` ready. With peers, that is for two
    /// generations of this rank's parts and of theirs.
    pub fn reserve(&mut self, bytes: u64) {
        if self.last.as_ref().is_some_and(|last| !last.is_recovery()) {
            return;
        }
        let in_memory = self.spool.as_ref().and_then(|spool| {
            let recycler = interruptible(|| false, || block_on(spool.tier.recycler().map(Ok)));
            Some((Arc::clone(spool), recycler.ok()??))
        });
        let Some((spool, recycler)) = in_memory else { return self.buffers().warm(bytes) };
        let heir = self.last.as_ref().map(|_| self.job.clone());
        let copies = spool.peers.get().map_or(0, |peers| peers.holders.len() as u64);
        let most = if copies == 0 { 1 } else { 2 * (1 + copies) };
        recycler.want(bytes.saturating_mul(most));
        self.warming = Some(Arc::clone(&recycler));
        spawn(async move {
            let bytes = spool.room_to_warm(heir, bytes, most).await;
            let warming = Arc::clone(&recycler);
            let thread = std::thread::Builder::new().name("shardmill-warm".into());
            if thread.spawn(move || warming.warm(bytes)).is_err() {
                recycler.want(0);
            }
        });
    }

    fn buffers(&mut self) -> &mut Buffers {
        self.buffers.get_or_insert_with(|| Buffers::new(self.destination.memory_budget()))
    }

    /// Pins the buffers for a first copy of about `bytes` from `device`.
    pub fn pin(&mut self, device: Device, bytes: u64) {
        if self.last.as_ref().is_none_or(Saving::is_recovery) {
            self.buffers().pin(device, bytes);
        }
    }

    /// Frees the pinned buffers and the memory disk's files that no save is using. That can wait
    /// for the device.
    pub fn free_buffers(&self) {
        self.buffers.iter().for_each(Buffers::unpin);
        self.recycler.iter().chain(&self.warming).for_each(|recycler| recycler.clear());
    }

    pub fn monitor(&self) -> Monitor {
        Monitor {
            counters: Arc::clone(&self.destination.counters),
            stores: Arc::clone(&self.destination.stores),
            tier: self.spool.as_ref().map(|spool| Arc::clone(&spool.tier)),
        }
    }
}

impl Drop for Saver {
    fn drop(&mut self) {
        // The last task may not have ended yet, and the next job must not take this one for alive.
        if let Some(spool) = &self.spool
            && self.queue.open.iter().all(Saving::is_finished)
        {
            self.claiming.as_ref().inspect(|claiming| claiming.task.abort());
            spool.close();
        }
    }
}
