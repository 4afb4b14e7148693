//! Copying a state into reused buffers. Training waits for this, so it does nothing else.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use shardmill_store::{ALIGN, Buffer, Bytes, Error, Hasher, Pool, Result, block_on, cpu_pool};
use tokio::sync::{OwnedSemaphorePermit, Semaphore, oneshot};

use super::{
    Data, Source,
    plan::{Chunk, Plan},
    saving::Copier,
    warming::Warming,
};
use crate::{Layout, Part, Region, copy::copy, tiling::MAX_TILE_BYTES};

pub(super) const CHUNK_BYTES: usize = 16 << 20;
/// Writers hold a few chunks until more arrive, so fewer buffers than this could stall.
const MIN_CHUNKS: usize = 16;
pub(crate) const MIN_MEMORY: u64 = (MIN_CHUNKS * CHUNK_BYTES) as u64;

/// A chunk's copy: its tiles where the plan puts them, and zeros between.
pub(super) type Pending = oneshot::Receiver<Result<Leased>>;

/// The memory for one snapshot, or as much of one as the budget allows.
pub(super) struct Buffers {
    pool: Pool,
    free: Arc<Semaphore>,
    count: usize,
    most: usize,
    warming: Option<Warming>,
}

impl Buffers {
    pub(super) fn new(budget: u64) -> Self {
        let free = Arc::new(Semaphore::new(MIN_CHUNKS));
        Self {
            pool: Pool::new(budget as usize),
            free,
            count: MIN_CHUNKS,
            most: budget as usize / CHUNK_BYTES,
            warming: None,
        }
    }

    /// Gets buffers for a snapshot of `bytes` ready in the background.
    pub(super) fn warm(&mut self, bytes: u64) {
        let count = self.most.min(bytes as usize / CHUNK_BYTES);
        self.warming = None;
        self.warming = Some(Warming::start(&self.pool, count));
    }

    /// A snapshot to take, and where each of its chunks will arrive.
    pub(super) fn begin(&mut self, plan: &Arc<Plan>) -> (Snapshot, Vec<Pending>) {
        self.warming = None;
        let more = plan.chunks.len().min(self.most).saturating_sub(self.count);
        self.free.add_permits(more);
        self.count += more;
        let (senders, pending) = plan.chunks.iter().map(|_| oneshot::channel()).unzip();
        let (pool, free) = (self.pool.clone(), Arc::clone(&self.free));
        (Snapshot { plan: Arc::clone(plan), pool, free, senders }, pending)
    }
}

/// A buffer that counts against the budget.
pub(super) struct Leased {
    pub buffer: Buffer,
    _permit: OwnedSemaphorePermit,
}

impl Leased {
    /// The first `len` bytes, padded with zeros for a direct write.
    pub(super) fn freeze(mut self, len: usize) -> Frozen {
        let padded = len.next_multiple_of(ALIGN);
        self.buffer[len..padded].fill(0);
        Frozen { data: Bytes::from_owner(self.buffer).slice(..padded), _permit: self._permit }
    }
}

/// A buffer that writes share. Only the save's own hold counts against the budget, or a write
/// that never returns would take a buffer from all later saves.
pub(super) struct Frozen {
    pub data: Bytes,
    _permit: OwnedSemaphorePermit,
}

pub(super) struct Snapshot {
    plan: Arc<Plan>,
    pool: Pool,
    free: Arc<Semaphore>,
    senders: Vec<oneshot::Sender<Result<Leased>>>,
}

impl Snapshot {
    /// Copies what must be copied now on all compute threads, and starts one thread on the rest.
    /// Gives the time spent waiting for buffers.
    pub(super) fn take(mut self, sources: Vec<Data<'_>>, copier: Copier) -> Result<Duration> {
        let now = self.plan.chunks.partition_point(|chunk| !chunk.later);
        let later = self.senders.split_off(now);
        let senders = std::mem::replace(&mut self.senders, later);
        let mut waited = Duration::ZERO;
        cpu_pool().in_place_scope(|scope| {
            for (chunk, sender) in self.plan.chunks.iter().zip(senders) {
                let (leased, wait) = self.lease()?;
                waited += wait;
                let (plan, sources) = (&self.plan, &sources);
                scope.spawn(move |_| {
                    drop(sender.send(fill(plan, chunk, sources, leased, &mut None)))
                });
            }
            Ok(())
        })?;
        if !self.senders.is_empty() {
            let keep =
                |data| if let Data::Later(get) = data { Data::Later(get) } else { Data::Now(&[]) };
            let sources: Vec<Data<'static>> = sources.into_iter().map(keep).collect();
            let rest = move || {
                let mut last = None;
                for (chunk, sender) in
                    self.plan.chunks[now..].iter().zip(std::mem::take(&mut self.senders))
                {
                    let copied = self
                        .lease()
                        .and_then(|(to, _)| fill(&self.plan, chunk, &sources, to, &mut last));
                    if sender.send(copied).is_err() {
                        break;
                    }
                }
                drop(copier);
            };
            let thread = std::thread::Builder::new().name("shardmill-copy".into());
            thread.spawn(rest).map_err(|error| Error::io("start", "a thread", &error))?;
        }
        Ok(waited)
    }

