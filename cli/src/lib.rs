//! The `shardmill` command: arguments and printing. The binary and the wheel both call [`run`].
//!
//! ```
//! use shardmill_cli::{Standalone, run};
//!
//! let status = |line: &str| run(line.split(' ').map(Into::into), &Standalone);
//! assert_eq!(status("shardmill --version"), 0);
//! assert_eq!(status("shardmill data info no/such/dataset"), 1);
//! assert_eq!(status("shardmill data info"), 2);
//! ```

mod ckpt;
mod config;
mod copy;
mod data;
mod doctor;
mod dropped;
mod examples;
mod exchange;
mod info;
mod ingest;
mod output;
mod progress;
mod runs;
mod train;

use std::ffi::OsString;

use clap::{CommandFactory, FromArgMatches, Parser, Subcommand};
use shardmill_ckpt::Group;
use shardmill_ingest::Cluster;
use shardmill_store::{Error, ErrorKind, Result};
use shardmill_trainer::Backend;

use crate::output::Output;
pub use crate::output::{WARNINGS, launched_rank, ranked};

/// What the program around the command can do for it.
pub trait Host {
    /// What computes the steps of `shardmill train`, having joined its other ranks.
    fn backend(&self) -> Result<Box<dyn Backend>> {
        Err(Error::invalid(
            "training needs PyTorch: pip install 'shardmill[train]', and use the shardmill \
             command that it installs",
        ))
    }

    /// The ranks that a launcher has started, for `shardmill doctor`.
    fn ranks(&self) -> Result<Box<dyn Group>> {
        Err(Error::invalid(
            "testing across nodes needs PyTorch: pip install torch shardmill, and use the \
             shardmill command that it installs",
        ))
    }

    /// What runs the tasks of `shardmill ingest --executor ray`.
    fn ray(&self) -> Result<Box<dyn Cluster>> {
        Err(Error::invalid(
            "--executor ray needs Ray: pip install 'shardmill[ray]', and use the shardmill command \
             that it installs",
        ))
    }
}

/// The plain binary, which has no Python.
pub struct Standalone;

impl Host for Standalone {}

/// Text in, a trained and resumable model out.
#[derive(Parser)]
#[command(name = "shardmill", bin_name = "shardmill", version)]
struct Arguments {
    /// Print results as JSON
    #[arg(long, global = true)]
    json: bool,
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Tokenize documents into a dataset
    Ingest(Box<ingest::Arguments>),
    /// Look into a dataset
    #[command(subcommand)]
    Data(data::Command),
    /// Look into a checkpoint store, prune it, or convert checkpoints
    #[command(subcommand)]
    Ckpt(ckpt::Command),
    /// Copy a dataset or checkpoints to another store, or repair a copy
    Copy(copy::Command),
    /// Measure a store, and say whether it is good enough for a run
    Doctor(doctor::Command),
    /// Train a model, going on from the run's latest checkpoint
    Train(Box<train::Arguments>),
    /// Say whether a run is running, finished, stopped or failed
    Status {
        /// The run's folder or URL
        run: String,
    },
    /// Show where a run's time and its loss went, or compare two runs
    Report(runs::ReportArguments),
    /// Print the documents of a step, the rows with the highest loss first
    Blame(runs::BlameArguments),
    /// Compute a step again, to tell bad data from a bad device
    Replay(runs::ReplayArguments),
    /// Print a script that completes commands and flags, as for: source <(shardmill completions bash)
    Completions {
        /// The shell that will run it
        shell: clap_complete::Shell,
    },
}

fn command() -> clap::Command {
    examples::add(Arguments::command(), "")
}

/// The flags of the subcommand that `matches` has chosen.
fn flags_of(command: &clap::Command, matches: &clap::ArgMatches) -> Vec<clap::Arg> {
    let chosen = matches.subcommand();
    match chosen.and_then(|(name, matches)| Some((command.find_subcommand(name)?, matches))) {
        Some((subcommand, matches)) => flags_of(subcommand, matches),
        None => command.get_arguments().cloned().collect(),
    }
}

/// Runs a command line, and gives its exit status: 0 done, 1 failed or damage found, 2 wrong usage.
pub fn run(arguments: impl IntoIterator<Item = OsString>, host: &dyn Host) -> u8 {
    let mut arguments = Vec::from_iter(arguments);
    match config::flags(command, &arguments) {
        Ok(flags) => arguments.extend(flags),
        Err(message) => {
            output::note(&format!("error: {message}"));
            return 2;
        }
    }
    // clap quotes a wrong argument as it is, among its own colours.
    let has_controls = arguments.iter().any(|it| it.to_string_lossy().contains(char::is_control));
    let mut program = command();
    let matches = program.try_get_matches_from_mut(arguments);
    let parsed = matches.and_then(|matches| Ok((Arguments::from_arg_matches(&matches)?, matches)));
    let (arguments, matches) = match parsed {
        Ok(parsed) => parsed,
        Err(usage) if has_controls && usage.use_stderr() => {
            output::note(usage.render().to_string().trim_end());
            return 2;
        }
        Err(usage) => {
            drop(usage.print());
            return if usage.use_stderr() { 2 } else { 0 };
        }
    };
    let output = Output::new(arguments.json, flags_of(&program, &matches));
    if let Command::Train(train) = &arguments.command
        && let Err(usage) = train.options.check()
    {
        output.failure(&usage);
        return 2;
    }
    match dispatch(arguments.command, &output, host) {
        Ok(()) => 0,
        // Whoever read the results has had enough, as `head` does.
        Err(error) if error.kind() == ErrorKind::Interrupted && output.closed() => 0,
        Err(error) => {
            output.failure(&error);
            1
        }
    }
}

fn dispatch(command: Command, output: &Output, host: &dyn Host) -> Result<()> {
    match command {
        Command::Ingest(arguments) => ingest::run(&arguments, output, host),
        Command::Data(command) => data::run(command, output),
        Command::Ckpt(command) => ckpt::run(command, output),
        Command::Copy(command) => copy::run(&command, output),
        Command::Doctor(command) => doctor::run(&command, output, host),
        Command::Train(arguments) => train::run(&arguments.options, output, host),
        Command::Status { run } => runs::status(&run, output),
        Command::Report(arguments) => runs::report(&arguments, output),
        Command::Blame(arguments) => runs::blame(&arguments, output),
        Command::Replay(arguments) => runs::replay(&arguments, output, host),
        Command::Completions { shell } => {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut self::command(), "shardmill", &mut script);
            let script = String::from_utf8_lossy(&script);
            output.result(&script, || script.trim_end().into())
        }
    }
}
