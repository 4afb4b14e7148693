//! Copying a state into chunks. Training waits for this, so it does nothing else.

use std::{collections::HashMap, sync::Arc, time::Duration};

use shardmill_store::{Bytes, Error, Result, cpu_pool};
use tokio::sync::oneshot;

use super::{
    buffers::{Buffers, Leased},
    download::{ChunkJob, Downloads},
    plan::Plan,
    saving::Copier,
};
use crate::{
    tensor::{Data, gather},
    tiers::{CHUNKS_TO_A_SEGMENT, ChunkMap, Pages, Recycler},
};

/// A chunk's copy: its tiles where the plan puts them, and zeros between.
pub(super) type Pending = oneshot::Receiver<Result<Leased>>;

pub(super) struct Capture {
    plan: Arc<Plan>,
    buffers: Buffers,
    /// The chunks whose copy has not begun, in order.
    jobs: Vec<ChunkJob>,
    in_tier: Option<InTier>,
}

/// Gives chunks their places in the files of a memory disk, so that spooling them copies nothing.
pub(super) struct InTier {
    pub recycler: Arc<Recycler>,
    /// Whether a chunk is of no use anywhere else, as a snapshot's.
    pub is_required: bool,
    /// What is left of the current segment.
    pub rest: Option<Pages>,
}

impl InTier {
    /// Chunks are asked for in order.
    fn lease(&mut self, map: &ChunkMap, chunk: usize) -> Result<Option<Leased>> {
        if chunk.is_multiple_of(CHUNKS_TO_A_SEGMENT) {
            let chunks = (chunk..map.chunks.len()).take(CHUNKS_TO_A_SEGMENT);
            self.rest = match self.recycler.take(chunks.map(|it| map.padded_len(it)).sum()) {
                Err(error) if self.is_required => return Err(error),
                pages => pages.ok(),
            };
        }
        let pages = self.rest.as_mut().map(|rest| rest.split_to(map.padded_len(chunk)));
        self.rest.take_if(|rest| rest.is_empty());
        Ok(pages.map(Leased::in_tier))
    }
}

impl Capture {
    /// A copy to make, and where each of its chunks will arrive.
    pub fn new(
        plan: &Arc<Plan>,
        buffers: &mut Buffers,
        in_tier: Option<InTier>,
    ) -> (Self, Vec<Pending>) {
        let job = |number| {
            let (sender, pending) = oneshot::channel();
            (ChunkJob { number, sender }, pending)
        };
        let (jobs, pending) = (0..plan.map.chunks.len()).map(job).unzip();
        let buffers = buffers.for_snapshot(plan.map.chunks.len());
        (Self { plan: Arc::clone(plan), buffers, jobs, in_tier }, pending)
    }

    /// Copies what must be copied now, and starts a thread on the rest.
    /// That begins after the `delay`. Gives the time spent waiting for buffers.
    ///
    /// With `holds_up_others`, a device's rest is left to the thread only once it has its buffers.
    /// Otherwise the next step would wait for storage, and the other ranks would wait for that step
    /// in a collective that has a time limit.
    pub fn take(
        mut self,
        sources: Vec<Data<'_>>,
        copier: Copier,
        delay: Duration,
        holds_up_others: bool,
    ) -> Result<Duration> {
        let mut downloads = Downloads::new(&self.plan, &sources)?;
        // A device is read faster into pinned buffers, even if those are then copied again.
        self.in_tier.take_if(|_| downloads.device.is_some());
        let mut waited = self.copy(self.plan.chunks_copied_at_once(), &sources, &mut downloads)?;
        while holds_up_others
            && downloads.device.is_some()
            && let lacking @ 1.. = self.jobs.len().saturating_sub(self.buffers.available())
        {
            waited += self.copy(lacking, &sources, &mut downloads)?;
        }
        if !self.jobs.is_empty() {
            let keep = |data| match data {
                Data::Now(_) => Data::Now(&[]),
                Data::Later(get) => Data::Later(get),
                Data::Device(memory) => Data::Device(memory),
            };
            let sources: Vec<Data<'static>> = sources.into_iter().map(keep).collect();
            let rest = move || {
                std::thread::sleep(delay);
                // A failure has gone to the chunk's receiver.
                drop(self.copy(self.jobs.len(), &sources, &mut downloads));
                drop(copier);
            };
            let thread = std::thread::Builder::new().name("shardmill-copy".into());
            thread.spawn(rest).map_err(|error| Error::io("start", "a thread", &error))?;
        }
        Ok(waited)
    }

