//! A parallel checkpoint store that loads into any layout.
//!
//! Each rank says which boxes of which logical tensors it holds. A save stores those boxes as
//! checksummed tiles, and a load intersects the boxes it wants with the stored ones.
//!
//! ```
//! use shardmill_ckpt::{
//!     Checkpointer, Dtype, Layout, LoadOptions, Options, Solo, Source, State, Target, Wanted,
//! };
//!
//! # let folder = tempfile::tempdir().unwrap();
//! let store = shardmill_store::open(folder.path().to_str().unwrap())?;
//! let mut checkpoints = Checkpointer::new(store, Options::default(), Box::new(Solo))?;
//! let layout = Layout::whole("weight", Dtype::new("uint8", 1), &[2, 3]);
//!
//! let tensors = vec![Source::new(layout.clone(), &[1, 2, 3, 4, 5, 6])];
//! checkpoints.save(100, State { tensors, ..State::default() })?.wait()?;
//!
//! let mut weight = [0; 6];
//! let tensors = vec![Target { layout, memory: weight.as_mut_slice().into() }];
//! let wanted = Wanted { tensors, ..Wanted::default() };
//! let loaded = checkpoints.load(&LoadOptions::default(), |_| Ok(wanted.clone()))?;
//! assert_eq!(loaded.map(|checkpoint| checkpoint.description().step), Some(100));
//! assert_eq!(weight, [1, 2, 3, 4, 5, 6]);
//! # Ok::<(), shardmill_store::Error>(())
//! ```

// Each module imports only from those above it.
mod tensor;

mod format;

mod group;
mod options;

mod cgroup;

mod stores;

mod tiers;

mod save;

mod load;

mod history;

mod checkpointer;

pub use checkpointer::Checkpointer;
pub use format::{Compression, DatasetRef, Description, MAX_VALUE_BYTES, Parent, keys, listing};
pub use group::{Group, GroupError, Solo};
pub use history::History;
pub use load::{Checkpoint, Contents, Wanted};
pub use options::{LoadOptions, MIN_MEMORY_BUDGET, Options, Retention};
#[doc(hidden)]
pub use save::Monitor;
pub use save::{
    Approval, CopyWatch, LoadReport, Saved, Saving, Share, Snapshot, SnapshotStage, Stage, State,
    Stats, Ticket,
};
pub use stores::{Hold, MirrorStats, Pins, Pruned, Reference, Summary, copy};
pub use tensor::{
    Data, DeviceMemory, Dtype, Float, Header, Layout, MAX_DIMENSIONS, Memory, Part, Region,
    Replicas, Source, Target,
};
pub use tiers::{ListedPart, PartId, Segment, Tier, Verify, peer};
