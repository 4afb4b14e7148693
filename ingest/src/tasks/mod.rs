//! Tasks: independent, repeatable, and plain data, so that any machine can run one.
//!
//! A task writes its files into a new folder and then leaves a receipt under its name. Every run of
//! a task makes the same documents, so it does not matter whose receipt stays, and nothing is
//! deleted before the commit.

mod concurrent;
mod context;
mod curate;
pub(crate) mod exclusions;
mod index;
mod output;
mod receipt;
pub(crate) mod sample;
mod schedule;
mod sink;
pub(crate) mod tokenize;
mod workspace;

use self::receipt::{Stamp, unfinished};
pub(crate) use self::{
    context::{Context, OtherShard},
    curate::{CurationTask, StepInput, Work},
    receipt::{Receipt, hash_of},
    schedule::Schedule,
    workspace::{Workspace, remove_work_files, work_folder},
};
