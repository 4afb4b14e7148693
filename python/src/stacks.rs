//! What the watchdog can learn of a Python process whose training thread hangs.

use std::{
    ffi::{c_int, c_void},
    ptr,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
        mpsc,
    },
    thread,
    time::Duration,
};

use pyo3::{ffi, prelude::*};
use shardmill_trainer::StackProvider;

const MODULE: &str = "shardmill._run.stacks";
/// A thread that waits in a collective has let go of the GIL.
const GIL_WAIT: Duration = Duration::from_secs(2);

/// Whether the main thread has yet to answer the last question of `has_run`.
static IS_ASKED: AtomicBool = AtomicBool::new(false);

struct Process {
    /// On this signal Python's `faulthandler`, which needs no GIL, appends all stacks to `file`.
    signal: i32,
    file: String,
}

pub(crate) fn stack_provider(py: Python<'_>) -> PyResult<Arc<dyn StackProvider>> {
    let (signal, file) = py.import(MODULE)?.call_method0("stack_dumper")?.extract()?;
    Ok(Arc::new(Process { signal, file }))
}

/// What that function of the module gives, unless it fails or takes too long.
fn count(function: &'static str) -> Option<u64> {
    let (answer, answered) = mpsc::channel();
    let ask = move |py: Python<'_>| py.import(MODULE)?.call_method0(function)?.extract::<u64>();
    let asking = move || answer.send(Python::try_attach(|py| ask(py).ok()).flatten());
    thread::Builder::new().spawn(asking).ok()?;
    answered.recv_timeout(GIL_WAIT).ok()?
}

impl StackProvider for Process {
    fn stacks(&self) -> String {
        let before = std::fs::metadata(&self.file).map_or(0, |file| file.len() as usize);
        // SAFETY: the call takes no pointers, and the signal has a handler that returns.
        unsafe { libc::raise(self.signal) };
        let all = std::fs::read(&self.file).unwrap_or_default();
        String::from_utf8_lossy(all.get(before..).unwrap_or_default()).into()
    }

    fn collectives(&self) -> Option<u64> {
        count("collectives")
    }

    fn is_in_collective(&self) -> bool {
        count("waiting_groups").is_some_and(|groups| groups > 0)
    }

    fn has_run(&self) -> bool {
        extern "C" fn answer(_: *mut c_void) -> c_int {
            IS_ASKED.store(false, Relaxed);
            0
        }
        // Before Python 3.12, the main thread looks for such calls only when it gets the GIL back.
        let ask = || {
            // SAFETY: the interpreter is running, and `answer` ignores its argument.
            let add =
                |_: Python<'_>| unsafe { ffi::Py_AddPendingCall(Some(answer), ptr::null_mut()) };
            if Python::try_attach(add) != Some(0) {
                IS_ASKED.store(false, Relaxed);
            }
        };
        let has_run = !IS_ASKED.swap(true, Relaxed);
        if has_run && thread::Builder::new().spawn(ask).is_err() {
            IS_ASKED.store(false, Relaxed);
        }
        has_run
    }
}
