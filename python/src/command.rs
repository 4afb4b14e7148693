//! The `shardmill` command, run from the wheel.

use std::ffi::OsString;

use pyo3::prelude::*;
use shardmill_cli::Host;
use shardmill_store::Result;
use shardmill_trainer::Backend;

use crate::train::PyTorch;

struct Wheel;

impl Host for Wheel {
    fn backend(&self) -> Result<Box<dyn Backend>> {
        Ok(Box::new(PyTorch::join()?))
    }
}

/// Runs a command line and gives its exit status.
#[pyfunction]
pub(crate) fn run_command(py: Python<'_>, arguments: Vec<OsString>) -> u8 {
    crate::call::print_logs();
    py.detach(|| shardmill_cli::run(arguments, &Wheel))
}