    fn lease(&self) -> Result<(Leased, Duration)> {
        let (permit, waited) = match Arc::clone(&self.free).try_acquire_owned() {
            Ok(permit) => (permit, Duration::ZERO),
            Err(_) => {
                let start = Instant::now();
                let closed = |error| Error::invalid(format!("no snapshot buffer: {error}"));
                let permit = block_on(async {
                    Arc::clone(&self.free).acquire_owned().await.map_err(closed)
                })?;
                (permit, start.elapsed())
            }
        };
        Ok((Leased { buffer: self.pool.take(CHUNK_BYTES)?, _permit: permit }, waited))
    }
}

/// `last` keeps the latest [`Data::Later`] source, which the next chunk may go on with.
fn fill(
    plan: &Plan,
    chunk: &Chunk,
    sources: &[Data<'_>],
    mut leased: Leased,
    last: &mut Option<(usize, Bytes)>,
) -> Result<Leased> {
    let mut end = 0;
    for slot in &chunk.slots {
        let layout = &plan.signature.tensors[slot.source].layout;
        let data = match &sources[slot.source] {
            Data::Now(data) => data,
            Data::Later(get) => {
                let held = last.take().filter(|(source, _)| *source == slot.source);
                let data = held.map_or_else(|| lend(layout, &**get), |(_, data)| Ok(data))?;
                &last.insert((slot.source, data)).1[..]
            }
        };
        leased.buffer[end..slot.bytes.start].fill(0);
        let tile = &mut leased.buffer[slot.bytes.clone()];
        gather(layout, slot.part, data, &slot.region, tile);
        end = slot.bytes.end;
    }
    Ok(leased)
}

fn lend(layout: &Layout, get: &dyn Fn() -> Result<Bytes>) -> Result<Bytes> {
    let data = get()?;
    layout.check(data.len()).map(|()| data)
}

/// Packs `region`, a tile of one part of a layout that was checked against `data`, into `tile`.
fn gather(layout: &Layout, part: usize, data: &[u8], region: &Region, tile: &mut [u8]) {
    let (item, part) = (usize::from(layout.header.dtype.size), &layout.parts[part]);
    assert!(
        part.reach() as usize * item <= data.len() && region.volume() as usize * item == tile.len()
    );
    let packed = Part::packed(region.clone(), 0);
    // SAFETY: tiles lie inside their part and are not empty, the assertion bounds both blocks,
    // and `tile` is borrowed exclusively.
    unsafe { copy(region, item, (data.as_ptr(), part), (tile.as_mut_ptr(), &packed)) };
}

/// Hashes one box of a source in row-major order, whatever its strides.
pub(super) fn hash_part(source: &Source<'_>, part: usize, hasher: &mut Hasher) -> Result<()> {
    let layout = &source.layout;
    let lent;
    let data = match &source.data {
        Data::Now(data) => data,
        Data::Later(get) => {
            lent = lend(layout, &**get)?;
            &lent[..]
        }
    };
    let (item, held) = (usize::from(layout.header.dtype.size), &layout.parts[part]);
    let volume = held.region.volume();
    if *held == Part::packed(held.region.clone(), held.start) {
        hasher.update(&data[held.start as usize * item..][..volume as usize * item]);
        return Ok(());
    }
    let (sizes, mut slab): (Vec<u64>, _) = (held.region.sizes().collect(), Vec::new());
    let runs: Vec<_> = held.region.0.iter().map(|side| vec![side.clone()]).collect();
    let step = MAX_TILE_BYTES / item as u64;
    let slabs =
        (0..volume).step_by(step as usize).flat_map(|at| Part::flat(&sizes, at..at + step, 1));
    for Part { region, .. } in slabs.flat_map(|local| local.spread(&runs)) {
        slab.resize(region.volume() as usize * item, 0);
        gather(layout, part, data, &region, &mut slab);
        hasher.update(&slab);
    }
    Ok(())
}
