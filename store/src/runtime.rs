//! The process's one tokio runtime, and its compute threads.

use std::{
    cell::Cell,
    num::NonZero,
    panic::{AssertUnwindSafe, catch_unwind, resume_unwind},
    pin::pin,
    sync::{
        OnceLock,
        atomic::{AtomicBool, AtomicPtr, AtomicU32, Ordering},
    },
    time::{Duration, Instant},
};

use tokio::{
    runtime::Runtime,
    sync::{Semaphore, oneshot},
    task::JoinHandle,
};

use crate::{Error, ErrorKind, Result};

/// More compute threads than this only contend for memory, and a node runs many ranks.
const MAX_COMPUTE_THREADS: usize = 16;
const MAX_IO_THREADS: usize = 8;
const INTERRUPT_PERIOD: Duration = Duration::from_millis(50);

/// This process's id, without the system call that each batch and each read would otherwise make
/// several times to notice a fork.
pub fn process_id() -> u32 {
    static KNOWN: AtomicU32 = AtomicU32::new(0);
    static IS_WATCHED: AtomicBool = AtomicBool::new(false);
    extern "C" fn forget() {
        KNOWN.store(0, Ordering::Relaxed);
    }
    if let id @ 1.. = KNOWN.load(Ordering::Relaxed) {
        return id;
    }
    let id = std::process::id();
    // SAFETY: the handler only stores to an atomic, which a forked child may do.
    let watch = || unsafe { libc::pthread_atfork(None, None, Some(forget)) } == 0;
    if IS_WATCHED.load(Ordering::Acquire) || watch() {
        IS_WATCHED.store(true, Ordering::Release);
        KNOWN.store(id, Ordering::Release);
    }
    id
}

/// A lazily made value that a forked child makes again. The child inherits none of the threads
/// behind the parent's value, so using it or dropping it there would hang: it is leaked.
pub(crate) struct PerProcess<T>(AtomicPtr<(u32, OnceLock<T>)>);

impl<T: Send + Sync> PerProcess<T> {
    pub(crate) const fn new() -> Self {
        Self(AtomicPtr::new(std::ptr::null_mut()))
    }

    pub(crate) fn get(&self, make: impl FnOnce() -> T) -> &T {
        let pid = process_id();
        loop {
            let seen = self.0.load(Ordering::Acquire);
            // SAFETY: the pointer is null or a leaked box, which only `drop` frees.
            if let Some((owner, value)) = unsafe { seen.as_ref() }
                && *owner == pid
            {
                return value.get_or_init(make);
            }
            let fresh = Box::into_raw(Box::new((pid, OnceLock::new())));
            if self.0.compare_exchange(seen, fresh, Ordering::AcqRel, Ordering::Acquire).is_err() {
                // SAFETY: another thread won, so `fresh` was never shared.
                drop(unsafe { Box::from_raw(fresh) });
            }
        }
    }
}

impl<T> Drop for PerProcess<T> {
    fn drop(&mut self) {
        let held = *self.0.get_mut();
        // SAFETY: the pointer is null or a leaked box, and `&mut self` rules out borrowers.
        unsafe {
            if held.as_ref().is_some_and(|(owner, _)| *owner == process_id()) {
                drop(Box::from_raw(held));
            }
        }
    }
}

fn cores() -> usize {
    std::thread::available_parallelism().map_or(1, NonZero::get)
}

#[expect(clippy::expect_used, reason = "nothing can run in a process that cannot start threads")]
pub(crate) fn runtime() -> &'static Runtime {
    static RUNTIME: PerProcess<Runtime> = PerProcess::new();
    RUNTIME.get(|| {
        tokio::runtime::Builder::new_multi_thread()
            .worker_threads(cores().min(MAX_IO_THREADS))
            .thread_name("shardmill-io")
            .enable_all()
            .build()
            .expect("cannot start threads")
    })
}

#[expect(clippy::expect_used, reason = "nothing can run in a process that cannot start threads")]
fn start_pool(threads: usize) -> rayon::ThreadPool {
    rayon::ThreadPoolBuilder::new()
        .num_threads(threads)
        .thread_name(|_| "shardmill-cpu".into())
        .build()
        .expect("cannot start threads")
}

