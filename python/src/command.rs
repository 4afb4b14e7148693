//! The `shardmill` command, run from the wheel.

use std::ffi::OsString;

use pyo3::prelude::*;
use shardmill_cli::Host;

struct Wheel;

impl Host for Wheel {}

/// Runs a command line and gives its exit status.
#[pyfunction]
pub(crate) fn run_command(py: Python<'_>, arguments: Vec<OsString>) -> u8 {
    crate::call::print_logs();
    py.detach(|| shardmill_cli::run(arguments, &Wheel))
}
