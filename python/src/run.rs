//! The native half of `shardmill.Run`.

use std::{collections::BTreeMap, sync::Arc};

use parking_lot::Mutex;
use pyo3::{intern, prelude::*, pybacked::PyBackedBytes, types::PyBytes};
use pythonize::{depythonize, pythonize};
use shardmill_ckpt::{Checkpoint, Checkpointer, GroupError, LoadOptions, State};
use shardmill_store::{Bytes, Error, ErrorKind, Result};
use shardmill_trainer::{
    StepReport,
    supervisor::{self, Measured, TrainingState},
};

use crate::{
    call::{allow_cleanup, call, exception, parse, raised},
    checkpoint::{PyState, group, wanted},
    loader::Loader,
    stacks::stack_provider,
};

/// A `shardmill._run.state.UserState`, and the native half of its loader.
struct UserState {
    state: Py<PyAny>,
    loader: Py<Loader>,
    /// Whether it wants to hear of each step.
    listens: bool,
}

impl UserState {
    fn ask<T>(&self, work: impl FnOnce(&Bound<'_, PyAny>) -> PyResult<T>) -> Result<T> {
        Python::attach(|py| work(self.state.bind(py))).map_err(raised)
    }
}

/// The error for the other ranks, while this one raises the exception itself.
fn shared(error: Error) -> Error {
    error.with_kind(ErrorKind::Invalid)
}

impl TrainingState for UserState {
    fn with_loader<T>(
        &mut self,
        work: impl FnOnce(&mut shardmill_loader::Loader) -> Result<T>,
    ) -> Result<T> {
        self.loader.get().locked(work)
    }

    fn with_state<T>(&mut self, work: impl FnOnce(State<'_>) -> T) -> Result<T> {
        let gather = |state: &Bound<'_, PyAny>| {
            let files: BTreeMap<String, PyBackedBytes> =
                state.call_method0("attached")?.extract()?;
            Ok((files, PyState::new(&state.call_method0("state_to_save")?)?))
        };
        let (files, to_save) = self.ask(gather).map_err(shared)?;
        let mut state = to_save.state();
        state.files.extend(files.into_iter().map(|(name, data)| (name, Bytes::from_owner(data))));
        Ok(work(state))
    }

    fn load(
        &mut self,
        from: &mut Checkpointer,
        options: &LoadOptions,
    ) -> Result<Option<Arc<Checkpoint>>> {
        let loading = self.ask(|state| Ok(state.call_method0("state_to_load")?.unbind()))?;
        let loaded = from.load(options, |stored| wanted(&loading, stored))?;
        self.ask(|state| loading.call_method0(state.py(), "finish")).map_err(shared)?;
        Ok(loaded)
    }

    fn arrived(&mut self, wait: bool) -> Result<Vec<Measured>> {
        self.ask(|state| {
            Ok(depythonize(&state.call_method1(intern!(state.py(), "arrived"), (wait,))?)?)
        })
    }

    fn is_finite(&mut self) -> Result<bool> {
        self.ask(|state| state.call_method0("is_finite")?.extract())
    }

    fn may_hold_infinities(&mut self) -> Result<bool> {
        self.ask(|state| state.call_method0("may_hold_infinities")?.extract())
    }

    fn on_step(&mut self, step: &StepReport) -> Result<()> {
        if !self.listens {
            return Ok(());
        }
        self.ask(|state| {
            let py = state.py();
            state.call_method1(intern!(py, "on_step"), (pythonize(py, step)?,)).map(drop)
        })
    }
}

type Supervisor = supervisor::Run<UserState>;

#[pyclass(frozen, module = "shardmill._native")]
pub(crate) struct Run(Mutex<Supervisor>);

impl Run {
    /// For what takes no time, and so keeps the GIL.
    fn quick<T>(&self, py: Python<'_>, work: impl FnOnce(&mut Supervisor) -> T) -> PyResult<T> {
        self.locked(|run| Ok(work(run))).map_err(|error| exception(py, &error))
    }

    fn locked<T>(&self, work: impl FnOnce(&mut Supervisor) -> Result<T>) -> Result<T> {
        let busy = "this Run is inside another call; use it from the loop, and not from a callback";
        work(&mut *self.0.try_lock().ok_or_else(|| Error::invalid(busy))?)
    }

