//! The loop, driven through a back end that needs no PyTorch.
#![expect(clippy::unwrap_used, reason = "a test should stop where its set-up fails")]

mod failures;
mod fake;
mod late;
mod runs;