    /// Fills the next `count` chunks on all compute threads, ahead of any hashing or coding.
    fn copy(
        &mut self,
        count: usize,
        sources: &[Data<'_>],
        downloads: &mut Downloads,
    ) -> Result<Duration> {
        let (plan, buffers, mut last) = (&*self.plan, &self.buffers, None);
        let (mut is_full, mut held_back) = (false, None);
        let waited = cpu_pool().in_place_scope(|scope| {
            // It is given a chunk's buffer once the tiles from devices are in it.
            let mut landed = |to: Result<Leased>, ChunkJob { number, sender }| {
                let lent = lend_chunk(plan, number, sources, &mut last);
                scope.spawn(move |_| {
                    let fill = |to| Ok(fill(plan, number, sources, &lent?, to));
                    drop(sender.send(to.and_then(fill)))
                });
            };
            let mut waited = Ok(Duration::ZERO);
            for job in self.jobs.drain(..count).take_while(|job| !job.sender.is_closed()) {
                match self.in_tier.as_mut().map_or(Ok(None), |it| it.lease(&plan.map, job.number)) {
                    // The memory disk may have taken what was left when the budget was settled.
                    Ok(None) if self.in_tier.is_some() => {
                        held_back.get_or_insert_with(|| buffers.hold_back());
                    }
                    Ok(None) => {}
                    Ok(Some(leased)) => {
                        landed(Ok(leased), job);
                        continue;
                    }
                    Err(error) => {
                        drop(job.sender.send(Err(error)));
                        is_full = true;
                        break;
                    }
                }
                // The writers can free no buffer while they wait for those on their way.
                while buffers.available() == 0 && downloads.land(&mut landed) {}
                match buffers.lease(downloads.device) {
                    Ok((leased, wait)) => {
                        waited = waited.map(|waited| waited + wait);
                        downloads.start(job, leased, &mut landed);
                    }
                    Err(error) => {
                        drop(job.sender.send(Err(error.clone())));
                        waited = Err(error);
                        break;
                    }
                }
            }
            while downloads.land(&mut landed) {}
            waited
        });
        if is_full {
            self.jobs.clear();
        }
        waited
    }
}

/// Asks for a chunk's [`Data::Later`] sources. `last` keeps the latest, which the next chunk may
/// go on with.
fn lend_chunk(
    plan: &Plan,
    chunk: usize,
    sources: &[Data<'_>],
    last: &mut Option<(usize, Bytes)>,
) -> Result<HashMap<usize, Bytes>> {
    let mut lent = HashMap::new();
    for (_, origin) in plan.tiles(chunk) {
        if let Data::Later(get) = &sources[origin.source] {
            let layout = &plan.signature.tensors[origin.source].layout;
            let held = last.take().filter(|(source, _)| *source == origin.source);
            let data = held.map_or_else(|| layout.checked(get()?), |(_, data)| Ok(data))?;
            lent.insert(origin.source, last.insert((origin.source, data)).1.clone());
        }
    }
    Ok(lent)
}

/// Adds a chunk's tiles from the host, and the zeros between all tiles.
fn fill(
    plan: &Plan,
    chunk: usize,
    sources: &[Data<'_>],
    lent: &HashMap<usize, Bytes>,
    mut leased: Leased,
) -> Leased {
    let mut end = 0;
    for (slot, origin) in plan.tiles(chunk) {
        leased.bytes()[end..slot.bytes.start].fill(0);
        end = slot.bytes.end;
        let data = match &sources[origin.source] {
            Data::Device(_) => continue,
            Data::Now(data) => data,
            Data::Later(_) => &lent[&origin.source][..],
        };
        let layout = &plan.signature.tensors[origin.source].layout;
        gather(layout, origin.part, data, &slot.region, &mut leased.bytes()[slot.bytes.clone()]);
    }
    leased
}
