//! The loader as a Rust user sees it.
#![expect(clippy::unwrap_used, reason = "a test's helper should stop where it fails")]

mod ahead;
mod faults;
mod forensics;
mod golden;
mod objectives;
mod properties;
mod resume;
mod support;
