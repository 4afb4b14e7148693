//! The native half of `shardmill.Loader`.

use std::cell::RefCell;

use parking_lot::ReentrantMutex;
use pyo3::{prelude::*, types::PyDict};
use serde::Serialize;
use shardmill_loader::State;
use shardmill_store::{Error, ErrorKind, Result, interruptible, process_id};

use crate::{
    call::{call, emit_logs, exception, parse},
    device::Feed,
    loader_batch::batch_dict,
};

#[pyclass(frozen, module = "shardmill._native")]
pub(crate) struct Loader {
    /// Reentrant, so that a signal handler which interrupts a call gets an error, not a deadlock.
    loader: ReentrantMutex<RefCell<shardmill_loader::Loader>>,
    process: u32,
}

impl Loader {
    pub(crate) fn locked<T>(
        &self,
        work: impl FnOnce(&mut shardmill_loader::Loader) -> Result<T>,
    ) -> Result<T> {
        let busy = || Error::invalid("the loader was in the middle of another call");
        // In a forked child, the thread that holds the lock does not exist.
        let forked = self.process != process_id();
        let guard =
            if forked { self.loader.try_lock().ok_or_else(busy)? } else { self.loader.lock() };
        let mut loader = guard.try_borrow_mut().map_err(|_| busy())?;
        work(&mut loader)
    }

    /// Runs `work` without the GIL, and gives its result as dicts and lists.
    fn plain<'py, T: Serialize + Send>(
        &self,
        py: Python<'py>,
        work: impl FnOnce(&mut shardmill_loader::Loader) -> Result<T> + Send,
    ) -> PyResult<Bound<'py, PyAny>> {
        Ok(pythonize::pythonize(py, &call(py, || self.locked(work))?)?)
    }

    /// The next batch if it is ready. Giving up the GIL could cost far more than taking it does.
    fn ready<T>(&self, take: impl Fn(&mut shardmill_loader::Loader) -> Option<T>) -> Option<T> {
        let guard = self.loader.try_lock()?;
        let mut loader = guard.try_borrow_mut().ok()?;
        if loader.is_ready() { take(&mut loader) } else { None }
    }

    fn wait<T: Send>(
        &self,
        py: Python<'_>,
        take: impl Fn(&mut shardmill_loader::Loader) -> Option<Result<T>> + Sync,
    ) -> PyResult<Option<T>> {
        let next = self.ready(&take).map(|batch| batch.map(Some));
        let mut next = next.unwrap_or_else(|| Err(Error::new(ErrorKind::Interrupted, "")));
        // Signal handlers run between waits, with the lock free, so they may take the state.
        while next.as_ref().is_err_and(|error| error.kind() == ErrorKind::Interrupted) {
            py.check_signals()?;
            emit_logs(py)?;
            next = py.detach(|| interruptible(|| true, || self.locked(|it| take(it).transpose())));
        }
        emit_logs(py)?;
        next.map_err(|error| exception(py, &error))
    }
}

#[pymethods]
impl Loader {
    #[new]
    fn new(py: Python<'_>, options: &Bound<'_, PyAny>) -> PyResult<Self> {
        let options: shardmill_loader::LoaderOptions = parse("the loader's arguments", options)?;
        crate::call::GIVEN_RANK.store(options.rank, std::sync::atomic::Ordering::Relaxed);
        let loader = call(py, || shardmill_loader::Loader::open(options))?;
        Ok(Self { loader: ReentrantMutex::new(loader.into()), process: process_id() })
    }

    fn next<'py>(&self, py: Python<'py>) -> PyResult<Option<Bound<'py, PyDict>>> {
        self.wait(py, Iterator::next)?.map(|batch| batch_dict(py, batch)).transpose()
    }

    fn next_on<'py>(&self, py: Python<'py>, feed: &Feed) -> PyResult<Option<Bound<'py, PyAny>>> {
        self.wait(py, |loader| loader.next_on(&feed.0))?.map(|fed| feed.object(py, fed)).transpose()
    }

    fn batch_at<'py>(&self, py: Python<'py>, step: u64) -> PyResult<Bound<'py, PyDict>> {
        batch_dict(py, call(py, || self.locked(|loader| loader.batch_at(step)))?)
    }

    fn state<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyAny>> {
        self.plain(py, |loader| Ok(loader.state()))
    }

    fn state_after<'py>(&self, py: Python<'py>, step: u64) -> PyResult<Bound<'py, PyAny>> {
        self.plain(py, |loader| loader.state_after(step))
    }

    fn load_state(&self, py: Python<'_>, state: &Bound<'_, PyAny>) -> PyResult<()> {
        let state = parse("this is not a loader's state", state)?;
        call(py, || self.locked(|loader| loader.load_state(State::from_json(state)?)))
    }

    fn seek(&self, py: Python<'_>, step: u64) -> PyResult<()> {
        call(py, || self.locked(|loader| loader.seek(step)))
    }

    fn step<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyAny>> {
        self.plain(py, |loader| Ok(loader.step()))
    }

    fn last_step<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyAny>> {
        self.plain(py, |loader| Ok(loader.last_step()))
    }

    fn vocab_size<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyAny>> {
        self.plain(py, |loader| Ok(loader.vocab_size()))
    }

    fn sentinels<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyAny>> {
        self.plain(py, |loader| Ok(loader.sentinels().to_vec()))
    }

    fn stats<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyAny>> {
        let stats = self.plain(py, |loader| Ok(loader.stats()))?;
        stats.set_item("storage", self.plain(py, |loader| Ok(loader.storage_stats()))?)?;
        Ok(stats)
    }

    fn datasets<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyAny>> {
        self.plain(py, |loader| Ok(loader.dataset_ids()))
    }

    fn summary<'py>(&self, py: Python<'py>, steps: Option<u64>) -> PyResult<Bound<'py, PyAny>> {
        self.plain(py, |loader| Ok(loader.summary(steps)))
    }

    fn samples_at<'py>(&self, py: Python<'py>, step: u64) -> PyResult<Bound<'py, PyAny>> {
        self.plain(py, |loader| loader.samples_at(step))
    }

    fn documents_at<'py>(&self, py: Python<'py>, step: u64) -> PyResult<Bound<'py, PyAny>> {
        self.plain(py, |loader| loader.documents_at(step))
    }

    fn skip_steps(&self, py: Python<'_>, first: u64, last: u64) -> PyResult<()> {
        call(py, || self.locked(|loader| loader.skip_steps(first, last)))
    }

    fn mask_documents(
        &self,
        py: Python<'_>,
        source: Option<&str>,
        documents: Vec<u64>,
        from_step: Option<u64>,
    ) -> PyResult<()> {
        call(py, || self.locked(|loader| loader.mask_documents(source, &documents, from_step)))
    }

    fn mask_files(
        &self,
        py: Python<'_>,
        source: Option<&str>,
        files: Vec<String>,
        from_step: Option<u64>,
    ) -> PyResult<()> {
        call(py, || self.locked(|loader| loader.mask_files(source, &files, from_step)))
    }
}
