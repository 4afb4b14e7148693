//! Runs ahead of the training loop, in two stages. Reads start minutes early, since stored tokens
//! are small. Batches, which are ten or more times as large, are made only a few steps early.

mod ahead;
mod cache;
mod extent;
mod pace;
mod pending;
mod read;
mod waits;

use std::{
    collections::VecDeque,
    pin::Pin,
    sync::Arc,
    task::{Context, Poll},
    time::{Duration, Instant},
};

use futures::{FutureExt, StreamExt, stream};
use shardmill_store::{Error, ErrorKind, Result, compute, spawn};
use tokio::{
    sync::{mpsc, oneshot},
    task::{JoinHandle, coop::consume_budget},
    time::timeout,
};

pub use self::waits::is_waiting_for_a_batch;
use self::{
    ahead::{Ahead, Budget},
    cache::{Cache, Wanted},
    extent::Held,
    waits::wait_for,
};
use crate::{
    Batch, LoaderOptions, State,
    batch::{Builder, Line, Recipe},
    options::{MAX_RANK_TOKENS, require},
    order::{Order, Step},
    random::{Key, Purpose},
};

/// The first batch has the machine to itself for this long. If it takes longer, the store is slow.
const HEAD_START: Duration = Duration::from_millis(30);
/// On a slow store each step then adds room for so many times its own rows. The rows that find none
/// are read alone, so the link is spared an extent for each of a thousand lanes at once.
const SLOW_START_GROWTH: u64 = 8;

/// All that is needed to make the batch of any step.
pub(crate) struct Maker {
    pub order: Arc<Order>,
    pub recipe: Arc<Recipe>,
    pub builder: Arc<Builder>,
    /// For its seed, its skips and its masks.
    pub state: State,
    pub rank: usize,
    pub world_size: usize,
}

/// This rank's part of a step, with its reads under way.
struct Work {
    step: u64,
    rows: usize,
    samples: Vec<(usize, u64)>,
    wanted: Vec<Wanted>,
}

impl Maker {
    /// Makes one batch, and reads no more than it needs.
    pub fn batch_at(self, step: u64) -> Result<Batch> {
        let global = self.order.named_step(step)?;
        let ahead = Arc::new(Ahead::new(Budget::default()));
        ahead.ask();
        let work = self.request(&mut Cache::new(&self, &ahead), step, global, false)?;
        wait_for(Arc::new(self).build(work))
    }

    fn request(&self, cache: &mut Cache, step: u64, global: Step, far: bool) -> Result<Work> {
        let Step { size, samples } = global;
        require(size.is_multiple_of(self.world_size as u64), || {
            format!("step {step} had {size} rows, which {} ranks cannot share", self.world_size)
        })?;
        let rows = size as usize / self.world_size;
        let seq_len = self.recipe.shape.seq_len;
        require((rows * seq_len) as u64 <= MAX_RANK_TOKENS, || {
            format!("step {step} had {size} rows of {seq_len} tokens, which need more ranks")
        })?;
        // A copy, since collecting in place would keep the memory of all ranks' samples.
        let samples = samples.chunks(rows).nth(self.rank).unwrap_or_default().to_vec();
        let turn = cache.ahead.plan(step, rows, far);
        Ok(Work { step, rows, wanted: cache.request(&self.order, &samples, size, turn)?, samples })
    }

    async fn build(self: Arc<Self>, Work { step, rows, samples, wanted }: Work) -> Result<Batch> {
        for Wanted { extent, .. } in &wanted {
            extent.wait().await?;
        }
        let is_quick = self.builder.is_quick(&self.recipe, rows)
            && wanted.iter().all(|wanted| wanted.extent.get().is_ok_and(Held::is_decoded));
        let make = move || {
            let noise = Key(self.state.seed).of(Purpose::Noise);
            let mut lines = Vec::with_capacity(wanted.len());
            for (Wanted { extent, index }, (source, number)) in wanted.iter().zip(samples) {
                let extent = extent.get()?;
                let (pieces, truncated) = extent.row(*index);
                let tokens: u64 = pieces.iter().map(|(piece, _)| piece.len).sum();
                require(tokens <= self.recipe.width, || {
                    "the loader's state is malformed: see its cuts and shapes".into()
                })?;
                let manifest = self.order.source(source)?.view.dataset.manifest();
                let masks = &self.state.sources[source].masks;
                lines.push(Line {
                    tokens: extent.tokens()?,
                    resident: extent.resident.as_deref(),
                    pieces,
                    truncated,
                    key: noise.with(source as u64).with(number),
                    masks: &masks[..masks.partition_point(|mask| mask.step <= step)],
                    has_prompts: manifest.loss_tokens < manifest.tokens,
                });
            }
            self.builder.build(&self.recipe, step, rows, &lines)
        };
        if is_quick { make() } else { compute(make).await }
    }
}

