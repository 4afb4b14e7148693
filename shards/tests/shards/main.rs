//! The dataset format, through its public interface.
#![expect(clippy::unwrap_used, reason = "a test should stop where its set-up fails")]

mod damage;
mod forge;
mod format;
mod round_trip;
mod writing;
