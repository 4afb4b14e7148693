//! The native half of `shardmill.Checkpointer`.

mod blocks;
mod group;

use std::{collections::BTreeMap, time::Duration};

use parking_lot::Mutex;
use pyo3::{prelude::*, pybacked::PyBackedBytes, types::PyBytes};
use shardmill_ckpt::{History, LoadOptions, Monitor, Options, State};
use shardmill_store::{Bytes, Error, Result, log::Status};

pub(crate) use self::{
    blocks::{Approval, Block, PyState, Stored, wanted},
    group::{group, job_interface},
};
use crate::call::{call, parse};

#[pyclass(frozen, module = "shardmill._native")]
pub(crate) struct Checkpointer {
    inner: Mutex<shardmill_ckpt::Checkpointer>,
    history: History,
    monitor: Monitor,
    run: String,
}

impl Checkpointer {
    /// Waiting for the lock could never end in a signal handler, so a second caller is refused.
    fn with<T: Send>(
        &self,
        py: Python<'_>,
        work: impl FnOnce(&mut shardmill_ckpt::Checkpointer) -> Result<T> + Send,
    ) -> PyResult<T> {
        call(py, || {
            let busy = "this Checkpointer is inside another call; use it from one thread, and let \
                        a signal handler only set a flag";
            work(&mut *self.inner.try_lock().ok_or_else(|| Error::invalid(busy))?)
        })
    }

    /// Starts a save or a snapshot of what `prepare` gives.
    fn start<T: Send>(
        &self,
        py: Python<'_>,
        prepare: &Bound<'_, PyAny>,
        start: impl FnOnce(&mut shardmill_ckpt::Checkpointer, u64, State<'_>) -> Result<T> + Send,
    ) -> PyResult<T> {
        let prepared = prepare.call0().and_then(|prepared| {
            let (step, to_save, metadata, files): (
                u64,
                Bound<'_, PyAny>,
                String,
                BTreeMap<String, PyBackedBytes>,
            ) = prepared.extract()?;
            let metadata = serde_json::from_str(&metadata).map_err(|error| {
                crate::call::exception(py, &Error::invalid(format!("metadata: {error}")))
            })?;
            let files = files.into_iter().map(|(name, data)| (name, Bytes::copy_from_slice(&data)));
            Ok((step, PyState::new(&to_save)?, metadata, Vec::from_iter(files)))
        });
        match prepared {
            Ok((step, to_save, metadata, files)) => self.with(py, |inner| {
                let mut state = State { metadata, ..to_save.state() };
                state.files.extend(files);
                start(inner, step, state)
            }),
            Err(failure) => {
                let error = Error::invalid(failure.value(py).to_string());
                self.with(py, |inner| Ok(inner.fail_save(error)))?;
                Err(failure)
            }
        }
    }
}

#[pymethods]
impl Checkpointer {
    #[new]
    fn new(
        py: Python<'_>,
        location: &str,
        options: &Bound<'_, PyAny>,
        ranks: Option<Py<PyAny>>,
    ) -> PyResult<Self> {
        let (options, group): (Options, _) = (parse("Checkpointer", options)?, group(ranks)?);
        let run = options.run.clone();
        let open =
            || shardmill_ckpt::Checkpointer::new(shardmill_store::open(location)?, options, group);
        let inner = call(py, open)?;
        let (history, monitor) = (inner.history(), inner.monitor());
        Ok(Self { history, monitor, inner: Mutex::new(inner), run })
    }

    /// `prepare` gives the step, the state to save, the metadata as JSON and the files. If it raises,
    /// all ranks do.
    fn save(
        &self,
        py: Python<'_>,
        prepare: &Bound<'_, PyAny>,
        milestone: bool,
    ) -> PyResult<Saving> {
        let save = match milestone {
            true => shardmill_ckpt::Checkpointer::save_milestone,
            false => shardmill_ckpt::Checkpointer::save,
        };
        self.start(py, prepare, save).map(Saving)
    }

    fn snapshot(
        &self,
        py: Python<'_>,
        prepare: &Bound<'_, PyAny>,
        finite: Vec<String>,
    ) -> PyResult<Snapshot> {
        let started = self.start(py, prepare, |inner, step, state| {
            inner.snapshot(step, State { finite, ..state })
        });
        started.map(Snapshot)
    }

    fn snapshots(&self, py: Python<'_>) -> PyResult<Vec<u64>> {
        self.with(py, shardmill_ckpt::Checkpointer::snapshots)
    }

    fn drop_snapshots(&self, py: Python<'_>, after: u64) -> PyResult<()> {
        self.with(py, |inner| inner.drop_snapshots(after))
    }

    fn load(
        &self,
        py: Python<'_>,
        options: &Bound<'_, PyAny>,
        loading: Py<PyAny>,
    ) -> PyResult<Option<u64>> {
        let options: LoadOptions = parse("load", options)?;
        let loaded =
            self.with(py, |inner| inner.load(&options, |stored| wanted(&loading, stored)))?;
        if let Some(route) = loaded.as_ref().and_then(|checkpoint| checkpoint.device_route()) {
            loading.setattr(py, "route", pythonize::pythonize(py, route)?)?;
        }
        Ok(loaded.map(|checkpoint| checkpoint.description().step))
    }

