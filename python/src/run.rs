//! The native half of `shardmill.Run`.

use std::{collections::BTreeMap, sync::Arc};

use parking_lot::Mutex;
use pyo3::{intern, prelude::*};
use pythonize::pythonize;
use shardmill_ckpt::{Checkpoint, Checkpointer, LoadOptions, State as Lending};
use shardmill_store::{Error, Result};
use shardmill_trainer::{
    Event, State,
    supervisor::{self, Measured, Stop, Trainee},
};

use crate::{
    call::{allow_cleanup, call, exception, parse, raised},
    checkpoint::{Lent, group, wanted},
    loader::Loader,
    witness::witness,
};

/// A `shardmill._run.state.Held`, and the native half of its loader.
struct Held {
    held: Py<PyAny>,
    loader: Py<Loader>,
    /// Whether it wants to hear of each step.
    listens: bool,
}

impl Held {
    fn ask<T>(&self, work: impl FnOnce(&Bound<'_, PyAny>) -> PyResult<T>) -> Result<T> {
        Python::attach(|py| work(self.held.bind(py))).map_err(raised)
    }
}

/// The error for the other ranks, while this one raises the exception itself.
fn shared(error: Error) -> Error {
    Error::invalid(error.to_string())
}

impl Trainee for Held {
    fn loader(
        &mut self,
        work: &mut dyn FnMut(&mut shardmill_loader::Loader) -> Result<()>,
    ) -> Result<()> {
        self.loader.get().locked(work)
    }

    fn lend(&mut self, work: &mut dyn FnMut(Lending<'_>) -> Result<()>) -> Result<()> {
        let lent = self.ask(|held| Lent::new(&held.call_method0("lend")?)).map_err(shared)?;
        work(lent.state())
    }

    fn load(
        &mut self,
        from: &mut Checkpointer,
        options: &LoadOptions,
    ) -> Result<Option<Arc<Checkpoint>>> {
        let loading = self.ask(|held| Ok(held.call_method0("receive")?.unbind()))?;
        let loaded = from.load(options, |stored| wanted(&loading, stored))?;
        self.ask(|held| loading.call_method0(held.py(), "finish")).map_err(shared)?;
        Ok(loaded)
    }

    fn is_finite(&mut self) -> Result<bool> {
        self.ask(|held| held.call_method0("is_finite")?.extract())
    }

    fn observe(&mut self, event: Event<'_>) -> Result<()> {
        match event {
            Event::Stepped(step) if self.listens => self.ask(|held| {
                let py = held.py();
                held.call_method1(intern!(py, "stepped"), (pythonize(py, step)?,)).map(drop)
            }),
            _ => Ok(()),
        }
    }
}

#[pyclass(frozen, module = "shardmill._native")]
pub(crate) struct Run(Mutex<(supervisor::Run, Held)>);

impl Run {
    /// For what takes no time, and so keeps the GIL.
    fn quick<T>(
        &self,
        py: Python<'_>,
        work: impl FnOnce(&mut supervisor::Run, &mut Held) -> Result<T>,
    ) -> PyResult<T> {
        self.locked(work).map_err(|error| exception(py, &error))
    }

    fn locked<T>(
        &self,
        work: impl FnOnce(&mut supervisor::Run, &mut Held) -> Result<T>,
    ) -> Result<T> {
        let busy = "this Run is inside another call; use it from the loop, and not from a callback";
        let (run, held) = &mut *self.0.try_lock().ok_or_else(|| Error::invalid(busy))?;
        work(run, held)
    }

    /// For what involves the other ranks. An error ends the job.
    fn together<T: Send>(
        &self,
        py: Python<'_>,
        work: impl FnOnce(&mut supervisor::Run, &mut Held) -> Result<T, Stop> + Send,
    ) -> PyResult<T> {
        let ending = |run: &mut supervisor::Run, held: &mut Held| {
            let result = work(run, held);
            if let Err(stop) = &result {
                allow_cleanup();
                run.fail(held, stop);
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
        held: Py<PyAny>,
        loader: Py<Loader>,
        listens: bool,
    ) -> PyResult<Self> {
        let (plan, group, witness) = (parse("Run", plan)?, group(ranks)?, witness(py)?);
        let mut held = Held { held, loader, listens };
        let run = call(py, || Ok(supervisor::Run::start(plan, group, Some(witness), &mut held)?))?;
        Ok(Self(Mutex::new((run, held))))
    }

    fn next(&self, py: Python<'_>) -> PyResult<Option<u64>> {
        self.together(py, |run, held| run.next(held))
    }

    fn leave(&self, py: Python<'_>) -> PyResult<()> {
        self.together(py, |run, held| run.leave(held))
    }

    fn fail(&self, py: Python<'_>, reason: String) -> PyResult<()> {
        let stop = Stop::Alone(Error::invalid(reason));
        self.together(py, |run, held| {
            run.fail(held, &stop);
            Ok(())
        })
    }

    fn abandon(&self, py: Python<'_>, reason: String) -> PyResult<()> {
        self.together(py, |run, held| {
            run.abandon(held, State::Stopped, reason, true);
            Ok(())
        })
    }

    fn computing(&self, py: Python<'_>) -> PyResult<()> {
        self.quick(py, |run, _| {
            run.computing();
            Ok(())
        })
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
        self.quick(py, |run, _| {
            run.record(Measured { loss, loss_tokens, tokens, grad_norm, lr, own_seconds, rows });
            Ok(())
        })
    }

    fn validating(&self, py: Python<'_>) -> PyResult<()> {
        self.quick(py, |run, _| {
            run.validating();
            Ok(())
        })
    }

    fn validated(&self, py: Python<'_>, losses: BTreeMap<String, f64>) -> PyResult<()> {
        self.quick(py, |run, _| {
            run.validated(losses);
            Ok(())
        })
    }

    fn wait_copied(&self, py: Python<'_>) -> PyResult<()> {
        call(py, || self.locked(|run, _| run.wait_copied()))
    }

    fn step(&self, py: Python<'_>) -> PyResult<u64> {
        self.quick(py, |run, _| Ok(run.step()))
    }

    fn seed(&self, py: Python<'_>) -> PyResult<u64> {
        self.quick(py, |run, held| run.seed(held))
    }

    fn state<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyAny>> {
        Ok(pythonize(py, &self.quick(py, |run, _| Ok(run.state()))?)?)
    }

    fn verdict<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyAny>> {
        Ok(pythonize(py, &self.quick(py, |run, _| Ok(run.verdict().cloned()))?)?)
    }
}

/// What the handlers of SIGTERM and SIGUSR1 call.
#[pyfunction]
pub(crate) fn request_stop(reason: &str) {
    shardmill_trainer::request_stop(reason);
}
