//! A write under a deadline. No step of it is safe to repeat: after a failed sync, a second one can
//! succeed with the data gone. So a writer that has kept its data begins a new file, and any other
//! fails.

use std::{
    pin::pin,
    sync::{Arc, atomic::Ordering::Relaxed},
    time::Duration,
};

use async_trait::async_trait;
use bytes::Bytes;
use tokio::time::{Instant, sleep, timeout_at};

use super::{
    Call, Caller, Operation, Priority,
    attempt::{Attempt, Interest},
    link::{LARGEST_PIECE, Link, Room},
    patience::Patience,
};
use crate::{Error, ErrorKind, Result, Store, Writer};

/// A step without progress for this long is warned of.
const SLOW: Duration = Duration::from_secs(5);
/// And for this long, with more for what may be on its way, its file is given up for a new one.
const HUNG: Duration = Duration::from_secs(15);
const REWRITE_BYTES_A_SECOND: f64 = 2e6;
/// The most that an append waits for. A sync may wait for the whole file.
const UNDER_WAY: u64 = 4 * LARGEST_PIECE;

pub(super) struct Guarded {
    target: Target,
    /// All the data so far, if the caller allows that.
    kept: Option<Vec<Bytes>>,
    /// `None` after a failure.
    draft: Option<Draft>,
}

struct Target {
    store: Arc<dyn Store>,
    caller: Caller,
    path: String,
    expected: u64,
}

/// One attempt at the file.
struct Draft {
    writer: Box<dyn Writer>,
    interest: Interest,
    size: u64,
}

/// How an attempt ended early.
enum Setback {
    Failed(Error),
    /// Trying again would not help.
    Final(Error),
}

impl Guarded {
    pub async fn open(
        store: &Arc<dyn Store>,
        caller: Caller,
        path: &str,
        expected: u64,
    ) -> Result<Box<dyn Writer>> {
        let target = Target { store: Arc::clone(store), caller, path: path.into(), expected };
        let url = || store.url(path);
        let mut patience = Patience::new(&target.caller, Operation::Write, &url);
        let (writer, delegated) = target.begin(&mut patience).await.inspect_err(|error| {
            target.caller.finished(Operation::Write, patience.began, 0, Some(error));
        })?;
        if delegated {
            return Ok(writer);
        }
        let kept = target.caller.keep.then(Vec::new);
        Ok(Box::new(Self { target, kept, draft: Some(Draft::new(writer)) }))
    }

    /// Appends `data`, or with `None` finishes the file.
    async fn step(&mut self, data: Option<Bytes>) -> Result<()> {
        let Self { target, kept, draft } = self;
        let url = || target.store.url(&target.path);
        let mut patience = Patience::new(&target.caller, Operation::Write, &url);
        patience.attempts = 1;
        let result = async {
            let Some(mut current) = draft.take() else {
                return Err(Error::invalid(format!("an earlier write to {} failed", url())));
            };
            let mut again: &[Bytes] = &[];
            loop {
                let attempt = async {
                    for data in again.iter().chain(&data) {
                        target.append(&mut current, data.clone(), &mut patience).await?;
                    }
                    match data {
                        Some(_) => Ok(Some(current)),
                        None => target.finish(current, &mut patience).await.map(|()| None),
                    }
                };
                let error = match attempt.await {
                    Ok(open) => {
                        *draft = open;
                        return Ok(());
                    }
                    Err(Setback::Failed(error)) => error,
                    Err(Setback::Final(error)) => return Err(error),
                };
                again = kept.as_deref().ok_or_else(|| error.clone())?;
                sleep(patience.failed(error)?).await;
                target.caller.count(Operation::Write, |counts| counts.retries += 1);
                current = Draft::new(target.begin(&mut patience).await?.0);
            }
        };
        let result = result.await;
        let bytes = data.as_ref().map_or(0, |data| data.len() as u64);
        target.caller.finished(Operation::Write, patience.began, bytes, result.as_ref().err());
        kept.iter_mut().for_each(|kept| kept.extend(data.clone()));
        result
    }
}

