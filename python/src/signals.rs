//! Noticing a signal at once. Python runs its handlers only between two instructions of the main
//! thread, which a collective may hold for good.

use std::{
    ffi::c_int,
    io, mem, ptr,
    sync::atomic::{AtomicUsize, Ordering::SeqCst},
};

use pyo3::prelude::*;

/// Python's own handler in C, which is the same for all signals.
static PYTHONS: AtomicUsize = AtomicUsize::new(0);

extern "C" fn notice(number: c_int) {
    shardmill_trainer::supervisor::note_stop_signal();
    // SAFETY: it was stored before this handler was installed, and is a handler of this type.
    let pythons: extern "C" fn(c_int) = unsafe { mem::transmute(PYTHONS.load(SeqCst)) };
    pythons(number);
}

/// Tells the watchdog of this signal too, until `signal.signal` is called for it again. It must
/// have just been given a Python function.
#[pyfunction]
pub(crate) fn notice_signal(number: c_int) -> PyResult<()> {
    let ours = notice as extern "C" fn(c_int) as usize;
    // SAFETY: all zeros are a valid `sigaction`, and both calls get pointers to it or null.
    let failed = unsafe {
        let mut action: libc::sigaction = mem::zeroed();
        libc::sigaction(number, ptr::null(), &mut action);
        if [libc::SIG_DFL, libc::SIG_IGN, ours].contains(&action.sa_sigaction) {
            return Ok(());
        }
        PYTHONS.store(mem::replace(&mut action.sa_sigaction, ours), SeqCst);
        libc::sigaction(number, &action, ptr::null_mut()) != 0
    };
    if failed { Err(io::Error::last_os_error().into()) } else { Ok(()) }
}