    /// For what involves the other ranks. An error ends the job.
    fn together<T: Send>(
        &self,
        py: Python<'_>,
        work: impl FnOnce(&mut Supervisor) -> Result<T, GroupError> + Send,
    ) -> PyResult<T> {
        let ending = |run: &mut Supervisor| {
            let result = work(run);
            if let Err(failure) = &result {
                allow_cleanup();
                run.fail(failure);
            }
            Ok(result?)
        };
        call(py, || self.locked(ending))
    }
}

#[pymethods]
impl Run {
    #[new]
    fn new(
        py: Python<'_>,
        plan: &Bound<'_, PyAny>,
        ranks: Option<Py<PyAny>>,
        state: Py<PyAny>,
        loader: Py<Loader>,
        listens: bool,
    ) -> PyResult<Self> {
        let plan = parse("Run", plan)?;
        let group = group(ranks)?.into();
        let stacks = stack_provider(py)?;
        let state = UserState { state, loader, listens };
        let run = call(py, || Ok(Supervisor::start(plan, group, Some(stacks), state)?))?;
        Ok(Self(Mutex::new(run)))
    }

    fn next(&self, py: Python<'_>) -> PyResult<Option<u64>> {
        self.together(py, Supervisor::next_step)
    }

    fn leave(&self, py: Python<'_>) -> PyResult<()> {
        self.together(py, Supervisor::leave)
    }

    fn fail(&self, py: Python<'_>, reason: String) -> PyResult<()> {
        let failure = GroupError::Alone(Error::invalid(reason));
        self.together(py, |run| {
            run.fail(&failure);
            Ok(())
        })
    }

    fn abandon(&self, py: Python<'_>, reason: String) -> PyResult<()> {
        self.together(py, |run| {
            run.abandon(reason);
            Ok(())
        })
    }

    fn computing(&self, py: Python<'_>) -> PyResult<()> {
        self.quick(py, Supervisor::computing)
    }

    #[expect(clippy::too_many_arguments, reason = "a dict would cost more than the whole call")]
    fn record(
        &self,
        py: Python<'_>,
        loss: Option<f64>,
        loss_tokens: u64,
        tokens: u64,
        grad_norm: Option<f64>,
        lr: Option<f64>,
        own_seconds: Option<f64>,
        rows: Vec<f32>,
    ) -> PyResult<()> {
        self.quick(py, |run| {
            run.record(Measured { loss, loss_tokens, tokens, grad_norm, lr, own_seconds, rows })
        })
    }

    fn record_pending(&self, py: Python<'_>) -> PyResult<()> {
        self.quick(py, Supervisor::record_pending)
    }

    fn validating(&self, py: Python<'_>) -> PyResult<()> {
        call(py, || self.locked(Supervisor::validating))
    }

    fn validated(&self, py: Python<'_>, losses: BTreeMap<String, f64>) -> PyResult<()> {
        self.quick(py, |run| run.validated(losses))
    }

    fn save_step(&self, py: Python<'_>, pinned: bool) -> PyResult<()> {
        let ask = if pinned { Supervisor::pin_step } else { Supervisor::save_step };
        self.locked(ask).map_err(|error| exception(py, &error))
    }

    fn pin(&self, py: Python<'_>, step: u64, pinned: bool) -> PyResult<()> {
        call(py, || self.locked(|run| run.pin(step, pinned)))
    }

    fn read_file<'py>(
        &self,
        py: Python<'py>,
        name: &str,
        step: Option<u64>,
    ) -> PyResult<Bound<'py, PyBytes>> {
        Ok(PyBytes::new(py, &call(py, || self.locked(|run| run.read_file(name, step)))?))
    }

    fn best(&self, py: Python<'_>) -> PyResult<Vec<(u64, f64)>> {
        self.quick(py, |run| run.best().to_vec())
    }

    fn wait_copied(&self, py: Python<'_>) -> PyResult<()> {
        call(py, || self.locked(Supervisor::wait_copied))
    }

    fn wait_replicated(&self, py: Python<'_>) -> PyResult<bool> {
        call(py, || self.locked(Supervisor::wait_replicated))
    }

    fn stats<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyAny>> {
        Ok(pythonize(py, &self.quick(py, |run| run.stats())?)?)
    }

    fn step(&self, py: Python<'_>) -> PyResult<u64> {
        self.quick(py, |run| run.step())
    }

    fn seed(&self, py: Python<'_>) -> PyResult<u64> {
        self.quick(py, Supervisor::seed)?.map_err(|error| exception(py, &error))
    }

    fn state<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyAny>> {
        Ok(pythonize(py, &self.quick(py, |run| run.run_state())?)?)
    }

    fn verdict<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyAny>> {
        Ok(pythonize(py, &self.quick(py, |run| run.verdict.clone())?)?)
    }
}

/// What the handlers of SIGTERM and SIGUSR1 call.
#[pyfunction]
pub(crate) fn request_stop(reason: &str) {
    shardmill_trainer::request_stop(reason);
}
