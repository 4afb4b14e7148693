//! The training loop: it decides what happens at each step, and a [`Backend`] computes it.
//!
//! Every rank calls [`train`] with the same [`Options`]. The loop resumes from the run's latest
//! checkpoint, takes batches from the loader, sets the learning rate and the random seed of each
//! step, saves behind the steps, and tells an observer of each [`Event`]. `docs/train.md` is the
//! manual.

mod advice;
mod backend;
mod event;
mod flags;
mod options;
mod ranks;
mod resume;
mod run;
mod saves;
mod schedule;
mod setup;

pub use advice::{Advice, Supply, Workload, advise};
pub use backend::{Architecture, Backend, Computed, Loan, Model, Receiver, Step, Vocabulary};
pub use event::{Event, Start, StepReport, Totals};
pub use options::{Decay, Options};
pub use run::train;
