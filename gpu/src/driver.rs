//! The CUDA driver: loading it, checking its answers, and making a device's context current.
//!
//! This uses cudarc's bindings and not its safe layer, which leaves its context current on the
//! caller's thread, and waits for streams that are not ours to wait for.

use std::{
    ffi::CStr,
    marker::PhantomData,
    ptr::null_mut,
    sync::{
        OnceLock,
        atomic::{AtomicBool, AtomicU32, AtomicUsize, Ordering::SeqCst},
    },
    time::{Duration, Instant},
};

use cudarc::driver::sys::{self, CUcontext, CUresult, CUstreamCaptureMode};
use shardmill_store::{Error, ErrorKind, Result};

/// How long an exiting process waits for calls that its other threads are in.
const EXIT_TIMEOUT: Duration = Duration::from_secs(2);

/// cudarc panics on a function that the driver lacks, so only these are called, and all are looked
/// up first. Every driver since CUDA 10.1 has them.
macro_rules! functions {
    ($($name:ident)*) => {
        pub(crate) mod cu {
            pub(crate) use cudarc::driver::sys::{$($name),*};
        }
        const FUNCTIONS: &[&str] = &[$(stringify!($name)),*];
    };
}

functions! {
    cuInit cuGetErrorName cuDeviceGet cuDeviceGetName cuDevicePrimaryCtxRetain
    cuCtxPushCurrent_v2 cuCtxPopCurrent_v2 cuThreadExchangeStreamCaptureMode
    cuModuleLoadData cuModuleGetFunction cuLaunchKernel
    cuMemAlloc_v2 cuMemFree_v2 cuMemHostRegister_v2 cuMemHostUnregister
    cuMemcpyHtoDAsync_v2 cuMemcpyDtoHAsync_v2
    cuStreamCreateWithPriority cuStreamDestroy_v2 cuStreamSynchronize cuStreamWaitEvent
    cuStreamIsCapturing
    cuEventCreate cuEventDestroy_v2 cuEventRecord cuEventQuery cuEventSynchronize
}

/// Calls the driver, and makes its return code a `Result`.
macro_rules! call {
    ($name:ident($($argument:expr),* $(,)?)) => {
        $crate::driver::checked(stringify!($name), $crate::driver::cu::$name($($argument),*))
    };
}
pub(crate) use call;

pub(crate) fn checked(function: &str, code: CUresult) -> Result<()> {
    if code == CUresult::CUDA_SUCCESS {
        return Ok(());
    }
    let mut text = std::ptr::null();
    // SAFETY: the driver has answered, so it is loaded. It gives a static string, or fails.
    let name = unsafe {
        let known = cu::cuGetErrorName(code, &mut text) == CUresult::CUDA_SUCCESS;
        if known && !text.is_null() { CStr::from_ptr(text) } else { c"an unknown error" }
    };
    let message = format!("{function} failed with {} ({})", name.to_string_lossy(), code as u32);
    Err(Error::new(ErrorKind::Refused, message))
}

/// The process that first asked for a device.
static PROCESS: AtomicU32 = AtomicU32::new(0);
static EXITING: AtomicBool = AtomicBool::new(false);
/// The threads that hold a [`Current`].
static INSIDE: AtomicUsize = AtomicUsize::new(0);

pub(crate) fn is_forked() -> bool {
    PROCESS.load(SeqCst) != std::process::id()
}

fn check_process() -> Result<()> {
    if is_forked() {
        return Err(Error::invalid("CUDA cannot be used after a fork; spawn the process instead"));
    }
    Ok(())
}

/// Keeps our background threads out of the driver while it is torn down.
extern "C" fn before_exit() {
    EXITING.store(true, SeqCst);
    let start = Instant::now();
    while !is_forked() && INSIDE.load(SeqCst) > 0 && start.elapsed() < EXIT_TIMEOUT {
        std::thread::sleep(Duration::from_millis(1));
    }
}

/// Exit handlers run in reverse, so this is called after each library has set up its own.
pub(crate) fn leave_before_exit() {
    // SAFETY: the handler touches only statics. If there is no room for it, exit is as without it.
    unsafe { libc::atexit(before_exit) };
}

/// Loads the driver at the first call.
pub(crate) fn start() -> Result<()> {
    static LOADED: OnceLock<Result<()>> = OnceLock::new();
    // A child must take no lock that a thread of its parent may have held.
    let _first = PROCESS.compare_exchange(0, std::process::id(), SeqCst, SeqCst);
    check_process()?;
    LOADED.get_or_init(load).clone()
}

fn load() -> Result<()> {
    // SAFETY: these load NVIDIA's driver, and call it only once each function is known to be there.
    unsafe {
        if !sys::is_culib_present() {
            return Err(Error::invalid("no NVIDIA driver is installed (libcuda.so.1 is missing)"));
        }
        let lacks = |name: &&&str| sys::culib().get::<unsafe extern "C" fn()>(**name).is_err();
        if let Some(name) = FUNCTIONS.iter().find(lacks) {
            return Err(Error::invalid(format!("the NVIDIA driver lacks {name}; update it")));
        }
        match cu::cuInit(0) {
            // cudarc asks for that name first, and PyTorch for libcuda.so.1, so only we meet it.
            CUresult::CUDA_ERROR_STUB_LIBRARY => Err(Error::invalid(
                "libcuda.so is the toolkit's stub; take its stubs folder out of LD_LIBRARY_PATH",
            )),
            code => checked("cuInit", code),
        }
    }
}

/// A context that is current on this thread. Dropping it leaves the thread as it was found, since
/// PyTorch takes its current device from there.
///
/// Meanwhile the thread's capture mode is relaxed. Otherwise an allocation or a wait in the
/// background would spoil a CUDA graph that the training thread is capturing.
pub(crate) struct Current {
    pushed: bool,
    mode: Option<CUstreamCaptureMode>,
    _this_thread: PhantomData<*const ()>,
}

impl Current {
    pub fn enter(context: usize) -> Result<Self> {
        check_process()?;
        INSIDE.fetch_add(1, SeqCst);
        let mut current = Self { pushed: false, mode: None, _this_thread: PhantomData };
        if EXITING.load(SeqCst) {
            return Err(Error::new(ErrorKind::Interrupted, "the process is exiting"));
        }
        let mut mode = CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED;
        // SAFETY: the context is retained for good, and `drop` undoes what has succeeded.
        unsafe {
            call!(cuCtxPushCurrent_v2(context as CUcontext))?;
            current.pushed = true;
            call!(cuThreadExchangeStreamCaptureMode(&mut mode))?;
            current.mode = Some(mode);
        }
        Ok(current)
    }
}

impl Drop for Current {
    fn drop(&mut self) {
        // SAFETY: these undo `enter`, on its thread.
        let undone = unsafe {
            let restore = |mut mode| call!(cuThreadExchangeStreamCaptureMode(&mut mode));
            let restored = self.mode.map_or(Ok(()), restore);
            restored.and(if self.pushed {
                call!(cuCtxPopCurrent_v2(&mut null_mut()))
            } else {
                Ok(())
            })
        };
        if let Err(error) = undone {
            log::warn!("{error}");
        }
        INSIDE.fetch_sub(1, SeqCst);
    }
}