/// The batches after a state's step. Dropping it stops all of its work.
pub(crate) struct Pipeline {
    batches: mpsc::UnboundedReceiver<Result<Option<Batch>>>,
    /// Those that have been looked at, and come first.
    seen: VecDeque<Result<Option<Batch>>>,
    ahead: Arc<Ahead>,
    /// When the caller went away with its last batch.
    left: Option<Instant>,
    _stages: [Task<()>; 3],
}

impl Pipeline {
    pub fn start(maker: Maker, options: &LoaderOptions) -> Self {
        let budget = Budget::new(&maker, options);
        let ahead = Arc::new(Ahead::new(budget));
        let maker = Arc::new(maker);
        let (planned, mut queue) = mpsc::unbounded_channel();
        let (made, batches) = mpsc::unbounded_channel();
        let (first_made, is_first_made) = oneshot::channel::<()>();

        let (planner, limits) = (Arc::clone(&maker), Arc::clone(&ahead));
        let plan = async move {
            // The first batch reads no more than its own rows.
            let mut growth = budget.extents;
            let mut cache = Cache::new(&planner, &limits);
            let (mut step, mut is_first_made) = (planner.state.step, Some(is_first_made));
            loop {
                step = planner.state.step_after(step);
                let far = limits.room(cache.bytes()).await;
                let request = |global| planner.request(&mut cache, step, global, far);
                let work = planner.order.step(step).and_then(|step| step.map(request).transpose());
                let last = !matches!(work, Ok(Some(_)));
                if planned.send(work).is_err() || last {
                    return Ok(());
                }
                if let Some(made) = is_first_made.take()
                    && timeout(HEAD_START, made).await.is_err()
                {
                    growth = SLOW_START_GROWTH * budget.step_bytes;
                }
                cache.grow(&planner.order, growth, budget.extents);
                consume_budget().await;
            }
        };
        let (limits, watcher) = (Arc::clone(&ahead), Arc::clone(&ahead));
        let build = async move {
            let build = |work: Result<Option<Work>>| {
                let maker = Arc::clone(&maker);
                async move {
                    let Some(work) = work? else { return Ok(None) };
                    Task::spawn(maker.build(work)).await.map(Some)
                }
            };
            let work = stream::poll_fn(|context| queue.poll_recv(context));
            let mut built = work.map(build).buffered(budget.batches_ahead).zip(stream::iter(0..));
            let mut first_made = Some(first_made);
            while let Some((batch, turn)) = built.next().await {
                limits.place(turn).await;
                if made.send(batch).is_err() {
                    break;
                }
                first_made.take();
            }
            Ok(())
        };
        let watch = async move { watcher.watch().await };
        let _stages = [Task::spawn(plan), Task::spawn(build), Task::spawn(watch)];
        Self { batches, seen: VecDeque::new(), ahead, left: None, _stages }
    }

    pub fn is_ready(&self) -> bool {
        !(self.seen.is_empty() && self.batches.is_empty())
    }

    /// The batches that are ready, in order.
    pub fn ready(&mut self) -> impl Iterator<Item = &Batch> {
        self.seen.extend(std::iter::from_fn(|| self.batches.try_recv().ok()));
        self.seen.iter().map_while(|batch| batch.as_ref().ok()?.as_ref())
    }

    /// The next batch, if it is ready.
    pub fn try_next(&mut self) -> Option<Result<Option<Batch>>> {
        if let Some(left) = self.left.take() {
            self.ahead.stepped(left.elapsed());
        }
        self.seen.pop_front().or_else(|| self.batches.try_recv().ok()).inspect(|_| self.taken())
    }

    /// Waits for the next batch, when none is ready. An interrupted wait loses nothing.
    pub fn next(&mut self) -> Result<Option<Batch>> {
        self.ahead.ask();
        wait_for(async { self.batches.recv().await.ok_or_else(stopped)? }).inspect(|_| self.taken())
    }

    /// The steps that need no more reads, and the seconds of training that they hold.
    pub fn buffered(&self) -> (u64, f64) {
        self.ahead.buffered()
    }

    fn taken(&mut self) {
        self.ahead.take(self.is_ready());
        self.left = Some(Instant::now());
    }
}

/// Background work that stops when nobody waits for it any more.
struct Task<T>(JoinHandle<Result<T>>);

impl<T: Send + 'static> Task<T> {
    fn spawn(work: impl Future<Output = Result<T>> + Send + 'static) -> Self {
        Self(spawn(work))
    }
}

impl<T> Future for Task<T> {
    type Output = Result<T>;

    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Result<T>> {
        self.0.poll_unpin(context).map(|joined| joined.map_err(|_| stopped())?)
    }
}

impl<T> Drop for Task<T> {
    fn drop(&mut self) {
        self.0.abort();
    }
}

fn stopped() -> Error {
    Error::new(ErrorKind::Unavailable, "the loader's background work stopped unexpectedly")
}