    fn wait(&self, py: Python<'_>) -> PyResult<()> {
        self.with(py, shardmill_ckpt::Checkpointer::wait)
    }

    fn close(&self, py: Python<'_>) -> PyResult<()> {
        self.with(py, shardmill_ckpt::Checkpointer::close)
    }

    fn close_alone(&self, py: Python<'_>) -> PyResult<()> {
        self.with(py, shardmill_ckpt::Checkpointer::close_alone)
    }

    fn free_buffers(&self, py: Python<'_>) -> PyResult<()> {
        self.with(py, |inner| {
            inner.free_buffers();
            Ok(())
        })
    }

    fn reserve(&self, py: Python<'_>, gpu: Option<u32>, bytes: u64) -> PyResult<()> {
        self.with(py, |inner| {
            inner.reserve_on(gpu, bytes);
            Ok(())
        })
    }

    fn pin_buffers(&self, py: Python<'_>, gpu: u32, bytes: u64) -> PyResult<()> {
        self.with(py, |inner| {
            inner.pin_buffers(gpu, bytes);
            Ok(())
        })
    }

    fn stats<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyAny>> {
        Ok(pythonize::pythonize(py, &call(py, || Ok(self.monitor.stats()))?)?)
    }

    fn follow(
        &self,
        py: Python<'_>,
        after: Option<u64>,
        timeout: Option<f64>,
    ) -> PyResult<Option<Hold>> {
        let timeout =
            timeout.and_then(|seconds| Duration::try_from_secs_f64(seconds.max(0.0)).ok());
        let hold = self.with(py, |inner| inner.follow(after, timeout))?;
        Ok(hold.map(|hold| Hold {
            step: hold.step,
            number: hold.number,
            inner: Mutex::new(Some(hold)),
        }))
    }

    fn steps(&self, py: Python<'_>) -> PyResult<Vec<u64>> {
        let all = call(py, || self.history.list())?.into_iter();
        Ok(all.filter(|s| s.run == self.run && s.status == Status::Live).map(|s| s.step).collect())
    }

    fn info<'py>(&self, py: Python<'py>, step: Option<u64>) -> PyResult<Bound<'py, PyAny>> {
        let checkpoint = call(py, || self.history.open(&self.run, step))?;
        Ok(pythonize::pythonize(py, &checkpoint.description().origin())?)
    }

    fn file<'py>(
        &self,
        py: Python<'py>,
        name: &str,
        step: Option<u64>,
    ) -> PyResult<Bound<'py, PyBytes>> {
        Ok(PyBytes::new(py, &call(py, || self.history.open(&self.run, step)?.file(name))?))
    }

    fn pin(&self, py: Python<'_>, step: u64, pinned: bool) -> PyResult<()> {
        self.wait(py)?;
        call(py, || self.history.pin(&self.run, Some(step), pinned)).map(drop)
    }
}

#[pyclass(frozen, module = "shardmill._native")]
pub(crate) struct Saving(shardmill_ckpt::Saving);

#[pymethods]
impl Saving {
    #[getter]
    fn step(&self) -> u64 {
        self.0.step()
    }

    #[getter]
    fn waited(&self) -> f64 {
        self.0.waited().as_secs_f64()
    }

    fn done(&self) -> bool {
        self.0.is_done()
    }

    fn wait<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyAny>> {
        Ok(pythonize::pythonize(py, &call(py, || self.0.wait())?)?)
    }

    fn stage<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyAny>> {
        Ok(pythonize::pythonize(py, &self.0.stage())?)
    }

    fn wait_local(&self, py: Python<'_>) -> PyResult<()> {
        call(py, || self.0.wait_local())
    }
}

#[pyclass(frozen, module = "shardmill._native")]
pub(crate) struct Snapshot(shardmill_ckpt::Snapshot);

#[pymethods]
impl Snapshot {
    #[getter]
    fn step(&self) -> u64 {
        self.0.step()
    }

    fn stage<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyAny>> {
        Ok(pythonize::pythonize(py, &self.0.stage())?)
    }

    fn wait_replicated(&self, py: Python<'_>) -> PyResult<bool> {
        call(py, || self.0.wait_replicated())
    }
}

#[pyclass(frozen, module = "shardmill._native")]
pub(crate) struct Hold {
    #[pyo3(get)]
    step: u64,
    #[pyo3(get)]
    number: u64,
    inner: Mutex<Option<shardmill_ckpt::Hold>>,
}

#[pymethods]
impl Hold {
    fn release(&self, py: Python<'_>) -> PyResult<()> {
        let hold = self.inner.lock().take();
        call(py, || hold.map_or(Ok(()), shardmill_ckpt::Hold::release))
    }
}
