//! The training loop: it decides what happens at each step, and a [`Backend`] computes it.
//!
//! Every rank calls [`train`] with the same [`Options`]. The loop resumes from the run's latest
//! checkpoint, takes batches from the loader, sets the learning rate and the random seed of each
//! step, saves behind the steps, and tells an observer of each [`Event`]. It keeps a ledger, from
//! which [`status`], [`Report`], [`blame`] and [`replay`] tell what has happened.
//!
//! `docs/train.md` and `docs/runs.md` are the manual.

mod advice;
mod backend;
mod blame;
mod event;
mod export;
mod feed;
mod flags;
mod learner;
mod ledger;
mod options;
mod peak;
mod ranks;
mod report;
mod resume;
mod run;
mod schedule;
mod setup;
mod train;
mod validation;

pub use advice::{Advice, Supply, Workload, advise};
pub use backend::{
    Architecture, Backend, Breakdown, Computed, Loan, Model, Receiver, Step, Vocabulary,
};
pub use blame::{Blame, BlamedDocument, BlamedRow, blame};
pub use event::{Event, Start, StepReport, Totals};
pub use ledger::{State, Status, status};
pub use options::{Decay, Options};
pub use report::Report;
#[doc(hidden)]
pub use report::Table;
pub use run::{Compared, Minutes, Replay, Supervision, Verdict, Witness, request_stop};
pub use train::{replay, train};

/// The supervisor by itself, for the loops that the Python package lets users write. It may change
/// with any release.
#[doc(hidden)]
pub mod supervisor {
    pub use crate::{
        ranks::Stop,
        run::{Measured, Plan, Run, Trainee},
    };
}
