//! The supervisor of a training loop. The loop computes, and this decides all else: which step
//! comes next, and when to save, to stop and to rewind.
//!
//! `policy/` makes the decisions, without I/O. `executor.rs` carries them out. [`Run`] connects
//! the two: ranks meet in rounds, after one step or several, tell their policies the same things,
//! and so carry out the same actions.

mod clock;
mod control;
mod cores;
mod drift;
mod executor;
mod framing;
mod liveness;
mod options;
mod peak;
mod policy;
mod progress;
mod recorder;
mod replay;
mod round;
mod run;
mod saves;
mod start;
mod state;
mod stuck;
mod trial;
mod watchdog;

pub use self::{
    control::{note_stop_signal, request_stop},
    framing::{data_files, has_loss_masks},
    options::{BestMode, Minutes, Plan, Replay, SnapshotEvery, Supervision},
    recorder::{StepReport, Totals},
    replay::{Compared, Verdict},
    round::Measured,
    run::Run,
    state::TrainingState,
    watchdog::StackProvider,
};
pub(crate) use self::{drift::BF16_TOLERANCE, executor::Executor, run::seed_at, saves::SETTINGS};
