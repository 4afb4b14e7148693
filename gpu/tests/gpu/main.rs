//! The real device paths, against the double of the driver in `tests/cuda`.
#![expect(clippy::unwrap_used, reason = "a test should stop where its set-up fails")]
#![expect(clippy::undocumented_unsafe_blocks, reason = "the double checks every address")]

mod batches;
mod checkpoints;
mod direct;
mod double;
mod steps;
mod tensors;
mod waits;
