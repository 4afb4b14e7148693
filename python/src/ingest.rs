//! The native half of `shardmill.ingest`.

use std::{
    cell::RefCell,
    io::{self, Read},
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
        mpsc::{self, RecvTimeoutError, Sender},
    },
    thread,
    time::Duration,
};

use pyo3::prelude::*;
use pythonize::pythonize;
use shardmill_ingest::{Executor, Options, Progress, Summary};
use shardmill_store::{Error, ErrorKind, Result, interruptible};

use crate::{
    call::{call, emit_logs, interrupt, parse, raised},
    ray::Ray,
};

const SIGNAL_PERIOD: Duration = Duration::from_millis(50);

/// `lines` gives the next bytes of the input `-`, and none at its end.
#[pyfunction]
pub(crate) fn ingest<'py>(
    py: Python<'py>,
    options: &Bound<'py, PyAny>,
    lines: Option<Py<PyAny>>,
) -> PyResult<Bound<'py, PyAny>> {
    let options: Options = parse("ingest", options)?;
    let summary = call(py, || match &lines {
        Some(_) if options.executor == Executor::Ray => Err(Error::invalid(
            "an iterable can be read only once, by one process; save it in files to use Ray",
        )),
        Some(lines) => feed(options, lines),
        None => {
            // A warning of the wrong inputs is of no use after hours of work.
            let mut warned = false;
            run(&options, |_| {
                if !std::mem::replace(&mut warned, true) {
                    Python::attach(emit_logs).unwrap_or_else(interrupt);
                }
            })
            .map_err(|error| suggest_documents(error, &options.inputs))
        }
    })?;
    Ok(pythonize(py, &summary)?)
}

/// Whoever has given texts in a list, which is taken for locations, learns how to give them.
fn suggest_documents(error: Error, inputs: &[String]) -> Error {
    let is_input = inputs.iter().any(|input| error.path() == Some(input));
    // A long text is no valid name at all.
    let cannot_be_opened = error.kind() == ErrorKind::Invalid && error.operation() == Some("open");
    match is_input && (error.kind() == ErrorKind::NotFound || cannot_be_opened) {
        true => error.with_hint("if these are texts, give them as {documents}"),
        false => error,
    }
}

fn run(options: &Options, progress: impl FnMut(Progress)) -> Result<Summary> {
    match options.executor {
        Executor::Ray if !options.dry_run => {
            shardmill_ingest::ingest_on(&mut Ray::new()?, options, progress)
        }
        _ => shardmill_ingest::ingest(options, progress),
    }
}

enum Event {
    /// The ingest wants more bytes.
    Wanted(Sender<Vec<u8>>),
    Done(Box<Result<Summary>>),
}

thread_local! {
    static STOP: RefCell<Arc<AtomicBool>> = RefCell::default();
}

/// The ingest moves to another thread, so that the user's iterable runs on the user's own: only
/// there does it see Ctrl-C, and some, such as SQLite's cursors, work nowhere else.
fn feed(options: Options, lines: &Py<PyAny>) -> Result<Summary> {
    let ((sender, events), stop) = (mpsc::channel(), Arc::new(AtomicBool::new(false)));
    let stream = Asking { events: sender.clone(), rest: io::Cursor::default() };
    let (options, stopped) = (options.with_stream(stream), Arc::clone(&stop));
    let started = thread::Builder::new().name("shardmill-ingest".into()).spawn(move || {
        STOP.set(stopped);
        let stopped = || STOP.with_borrow(|stop| stop.load(Relaxed));
        drop(sender.send(Event::Done(interruptible(stopped, || run(&options, drop)).into())));
    });
    let running = started.map_err(|error| Error::io("start", "a thread", &error))?;
    let mut failure = None;
    loop {
        let step = match events.recv_timeout(SIGNAL_PERIOD) {
            Ok(Event::Done(result)) => return failure.map_or(*result, Err),
            Ok(Event::Wanted(_)) if failure.is_some() => continue,
            Ok(Event::Wanted(answer)) => Python::attach(|py| {
                emit_logs(py)?;
                drop(answer.send(lines.call0(py)?.extract::<&[u8]>(py)?.to_vec()));
                Ok(())
            }),
            Err(RecvTimeoutError::Timeout) if !running.is_finished() => {
                Python::attach(|py| py.check_signals())
            }
            Err(_) => {
                let Some(Event::Done(result)) = events.try_iter().last() else {
                    return Err(Error::new(ErrorKind::Interrupted, "the ingest's thread failed"));
                };
                return failure.map_or(*result, Err);
            }
        };
        if let Err(exception) = step {
            stop.store(true, Relaxed);
            failure = Some(raised(exception));
        }
    }
}

/// Reads by asking the caller's thread. No answer is a failure, never the end of the input.
struct Asking {
    events: Sender<Event>,
    rest: io::Cursor<Vec<u8>>,
}

impl Read for Asking {
    fn read(&mut self, out: &mut [u8]) -> io::Result<usize> {
        if self.rest.position() == self.rest.get_ref().len() as u64 {
            let (answer, answered) = mpsc::channel();
            drop(self.events.send(Event::Wanted(answer)));
            self.rest = io::Cursor::new(answered.recv().map_err(io::Error::other)?);
        }
        self.rest.read(out)
    }
}
