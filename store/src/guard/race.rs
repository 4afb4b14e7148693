//! A call that is safe to repeat. Its attempts race, so a slow one is overtaken and not killed.

use std::{
    future::poll_fn,
    pin::Pin,
    sync::{Arc, atomic::Ordering::Relaxed},
    task::Poll,
    time::Duration,
};

use tokio::time::{Instant, timeout_at};

use super::{
    Caller, Operation,
    attempt::{Attempt, Interest},
    patience::Patience,
};
use crate::{ErrorKind, Result};

/// An attempt without progress for this long gets a rival.
const SILENCE: Duration = Duration::from_secs(5);
/// Sending bytes again would only crowd a slow link, so an upload waits longer.
const RESEND_BYTES_A_SECOND: f64 = 500e3;
const MOST_RIVALS: usize = 3;

/// What is asked of a store.
#[derive(Clone, Copy)]
pub(crate) struct Call<'a> {
    pub operation: Operation,
    pub url: &'a (dyn Fn() -> String + Sync),
    /// The bytes that it sends, or the most that it reads.
    pub bytes: u64,
}

struct Flight<F> {
    work: Pin<Box<F>>,
    interest: Interest,
    beats: u64,
    launched: Instant,
    is_hedge: bool,
}

#[derive(Clone, Copy, PartialEq)]
enum Reason {
    First,
    Retry,
    Hedge,
}

impl Caller {
    /// Runs `start` until an attempt gives anything but [`ErrorKind::Unavailable`].
    pub(crate) async fn call<T, F>(&self, call: Call<'_>, start: impl FnMut() -> F) -> Result<T>
    where
        F: Future<Output = Result<T>>,
    {
        let _room = self.room(call.bytes).await;
        let mut patience = Patience::new(self, call.operation, call.url);
        let result = self.race(call, &mut patience, start).await;
        let sent = if call.operation == Operation::Read { 0 } else { call.bytes };
        self.finished(call.operation, patience.began, sent, result.as_ref().err());
        result
    }

    /// [`Self::call`], for a step of a larger operation that does its own counting.
    pub(super) async fn race<T, F>(
        &self,
        call: Call<'_>,
        patience: &mut Patience<'_>,
        mut start: impl FnMut() -> F,
    ) -> Result<T>
    where
        F: Future<Output = Result<T>>,
    {
        let (guard, is_read) = (&self.guard, call.operation == Operation::Read);
        patience.unseen = if is_read { 0 } else { call.bytes };
        let resend = Duration::from_secs_f64(patience.unseen as f64 / RESEND_BYTES_A_SECOND);
        let silence = (SILENCE + resend).min(patience.limit() / 3);
        let (mut flights, mut _slot) = (Vec::new(), None);
        let mut next = Some((patience.began, Reason::First));
        // The last launch or progress, and the last that or thought of a hedge.
        let (mut stirred, mut considered) = (patience.began, patience.began);
        loop {
            if let Some((_, reason)) = next.take_if(|(at, _)| *at <= Instant::now()) {
                if flights.is_empty() {
                    let latest = patience.progressed + patience.limit();
                    _slot = guard.slots.take(latest.min(Instant::now() + silence)).await;
                } else if flights.len() == MOST_RIVALS {
                    // The oldest stays: if the store is merely slow, it is the nearest to its end.
                    flights.remove(1);
                    self.count(call.operation, |counts| counts.abandoned += 1);
                }
                match reason {
                    Reason::First => {}
                    Reason::Retry => self.count(call.operation, |counts| counts.retries += 1),
                    Reason::Hedge => guard.stats.lock().hedges += 1,
                }
                patience.attempts += 1;
                let (interest, launched) = (Interest::default(), Instant::now());
                let repeat = self.reread || reason != Reason::First;
                let signs = Arc::clone(&interest.0);
                let attempt = Attempt { caller: self.clone(), signs, repeat, _room: None };
                let (work, is_hedge) = (Box::pin(attempt.run(start())), reason == Reason::Hedge);
                flights.push(Flight { work, interest, beats: 0, launched, is_hedge });
                (stirred, considered) = (launched, launched);
            }

            let hedge_at = (is_read && flights.len() < MOST_RIVALS)
                .then(|| guard.hedging.next_look(call.bytes, stirred, considered))
                .flatten();
            let act = match next {
                Some((at, _)) => at,
                None => hedge_at.map_or(stirred + silence, |at| at.min(stirred + silence)),
            };
            match timeout_at(act.min(patience.next_look()), first_to_end(&mut flights)).await {
                Ok((flight, Err(error))) if error.kind() == ErrorKind::Unavailable => {
                    guard.slots.shrink(flight.launched);
                    _slot = None;
                    next = Some((Instant::now() + patience.failed(error)?, Reason::Retry));
                    continue;
                }
                Ok((flight, result)) => {
                    if is_read && result.is_ok() {
                        guard.hedging.observe(call.bytes, flight.launched);
                    }
                    if flight.is_hedge || !flights.is_empty() {
                        let mut stats = guard.stats.lock();
                        stats.hedges_won += u64::from(flight.is_hedge);
                        stats.of(call.operation).abandoned += flights.len() as u64;
                    }
                    // A bucket's writer is made without a request, which proves nothing.
                    let asked = !flight.interest.0.delegated.load(Relaxed);
                    if asked && !matches!(&result, Err(e) if e.kind() == ErrorKind::Invalid) {
                        guard.slots.grow();
                        guard.contact.served();
                    }
                    return result;
                }
                Err(_) => {}
            }

            let now = Instant::now();
            if flights.iter_mut().filter_map(Flight::has_progressed).count() > 0 {
                guard.contact.answered();
                (patience.progressed, stirred, considered, next) = (now, now, now, None);
            }
            if let Err(error) = patience.check() {
                self.count(call.operation, |counts| counts.abandoned += flights.len() as u64);
                return Err(error);
            }
            if next.is_some() {
                continue;
            }
            if now >= stirred + silence {
                patience.stalled();
                guard.slots.shrink(stirred);
                (_slot, next) = (None, Some((now, Reason::Retry)));
            } else if hedge_at.is_some_and(|at| now >= at) {
                let hedge = guard.hedging.is_slow(call.bytes, stirred) && guard.hedging.spend();
                (considered, next) = (now, hedge.then_some((now, Reason::Hedge)));
            }
        }
    }
}

impl<F> Flight<F> {
    fn has_progressed(&mut self) -> Option<()> {
        let beats = self.interest.0.beats.load(Relaxed);
        (std::mem::replace(&mut self.beats, beats) != beats).then_some(())
    }
}

async fn first_to_end<F: Future>(flights: &mut Vec<Flight<F>>) -> (Flight<F>, F::Output) {
    poll_fn(|context| {
        for at in 0..flights.len() {
            if let Poll::Ready(output) = flights[at].work.as_mut().poll(context) {
                return Poll::Ready((flights.remove(at), output));
            }
        }
        Poll::Pending
    })
    .await
}
