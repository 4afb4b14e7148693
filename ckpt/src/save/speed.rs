//! Whether the store is slow enough for compression to pay.

use std::time::{Duration, Instant};

use parking_lot::Mutex;
use shardmill_store::cpu_pool;

/// Well under what a thread can code, as training needs the cores too.
const CODEC_BYTES_A_SECOND: f64 = 200e6;
const CODEC_THREADS: usize = 4;
/// The store's speed is judged on about this many of the latest bytes.
const SPEED_WINDOW: f64 = 512e6;
/// Fewer bytes than this say little of a store, and are not worth compressing.
const EVIDENCE_BYTES: u64 = 50_000_000;

/// How fast the store takes bytes: those written, over the time in which a writer waited for it.
#[derive(Default)]
pub(super) struct Speed(Mutex<Meter>);

#[derive(Default)]
struct Meter {
    bytes: f64,
    busy: Duration,
    waiting: usize,
    since: Option<Instant>,
    /// The bytes of finished packs. Until then, they may only have reached a cache.
    durable: u64,
}

/// Counts a writer as waiting until it is dropped.
pub(super) struct Waiting<'a>(&'a Speed, usize);

impl Speed {
    fn update(&self, change: impl FnOnce(&mut Meter)) {
        let mut meter = self.0.lock();
        let since = meter.since.replace(Instant::now()).filter(|_| meter.waiting > 0);
        meter.busy += since.map_or(Duration::ZERO, |since| since.elapsed());
        change(&mut meter);
        if meter.bytes > SPEED_WINDOW {
            (meter.bytes, meter.busy) = (meter.bytes / 2.0, meter.busy / 2);
        }
    }

    pub(super) fn waiting(&self, bytes: usize) -> Waiting<'_> {
        self.update(|meter| meter.waiting += 1);
        Waiting(self, bytes)
    }

    pub(super) fn finished(&self, bytes: u64) {
        self.update(|meter| meter.durable = meter.durable.saturating_add(bytes));
    }

    /// Whether to compress, in a save of so many `bytes`. A store counts as slow until it has
    /// shown otherwise, as that mistake costs the less.
    pub(super) fn is_below_the_codecs(&self, bytes: u64) -> bool {
        let codec =
            CODEC_BYTES_A_SECOND * cpu_pool().current_num_threads().min(CODEC_THREADS) as f64;
        let meter = self.0.lock();
        if meter.durable < EVIDENCE_BYTES {
            return bytes >= EVIDENCE_BYTES;
        }
        meter.bytes < codec * meter.busy.as_secs_f64()
    }
}

impl Drop for Waiting<'_> {
    fn drop(&mut self) {
        self.0.update(|meter| {
            (meter.waiting, meter.bytes) = (meter.waiting - 1, meter.bytes + self.1 as f64)
        });
    }
}