/// The threads that hash, compress, decode and copy.
pub fn cpu_pool() -> &'static rayon::ThreadPool {
    static POOL: PerProcess<rayon::ThreadPool> = PerProcess::new();
    POOL.get(|| start_pool(cores().min(MAX_COMPUTE_THREADS)))
}

/// Starts `work` on the compute threads at once. The future gives its result.
pub fn compute<T, F>(work: F) -> impl Future<Output = T> + Send + use<T, F>
where
    T: Send + 'static,
    F: FnOnce() -> T + Send + 'static,
{
    compute_on(cpu_pool(), work)
}

/// [`compute`] for a job that has the machine to itself. Once the compute threads are all busy with
/// such work, it starts a thread for each other core. A process that needs few so never has many.
pub fn compute_on_all_cores<T, F>(work: F) -> impl Future<Output = T> + Send + use<T, F>
where
    T: Send + 'static,
    F: FnOnce() -> T + Send + 'static,
{
    static OTHERS: PerProcess<Option<rayon::ThreadPool>> = PerProcess::new();
    static FREE: Semaphore = Semaphore::const_new(MAX_COMPUTE_THREADS);
    let others = || cores().checked_sub(MAX_COMPUTE_THREADS).filter(|&n| n > 0).map(start_pool);
    let thread = FREE.try_acquire().ok();
    let others = thread.is_none().then(|| OTHERS.get(others).as_ref()).flatten();
    compute_on(others.unwrap_or_else(|| cpu_pool()), move || {
        let _thread = thread;
        work()
    })
}

fn compute_on<T, F>(pool: &rayon::ThreadPool, work: F) -> impl Future<Output = T> + Send + use<T, F>
where
    T: Send + 'static,
    F: FnOnce() -> T + Send + 'static,
{
    let (done, result) = oneshot::channel();
    pool.spawn_fifo(move || drop(done.send(catch_unwind(AssertUnwindSafe(work)))));
    rethrow(result)
}

/// The result of work on another thread, whose panic becomes the waiter's and not a hang.
pub(crate) async fn rethrow<T>(result: oneshot::Receiver<std::thread::Result<T>>) -> T {
    match result.await {
        Ok(Ok(value)) => value,
        Ok(Err(panic)) => resume_unwind(panic),
        Err(gone) => resume_unwind(Box::new(gone)),
    }
}

/// Runs `task` in the background.
pub fn spawn<T: Send + 'static>(task: impl Future<Output = T> + Send + 'static) -> JoinHandle<T> {
    runtime().spawn(task)
}

thread_local! {
    static INTERRUPT: Cell<Option<fn() -> bool>> = const { Cell::new(None) };
    /// It outlasts a wait, so that a long run of short waits is interrupted too.
    static NEXT_CHECK: Cell<Option<Instant>> = const { Cell::new(None) };
}

/// Runs `work`, in which each [`block_on`] on this thread gives up once `interrupted` says so.
/// This is how Ctrl-C reaches a call that waits for storage.
pub fn interruptible<T>(interrupted: fn() -> bool, work: impl FnOnce() -> T) -> T {
    let outer = INTERRUPT.replace(Some(interrupted));
    NEXT_CHECK.set(None);
    let result = work();
    INTERRUPT.set(outer);
    result
}

/// Runs `task` on the calling thread, which must not be one of the runtime's own.
pub fn block_on<T>(task: impl Future<Output = Result<T>>) -> Result<T> {
    let Some(interrupted) = INTERRUPT.get() else {
        return runtime().handle().block_on(task);
    };
    let mut task = pin!(task);
    loop {
        // The check runs outside the runtime, as it may call a signal handler that calls us.
        let check = NEXT_CHECK.get().unwrap_or_else(|| Instant::now() + INTERRUPT_PERIOD);
        NEXT_CHECK.set(Some(check));
        let slice = async { tokio::time::timeout_at(check.into(), &mut task).await };
        if let Ok(result) = runtime().handle().block_on(slice) {
            return result;
        }
        NEXT_CHECK.set(None);
        if interrupted() {
            return Err(Error::new(ErrorKind::Interrupted, "interrupted"));
        }
    }
}
