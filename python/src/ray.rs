//! Ray as the cluster of an ingest: each call goes to `shardmill._ray`.

use pyo3::{exceptions::PyException, prelude::*};
use shardmill_ingest::Cluster;
use shardmill_store::{Error, ErrorKind, Result};

use crate::call::{call, raised};

pub(crate) struct Ray(Py<PyAny>);

impl Ray {
    pub(crate) fn new() -> Result<Self> {
        python(|py| Ok(Self(py.import("shardmill._ray")?.call_method0("Cluster")?.unbind())))
    }
}

impl Cluster for Ray {
    fn start(&mut self, common: &str, tasks: Vec<String>, cores: u16) -> Result<()> {
        python(|py| self.0.call_method1(py, "start", (common, tasks, cores)).map(drop))
    }

    fn wait(&mut self) -> Result<(usize, String)> {
        python(|py| self.0.call_method0(py, "wait")?.extract(py))
    }
}

impl Drop for Ray {
    fn drop(&mut self) {
        if let Err(error) = python(|py| self.0.call_method0(py, "close").map(drop)) {
            log::warn!("Ray may still be running tasks: {error}");
        }
    }
}

fn python<T>(work: impl FnOnce(Python<'_>) -> PyResult<T>) -> Result<T> {
    Python::attach(|py| {
        work(py).map_err(|error| {
            if !error.is_instance_of::<PyException>(py) {
                return raised(error);
            }
            let class = py.import("shardmill._errors").and_then(|m| m.getattr("InvalidError"));
            let invalid = class.is_ok_and(|class| error.is_instance(py, &class));
            let kind = if invalid { ErrorKind::Invalid } else { ErrorKind::Unavailable };
            Error::new(kind, error.value(py).to_string())
        })
    })
}

/// A Ray worker's side of an ingest.
#[pyfunction]
pub(crate) fn run_ingest_task(py: Python<'_>, common: &str, task: &str) -> PyResult<String> {
    call(py, || Ok(shardmill_ingest::run_task(common, task)))
}