impl Draft {
    fn new(writer: Box<dyn Writer>) -> Self {
        Self { writer, interest: Interest::default(), size: 0 }
    }
}

impl Target {
    /// Also tells whether the writer guards its own requests.
    async fn begin(&self, patience: &mut Patience<'_>) -> Result<(Box<dyn Writer>, bool)> {
        let url = || self.store.url(&self.path);
        let call = Call { operation: Operation::Write, url: &url, bytes: 0 };
        let start = || async {
            let writer = self.store.write(&self.path, self.expected).await?;
            Ok((writer, Attempt::current().is_some_and(|it| it.signs.delegated.load(Relaxed))))
        };
        self.caller.race(call, patience, start).await
    }

    async fn append(
        &self,
        draft: &mut Draft,
        mut data: Bytes,
        patience: &mut Patience<'_>,
    ) -> Result<(), Setback> {
        patience.unseen = 0;
        while !data.is_empty() {
            let background = self.caller.priority == Priority::Background;
            let most = if background { Link::shared().piece() } else { LARGEST_PIECE };
            let piece = data.split_to(data.len().min(most as usize));
            let queued = Instant::now();
            let room = self.caller.room(piece.len() as u64).await;
            patience.progressed += queued.elapsed();
            draft.size += piece.len() as u64;
            let work = draft.writer.append(piece);
            self.watch(work, &draft.interest, draft.size.min(UNDER_WAY), room, patience).await?;
            patience.progressed = Instant::now();
        }
        Ok(())
    }

    async fn finish(&self, draft: Draft, patience: &mut Patience<'_>) -> Result<(), Setback> {
        patience.unseen = draft.size;
        self.watch(draft.writer.finish(), &draft.interest, draft.size, None, patience).await?;
        self.caller.guard.contact.served();
        Ok(())
    }

    async fn watch(
        &self,
        work: impl Future<Output = Result<()>>,
        interest: &Interest,
        size: u64,
        room: Option<Room>,
        patience: &mut Patience<'_>,
    ) -> Result<(), Setback> {
        let (caller, signs) = (self.caller.clone(), Arc::clone(&interest.0));
        let (repeat, _room) = (patience.attempts > 1, room.map(Arc::new));
        let mut work = pin!(Attempt { caller, signs, repeat, _room }.run(work));
        let hung = HUNG + Duration::from_secs_f64(size as f64 / REWRITE_BYTES_A_SECOND);
        // Each new file gets longer, in case the last was only slow.
        let hung = hung.min(patience.limit() / 3).saturating_mul(patience.attempts.min(3));
        let (mut beats, mut stirred) = (interest.0.beats.load(Relaxed), Instant::now());
        loop {
            match timeout_at(patience.next_look(), &mut work).await {
                Ok(Ok(())) => return Ok(()),
                Ok(Err(e)) if e.kind() == ErrorKind::Unavailable => {
                    return Err(Setback::Failed(e));
                }
                Ok(Err(error)) => return Err(Setback::Final(error)),
                Err(_) => {}
            }
            let seen = interest.0.beats.load(Relaxed);
            if std::mem::replace(&mut beats, seen) != seen {
                (patience.progressed, stirred) = (Instant::now(), Instant::now());
            }
            let setback = match patience.check() {
                Err(error) => Setback::Final(error),
                Ok(()) if self.caller.impatient && stirred.elapsed() >= hung => {
                    Setback::Failed(patience.silence())
                }
                Ok(()) => {
                    if stirred.elapsed() >= SLOW {
                        patience.warn(&patience.silence());
                    }
                    continue;
                }
            };
            self.caller.count(Operation::Write, |counts| {
                (counts.timeouts, counts.abandoned) = (counts.timeouts + 1, counts.abandoned + 1);
            });
            return Err(setback);
        }
    }
}

#[async_trait]
impl Writer for Guarded {
    async fn append(&mut self, data: Bytes) -> Result<()> {
        self.step(Some(data)).await
    }

    async fn finish(mut self: Box<Self>) -> Result<()> {
        self.step(None).await
    }
}
