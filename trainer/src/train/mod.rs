//! The built-in loop of `shardmill train`. A [`Backend`] computes its steps, and the supervisor
//! decides when to save, to stop and to rewind.

mod backend;
mod event;
mod export;
mod feed;
mod fit;
mod job;
mod loader_settings;
mod options;
mod resume;
mod schedule;
mod setup;
mod state;
mod validation;

pub use self::{
    backend::*,
    event::{Event, Start},
    job::{BYTES_PER_PARAMETER, replay, train},
    options::{Attention, Decay, OptimizerOptions, Options, ParallelOptions},
};
