//! Fuzzing the readers of all that Shardmill stores and imports. `docs/faults.md` is the manual.
//!
//! An input is a list of edits to files that the real writers made. A target applies them, makes
//! every checksum right again, and uses the files through the public interface. Any error is a
//! good answer. A panic on any thread, a large heap, or a path out of the store is not.

#![expect(clippy::unwrap_used, clippy::panic, reason = "a fuzzer reports by panicking")]

mod edit;
mod files;
mod heap;
mod memory;
mod targets;
// The rest of the test kit would bring its servers and the clouds into the fuzzer.
#[path = "../../kit/src/peers.rs"]
mod peers;
#[path = "../../kit/src/threads.rs"]
mod threads;

use std::{panic, sync::Once};

use parking_lot::Mutex;
use serde_json::Value;
use shardmill_store::{Error, Result};

use self::targets::{catalog, checkpoint, dataset, imports, ingest, ledger, loader, peer, saves};

/// Each target's name, its maker, and how many inputs the tests give it.
pub const TARGETS: [(&str, Maker, usize); 24] = [
    ("log", checkpoint::log, 60),
    ("description", checkpoint::description, 60),
    ("catalog", catalog::catalog, 100),
    ("pack", catalog::pack, 60),
    ("rank-index", saves::rank_index, 12),
    ("spool", saves::spool, 12),
    ("peer-request", peer::request, 200),
    ("peer-bytes", peer::bytes, 200),
    ("manifest", dataset::manifest, 60),
    ("shard", dataset::shard, 30),
    ("provenance", dataset::provenance, 60),
    ("cache", loader::cache, 40),
    ("loader-state", loader::state, 100),
    ("loader-plan", loader::plan, 30),
    ("ledger", ledger::ledger, 30),
    ("receipts", ingest::receipts, 10),
    ("json", ingest::json, 1000),
    ("csv", ingest::csv, 300),
    ("wet", ingest::wet, 300),
    ("tokenizer", ingest::tokenizer, 60),
    ("tokens", ingest::tokens, 50),
    ("safetensors", imports::safetensors, 60),
    ("dcp", imports::dcp, 100),
    ("torch-save", imports::torch_save, 200),
];

/// No sample is a hundredth of this.
const HEAP_BYTES: usize = 64 << 20;

/// The heap and the panics are the whole process's, so only one target works at a time.
static TURN: Mutex<()> = Mutex::new(());
static PANIC: Mutex<Option<String>> = Mutex::new(None);

type Maker = fn() -> Target;
type Exercise = Box<dyn Fn(&Sample, u8, &mut Errors) + Send + Sync>;

/// The part of some files that is open to edits, without its checksums.
#[derive(Clone, Debug, Default)]
pub struct Sample {
    /// Which of its target's seeds it began as.
    pub seed: usize,
    /// Whatever has a structure.
    pub documents: Vec<Value>,
    /// Whatever is plain bytes.
    pub blobs: Vec<Vec<u8>>,
}

impl Sample {
    fn of_documents(documents: Vec<Value>) -> Self {
        Self { documents, ..Self::default() }
    }

    fn of_blobs(blobs: Vec<Vec<u8>>) -> Self {
        Self { blobs, ..Self::default() }
    }
}

/// What the product has refused.
#[derive(Default)]
struct Errors(Vec<Error>);

impl Errors {
    fn note<T>(&mut self, result: Result<T>) -> Option<T> {
        result.map_err(|error| self.0.push(error)).ok()
    }
}

/// Some formats, and all that reads them.
pub struct Target {
    seeds: Vec<Sample>,
    exercise: Exercise,
    heap_bytes: usize,
    /// Whether a dependency may panic, as long as the product makes an error of that.
    catches_panics: bool,
}

impl Target {
    fn new(
        mut seeds: Vec<Sample>,
        exercise: impl Fn(&Sample, u8, &mut Errors) + Send + Sync + 'static,
    ) -> Self {
        seeds.iter_mut().zip(0..).for_each(|(sample, number)| sample.seed = number);
        Self { seeds, exercise: Box::new(exercise), heap_bytes: HEAP_BYTES, catches_panics: false }
    }

    /// One of [`TARGETS`].
    pub fn named(name: &str) -> Self {
        static HOOK: Once = Once::new();
        HOOK.call_once(|| {
            let print = panic::take_hook();
            panic::set_hook(Box::new(move |info| {
                PANIC.lock().get_or_insert_with(|| info.to_string());
                print(info);
            }));
        });
        let _turn = TURN.lock();
        let found = TARGETS.iter().find(|(known, ..)| *known == name);
        found.unwrap_or_else(|| panic!("there is no target {name}")).1()
    }

    /// The samples as they were written.
    pub fn seeds(&self) -> &[Sample] {
        &self.seeds
    }

    /// Runs any bytes: they choose a seed, a way to use it, and then edits.
    pub fn fuzz(&self, input: &[u8]) -> Vec<Error> {
        let Some((&[seed, how], edits)) = input.split_first_chunk() else { return Vec::new() };
        let mut sample = self.seeds[usize::from(seed) % self.seeds.len()].clone();
        edit::apply(&mut sample, edits);
        self.attempt(&sample, how)
    }

    /// Uses a sample in the way that `how` chooses, and gives the errors. Panics at a finding.
    pub fn attempt(&self, sample: &Sample, how: u8) -> Vec<Error> {
        let (_turn, mut errors) = (TURN.lock(), Errors::default());
        *PANIC.lock() = None;
        let peak = heap::peak_of(|| (self.exercise)(sample, how, &mut errors));
        let hidden = PANIC.lock().take().filter(|_| !self.catches_panics);
        assert_eq!(hidden, None, "a panic did not reach the caller");
        assert!(peak <= self.heap_bytes, "the heap grew by {peak} bytes");
        errors.0
    }
}
