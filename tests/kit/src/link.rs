//! The way to a storage system, on which calls wait, share the bandwidth and meet their faults.

use std::{collections::BTreeMap, time::Duration};

use parking_lot::Mutex;
use serde::Serialize;
use tokio::{
    sync::Notify,
    time::{Instant, sleep, sleep_until},
};

use crate::{Call, Effect, Faults};

/// Transfers take turns of this size, so a small one waits for one turn of each of the others.
const TURN_BYTES: usize = 256 << 10;
/// An idle link saves up this much time, which makes up for timers that fire late.
const SLACK: Duration = Duration::from_millis(10);

/// What has crossed a [`Link`].
#[derive(Clone, Debug, Default, Serialize)]
pub struct Counters {
    /// Calls begun.
    pub requests: u64,
    /// The same, by kind.
    pub calls: BTreeMap<Call, u64>,
    /// Calls that a rule has hit.
    pub faults: u64,
    /// From the storage.
    pub bytes_read: u64,
    /// To the storage.
    pub bytes_written: u64,
}

/// The faults of a mount or a proxy, which can be changed while it runs.
pub struct Link {
    state: Mutex<State>,
    changed: Notify,
}

struct State {
    faults: Faults,
    random: fastrand::Rng,
    /// The zero of the schedules.
    start: Instant,
    /// When the turns handed out so far will have ended.
    free: Instant,
    counters: Counters,
}

/// A call that has been counted and given its fate.
#[derive(Default)]
pub(crate) struct Ticket {
    pub effect: Option<Effect>,
    latency: f64,
}

impl Link {
    pub(crate) fn new(faults: Faults) -> Self {
        let (random, now) = (fastrand::Rng::with_seed(faults.seed), Instant::now());
        let state = State { faults, random, start: now, free: now, counters: Counters::default() };
        Self { state: Mutex::new(state), changed: Notify::new() }
    }

    /// The faults in force, with what is left of each rule's counts.
    pub fn faults(&self) -> Faults {
        self.state.lock().faults.clone()
    }

    /// Replaces the faults.
    pub fn set(&self, faults: Faults) {
        self.change(|old| *old = faults);
    }

    /// Changes some of the faults.
    pub fn change<T>(&self, change: impl FnOnce(&mut Faults) -> T) -> T {
        let state = &mut *self.state.lock();
        let Faults { seed, neighbour, stalls, .. } = state.faults;
        let result = change(&mut state.faults);
        if seed != state.faults.seed {
            state.random.seed(state.faults.seed);
        }
        if (neighbour, stalls) != (state.faults.neighbour, state.faults.stalls) {
            state.start = Instant::now();
        }
        self.changed.notify_waiters();
        result
    }

    /// What has crossed so far.
    pub fn counters(&self) -> Counters {
        self.state.lock().counters.clone()
    }

    pub(crate) fn get<T>(&self, pick: impl FnOnce(&Faults) -> T) -> T {
        pick(&self.state.lock().faults)
    }

    /// Decides a call's fate. A `sequel` goes on where an earlier read or write ended.
    pub(crate) fn admit(&self, call: Call, path: &str, sequel: bool) -> Ticket {
        let State { faults, random, counters, .. } = &mut *self.state.lock();
        let mut rules = faults.rules.iter_mut();
        let effect = rules.find_map(|rule| rule.hits(call, path, random).then_some(rule.effect));
        counters.requests += 1;
        *counters.calls.entry(call).or_default() += 1;
        counters.faults += u64::from(effect.is_some());
        let usual = match call {
            Call::Read | Call::Write if sequel => 0.0,
            Call::Read | Call::Write => faults.latency,
            _ => faults.latency + faults.metadata_latency,
        };
        let extra = if let Some(Effect::Delay(seconds)) = effect { seconds } else { 0.0 };
        Ticket {
            effect,
            latency: usual * (1.0 + faults.jitter * (2.0 * random.f64() - 1.0)) + extra,
        }
    }

    /// Waits until the call reaches the storage.
    pub(crate) async fn travel(&self, ticket: &Ticket) {
        if ticket.latency > 0.0 {
            sleep(Duration::from_secs_f64(ticket.latency)).await;
        }
        self.clear(ticket.effect == Some(Effect::Hang)).await;
    }

