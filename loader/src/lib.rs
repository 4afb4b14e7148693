//! Training batches, the same on any number of ranks.
//!
//! The batch of each step is a pure function of the seed, the data and the [`State`], so any rank
//! can start anywhere at once. `docs/loader.md` is the manual, and `docs/format-order.md` specifies
//! the order and the state. The feature `cuda` adds batches that are made on a GPU.
//!
//! ```
//! use shardmill_loader::{Loader, LoaderOptions, Source};
//!
//! # let (folder, store) = shardmill_testkit::scratch();
//! # shardmill_testkit::write_dataset(&store, 100, &vec![vec![7; 999]; 9], Default::default());
//! # let location = store.location();
//! let options = LoaderOptions {
//!     sources: vec![Source::new(location, 1.0)],
//!     seq_len: 128,
//!     global_batch_size: 8.into(),
//!     ..LoaderOptions::default()
//! };
//! let mut loader = Loader::open(options.clone())?;
//! for batch in loader.by_ref().take(3) {
//!     assert_eq!(batch?.input_ids.shape(), [8, 128]);
//! }
//!
//! // The run goes on with two ranks.
//! let mut resumed = Loader::open(LoaderOptions { rank: 1, world_size: 2, ..options })?;
//! resumed.load_state(loader.state())?;
//! assert_eq!(resumed.next().unwrap()?.input_ids[..], loader.batch_at(4)?.input_ids[4 * 128..]);
//! # Ok::<(), shardmill_store::Error>(())
//! ```

// Only `device` uses some parts of a batch.
#[cfg_attr(not(feature = "cuda"), expect(dead_code))]
mod batch;
#[cfg(feature = "cuda")]
mod device;
mod forensics;
mod lanes;
mod loader;
mod megatron;
mod options;
mod order;
mod pipeline;
mod random;
mod ranges;
mod resume;
mod rows;
mod state;
mod stats;

pub use batch::{Array, Batch, NO_LOSS};
#[cfg(feature = "cuda")]
pub use device::{DeviceArray, DeviceBatch, Fed, Feed};
pub use forensics::{Document, Sample, SourceSummary};
pub use loader::{DatasetId, Loader};
pub use options::{ContextLayout, LoaderOptions, Objective, Packing, Schedule, Source, Split};
#[doc(hidden)]
pub use pipeline::is_waiting_for_a_batch;
pub use state::State;
pub use stats::Stats;
