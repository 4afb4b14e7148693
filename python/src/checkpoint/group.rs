//! The ranks of a `torch.distributed` job, as a checkpointer's group.

use std::time::Duration;

use numpy::{PyArray1, PyArrayMethods};
use pyo3::{
    prelude::*,
    pybacked::PyBackedBytes,
    types::{PyByteArray, PyBytes},
};
use shardmill_ckpt::{Group, Solo, peer};
use shardmill_store::{Bytes, Pool, Result};

use crate::call::{exception, raised};

struct Ranks {
    rank: usize,
    size: usize,
    can_send: bool,
    ranks: Py<PyAny>,
}

/// The group for what `shardmill._checkpoint.cpu_group` gives.
pub(crate) fn group(ranks: Option<Py<PyAny>>) -> PyResult<Box<dyn Group>> {
    let Some(ranks) = ranks else { return Ok(Box::new(Solo)) };
    let number = |name| Python::attach(|py| ranks.bind(py).getattr(name)?.extract());
    let can_send = Python::attach(|py| ranks.bind(py).hasattr("send_receive"))?;
    Ok(Box::new(Ranks { rank: number("rank")?, size: number("size")?, can_send, ranks }))
}

/// The name and the address of the interface on which the job's other nodes can reach this one.
#[pyfunction]
pub(crate) fn job_interface(py: Python<'_>) -> PyResult<(String, String)> {
    let interface = peer::job_interface().map_err(|error| exception(py, &error))?;
    Ok((interface.name, interface.address.to_string()))
}

impl Group for Ranks {
    fn rank(&self) -> usize {
        self.rank
    }

    fn size(&self) -> usize {
        self.size
    }

    fn all_gather(&self, data: Vec<u8>) -> Result<Vec<Vec<u8>>> {
        let gather = |py: Python<'_>| {
            let all = self.ranks.bind(py).call_method1("all_gather", (PyBytes::new(py, &data),))?;
            Ok(all.extract::<Vec<PyBackedBytes>>()?.iter().map(|data| data.to_vec()).collect())
        };
        Python::attach(gather).map_err(raised)
    }

    fn timeout(&self) -> Option<Duration> {
        Python::attach(|py| self.ranks.bind(py).getattr("timeout").ok()?.extract().ok())
    }

    fn can_send(&self) -> bool {
        self.can_send
    }

    fn send_receive(&self, parts: &[Bytes], to: usize, from: usize) -> Result<Bytes> {
        // Python gets a copy, since a transfer that is interrupted may go on using its memory.
        let join = |mut rest: &mut [u8]| {
            for part in parts {
                let start;
                (start, rest) = rest.split_at_mut(part.len());
                start.copy_from_slice(part);
            }
            Ok(())
        };
        let swap = |py: Python<'_>| {
            let data = PyByteArray::new_with(py, parts.iter().map(Bytes::len).sum(), join)?;
            let received = self.ranks.bind(py).call_method1("send_receive", (data, to, from))?;
            let array = py.import("numpy")?.call_method1("frombuffer", (received, "u1"))?;
            let array = array.cast_into::<PyArray1<u8>>()?.try_readonly()?;
            let received = array.as_slice()?;
            Ok(Pool::shared().take(received.len()).map(|mut buffer| {
                buffer.copy_from_slice(received);
                buffer.freeze()
            }))
        };
        Python::attach(swap).map_err(raised)?
    }
}
