//! PyTorch as the trainer's back end: each call goes to `shardmill._train`.

use std::sync::Arc;

use pyo3::{call::PyCallArgs, prelude::*};
use pythonize::{depythonize, pythonize};
use serde::de::DeserializeOwned;
use shardmill_ckpt::{Contents, Group, State, Wanted};
use shardmill_loader::{Batch, Fed, Loader};
use shardmill_store::{Error, ErrorKind, Result};
use shardmill_trainer::{
    Architecture, Backend, BatchSize, Computed, Model, Options, StackProvider, StateToLoad,
    StateToSave, Step, StepQueue, Vocabulary,
};

use crate::{
    checkpoint::{PyState, group, wanted},
    device::Feed,
    loader_batch::batch_dict,
    stacks::stack_provider,
};

pub(crate) struct PyTorch {
    group: Option<Py<PyAny>>,
    /// Python's `None` until a model is described.
    backend: Py<PyAny>,
}

impl PyTorch {
    /// Joins the other ranks, if there are any.
    pub(crate) fn join() -> Result<Self> {
        python(|py| {
            let group = py.import("shardmill._train")?.call_method0("join")?;
            Ok(Self { group: (!group.is_none()).then(|| group.unbind()), backend: py.None() })
        })
    }

    /// This rank, and how many there are.
    fn place(&self) -> Result<(usize, usize)> {
        self.group().map(|group| (group.rank(), group.size()))
    }

    /// Hands the back end the loader's next batch, which the loader makes on the GPU where it can.
    fn take_next(&self, loader: &mut Loader) -> Result<Option<BatchSize>> {
        let feed: Option<Py<Feed>> =
            python(|py| Ok(self.backend.call_method0(py, "feed")?.extract(py)?))?;
        let fed = match &feed {
            Some(feed) => loader.next_on(&feed.get().0),
            None => loader.next().map(|batch| Ok(Fed::Host(batch?.into()))),
        };
        let batch = match (fed.transpose()?, feed) {
            (Some(Fed::Host(batch)), _) => *batch,
            (Some(Fed::Device(staged)), Some(feed)) => {
                let (shape, loss_tokens) = (&staged.arrays()[0].shape, staged.loss_tokens);
                let (rows, tokens) = (shape[0] as u64, (shape[0] * shape[1]) as u64);
                let fed = Fed::Device(staged);
                if python(|py| self.ask(py, "take", (feed.get().object(py, fed)?,)))? {
                    return Ok(Some(BatchSize { rows, tokens, loss_tokens }));
                }
                // The first batch has failed its check on the device.
                loader.batch_at(loader.step())?
            }
            _ => return Ok(None),
        };
        let size = BatchSize::from(&batch);
        python(|py| self.ask::<bool>(py, "take", (batch_dict(py, batch)?,))).map(|_| Some(size))
    }

    /// Calls a method that gives plain data.
    fn ask<'py, T: DeserializeOwned>(
        &self,
        py: Python<'py>,
        method: &str,
        arguments: impl PyCallArgs<'py>,
    ) -> PyResult<T> {
        Ok(depythonize(&self.backend.bind(py).call_method1(method, arguments)?)?)
    }
}

impl Backend for PyTorch {
    fn group(&self) -> Result<Box<dyn Group>> {
        python(|py| group(self.group.as_ref().map(|group| group.clone_ref(py))))
    }

    fn describe(&mut self, options: &Options) -> Result<Architecture> {
        python(|py| {
            let class = py.import("shardmill._train.backend")?.getattr("Backend")?;
            self.backend = class.call1((pythonize(py, options)?,))?.unbind();
            self.ask(py, "describe", ())
        })
    }

    fn expect_checkpoint(&mut self) -> Result<()> {
        python(|py| self.ask(py, "expect_checkpoint", ()))
    }

    fn build(&mut self, vocabulary: &Vocabulary) -> Result<Model> {
        python(|py| self.ask(py, "build", (pythonize(py, vocabulary)?,)))
    }

    fn distribute(&mut self) -> Result<()> {
        python(|py| self.ask(py, "distribute", ()))
    }

    fn flops_per_token(&self) -> Result<Option<f64>> {
        python(|py| self.ask(py, "flops_per_token", ()))
    }

    fn stack_provider(&self) -> Result<Option<Arc<dyn StackProvider>>> {
        python(stack_provider).map(Some)
    }

    fn state_to_load(&mut self) -> Result<Box<dyn StateToLoad + '_>> {
        let place = self.place()?;
        Ok(Box::new(Loading(python(|py| self.backend.call_method1(py, "state_to_load", place))?)))
    }

    fn queue(&mut self) -> Option<&mut dyn StepQueue> {
        Some(self)
    }

    fn evaluate(&mut self, batch: Batch, micro_batch_size: u64) -> Result<f64> {
        python(|py| self.ask(py, "evaluate", (batch_dict(py, batch)?, micro_batch_size)))
    }

    fn is_finite(&mut self) -> Result<bool> {
        python(|py| self.ask(py, "is_finite", ()))
    }

    fn may_hold_infinities(&mut self) -> Result<bool> {
        python(|py| self.ask(py, "may_hold_infinities", ()))
    }

    fn overlaps_saves(&self) -> bool {
        true
    }

    fn state_to_save(&mut self) -> Result<Box<dyn StateToSave + '_>> {
        let place = self.place()?;
        Ok(Box::new(python(|py| {
            PyState::new(&self.backend.bind(py).call_method1("state_to_save", place)?)
        })?))
    }

    fn close(&mut self) {
        drop(python(|py| py.import("shardmill._train")?.call_method0("leave").map(drop)));
    }
}

impl StepQueue for PyTorch {
    fn take(&mut self, loader: &mut Loader) -> Option<Result<BatchSize>> {
        self.take_next(loader).transpose()
    }

    fn launch(&mut self, step: &Step) -> Result<f64> {
        python(|py| self.ask(py, "launch", (pythonize(py, step)?,)))
    }

    fn finished(&mut self, wait: bool) -> Result<Vec<Computed>> {
        python(|py| self.ask(py, "finished", (wait,)))
    }
}

impl StateToSave for PyState {
    fn state(&self) -> State<'_> {
        PyState::state(self)
    }
}

struct Loading(Py<PyAny>);

impl StateToLoad for Loading {
    fn wanted(&self, contents: &Arc<Contents>) -> Result<Wanted<'_>> {
        wanted(&self.0, contents)
    }

    fn finish(&self) -> Result<()> {
        python(|py| self.0.call_method0(py, "finish").map(drop))
    }
}

/// Runs `work` with the GIL. Our own exceptions say all that a user needs; any other keeps its
/// traceback.
pub(crate) fn python<T>(work: impl FnOnce(Python<'_>) -> PyResult<T>) -> Result<T> {
    Python::attach(|py| {
        work(py).map_err(|error| {
            let ours = py.import("shardmill._errors").and_then(|errors| errors.getattr("Error"));
            if ours.is_ok_and(|ours| error.is_instance(py, &ours)) {
                return Error::invalid(error.value(py).to_string());
            }
            error.display(py);
            Error::new(ErrorKind::Unavailable, format!("PyTorch failed: {error}"))
        })
    })
}
