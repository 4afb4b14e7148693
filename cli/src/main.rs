//! The `shardmill` command, without Python.

use std::process::ExitCode;

fn main() -> ExitCode {
    ExitCode::from(shardmill_cli::run(std::env::args_os(), &shardmill_cli::Standalone))
}
