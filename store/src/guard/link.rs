//! Keeps background bytes from queueing in front of urgent reads.
//!
//! Nothing tells which stores share a link, so the reads themselves are the measure. The background
//! bytes in flight are held to a window, which shrinks while urgent reads are slower than they are
//! alone and grows while they are not.

use std::{cell::RefCell, collections::BTreeMap, sync::Arc, time::Duration};

use parking_lot::Mutex;
use tokio::{
    runtime::{Handle, Id, RuntimeFlavor},
    sync::Notify,
    time::{Instant, timeout},
};

use crate::runtime::PerProcess;

const MIB: u64 = 1 << 20;
/// Enough to fill 100 MB/s at 20 ms a call.
const SMALLEST_WINDOW: u64 = 4 * MIB;
const FIRST_WINDOW: u64 = 16 * MIB;
const LARGEST_WINDOW: u64 = 1024 * MIB;
pub(super) const LARGEST_PIECE: u64 = 16 * MIB;
/// What background traffic may add to an urgent read, beyond doubling it.
const TOLERATED_DELAY: Duration = Duration::from_millis(150);
/// A quicker read never crossed a link.
const CACHED: Duration = Duration::from_millis(1);
const GROWTH_PERIOD: Duration = Duration::from_millis(100);
/// Bytes in flight for longer are stuck, and must not keep those for other stores waiting.
const STUCK: Duration = Duration::from_secs(2);

#[derive(Default)]
pub(super) struct Link {
    state: Mutex<State>,
    queue: tokio::sync::Mutex<()>,
    freed: Notify,
}

#[derive(Default)]
struct State {
    /// `None` until there has been an urgent read.
    window: Option<Window>,
    flying: BTreeMap<u64, (Instant, u64)>,
    tickets: u64,
    reading: usize,
    /// The usual time of an urgent read with no background traffic.
    alone: Duration,
    /// Whether the window has held anything back since it last grew.
    pressed: bool,
}

struct Window {
    bytes: u64,
    changed: Instant,
    cut: Option<Instant>,
    last_read: Instant,
}

impl State {
    /// The window, doubled for each second in which no urgent read has needed the link.
    fn allowance(&self) -> u64 {
        let Some(window) = &self.window else { return u64::MAX };
        let idle = if self.reading > 0 { 0 } else { window.last_read.elapsed().as_secs() };
        window.bytes << idle.min(20)
    }

    fn in_flight(&self) -> u64 {
        let moving = self.flying.values().filter(|(since, _)| since.elapsed() < STUCK);
        moving.map(|(_, bytes)| bytes).sum()
    }

    fn learn(&mut self, began: Instant, contended: bool) {
        let (now, latency) = (Instant::now(), began.elapsed());
        let first = Window { bytes: FIRST_WINDOW, changed: now, cut: None, last_read: now };
        let in_flight = self.in_flight();
        let window = self.window.get_or_insert(first);
        window.last_read = now;
        if !contended {
            // Capped, so that a stall does not pass for the usual.
            self.alone = (self.alone * 7 + latency.min(self.alone * 2 + TOLERATED_DELAY)) / 8;
        } else if latency > self.alone * 2 + TOLERATED_DELAY {
            if in_flight > 0 && window.cut.is_none_or(|cut| began >= cut) {
                window.bytes = SMALLEST_WINDOW.max(window.bytes.min(in_flight) * 2 / 3);
                (window.cut, window.changed) = (Some(now), now);
            }
        } else if began >= window.changed + GROWTH_PERIOD && std::mem::take(&mut self.pressed) {
            (window.bytes, window.changed) = (LARGEST_WINDOW.min(window.bytes * 5 / 4), now);
        }
    }
}

impl Link {
    /// The process's link. A single-threaded runtime has its own, as it may have its own clock.
    pub fn shared() -> Arc<Self> {
        static SHARED: PerProcess<Arc<Link>> = PerProcess::new();
        thread_local! {
            static OWN: RefCell<Option<(Id, Arc<Link>)>> = const { RefCell::new(None) };
        }
        let runtime = Handle::current();
        if runtime.runtime_flavor() != RuntimeFlavor::CurrentThread {
            return Arc::clone(SHARED.get(Arc::default));
        }
        OWN.with_borrow_mut(|own| {
            own.take_if(|(id, _)| *id != runtime.id());
            Arc::clone(&own.get_or_insert_with(|| (runtime.id(), Arc::default())).1)
        })
    }

    /// The size into which background writes are cut, so that several fit the window.
    pub fn piece(&self) -> u64 {
        (self.state.lock().allowance() / 4 / MIB * MIB).clamp(MIB, LARGEST_PIECE)
    }

    /// Waits, first come first served, until `bytes` of background traffic may start.
    pub async fn admit(self: Arc<Self>, bytes: u64) -> Room {
        let _turn = self.queue.lock().await;
        loop {
            {
                let mut state = self.state.lock();
                if state.in_flight() < state.allowance() {
                    state.tickets += 1;
                    let ticket = state.tickets;
                    state.flying.insert(ticket, (Instant::now(), bytes));
                    return Room { link: Arc::clone(&self), ticket };
                }
                state.pressed = true;
            }
            // Time alone can make room too.
            let _ = timeout(GROWTH_PERIOD, self.freed.notified()).await;
        }
    }

    /// Notes an urgent read, until the result is dropped.
    pub fn reading(self: Arc<Self>) -> Reading {
        let mut state = self.state.lock();
        state.reading += 1;
        let (contended, tickets) = (!state.flying.is_empty(), state.tickets);
        drop(state);
        Reading { link: self, began: Instant::now(), contended, tickets }
    }
}

/// Background bytes in flight.
pub(super) struct Room {
    link: Arc<Link>,
    ticket: u64,
}

impl Drop for Room {
    fn drop(&mut self) {
        self.link.state.lock().flying.remove(&self.ticket);
        self.link.freed.notify_one();
    }
}

pub(super) struct Reading {
    link: Arc<Link>,
    began: Instant,
    contended: bool,
    tickets: u64,
}

impl Drop for Reading {
    fn drop(&mut self) {
        let mut state = self.link.state.lock();
        state.reading -= 1;
        if self.began.elapsed() >= CACHED {
            let contended = self.contended || state.tickets != self.tickets;
            state.learn(self.began, contended);
        }
    }
}