    /// Waits until `bytes` have crossed, from the storage if `call` is a read.
    pub(crate) async fn carry(&self, call: Call, bytes: usize) {
        for done in (0..bytes).step_by(TURN_BYTES) {
            self.clear(false).await;
            let end = self.state.lock().take_turn(call, TURN_BYTES.min(bytes - done));
            if let Some(end) = end.filter(|end| *end > Instant::now()) {
                sleep_until(end).await;
            }
        }
    }

    /// Waits out a stall, an outage and, for a call that is `hung`, its rule.
    async fn clear(&self, hung: bool) {
        loop {
            let changed = self.changed.notified();
            let (blocked, stall) = {
                let State { faults, start, .. } = &*self.state.lock();
                let hung = hung && faults.rules.iter().any(|rule| rule.effect == Effect::Hang);
                let time = start.elapsed().as_secs_f64();
                (hung || faults.outage, faults.stalls.and_then(|stalls| stalls.left(time)))
            };
            match (blocked, stall) {
                (true, _) => changed.await,
                (false, Some(left)) => {
                    let left = Duration::from_secs_f64(left.max(0.001));
                    drop(tokio::time::timeout(left, changed).await);
                }
                (false, None) => return,
            }
        }
    }
}

impl State {
    /// Counts `bytes`, and says when they will have crossed.
    fn take_turn(&mut self, call: Call, bytes: usize) -> Option<Instant> {
        match call {
            Call::Read => self.counters.bytes_read += bytes as u64,
            _ => self.counters.bytes_written += bytes as u64,
        }
        let begin = self.free.max(Instant::now() - SLACK);
        let time = (begin - self.start).as_secs_f64();
        let busy = self.faults.neighbour.is_some_and(|spells| spells.left(time).is_some());
        let ours = if busy { 1.0 - self.faults.neighbour_share } else { 1.0 };
        self.free = begin + Duration::from_secs_f64(bytes as f64 / (self.faults.bandwidth? * ours));
        Some(self.free)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{Rule, Spells};

    async fn seconds(work: impl Future) -> f64 {
        let start = Instant::now();
        work.await;
        start.elapsed().as_secs_f64()
    }

    fn capped() -> Faults {
        Faults { bandwidth: Some(100e6), ..Faults::default() }
    }

    #[tokio::test(start_paused = true)]
    async fn reads_and_writes_share_the_cap_and_a_small_read_waits_for_one_turn() {
        let link = Link::new(capped());
        let (_, both, small) = tokio::join!(
            link.carry(Call::Write, 100_000_000),
            seconds(link.carry(Call::Read, 100_000_000)),
            seconds(link.carry(Call::Read, 1000)),
        );
        assert!((1.98..2.02).contains(&both) && small < 0.01, "{both} {small}");
        assert_eq!(link.counters().bytes_read, 100_001_000);
    }

    #[tokio::test(start_paused = true)]
    async fn a_neighbour_and_a_stall_take_their_time() {
        let spells = |start, length| Some(Spells { start, length, period: 60.0 });
        let link = Link::new(Faults {
            neighbour: spells(0.0, 5.0),
            stalls: spells(6.0, 10.0),
            ..capped()
        });
        // 100 MB beside the neighbour, 100 MB before the stall and 100 MB after it.
        let taken = seconds(link.carry(Call::Write, 300_000_000)).await;
        assert!((16.95..17.05).contains(&taken), "{taken}");
    }

    #[test]
    fn a_seed_decides_which_calls_are_hit() {
        let hits = |seed| {
            let rule = Rule { share: Some(0.1), ..Rule::new(Effect::Eio, &[Call::Read]) };
            let link = Link::new(Faults { seed, ..Faults::only(rule) });
            let hit = |_: &u32| link.admit(Call::Read, "a", false).effect.is_some();
            (0..1000).filter(hit).collect::<Vec<_>>()
        };
        assert!(hits(1) == hits(1) && hits(1) != hits(2) && (70..130).contains(&hits(1).len()));
    }
}
