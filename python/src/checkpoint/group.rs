//! The ranks of a `torch.distributed` job, as a checkpointer's group.

use pyo3::{prelude::*, pybacked::PyBackedBytes, types::PyBytes};
use shardmill_ckpt::{Group, Solo};
use shardmill_store::Result;

use crate::call::raised;

struct Ranks {
    rank: usize,
    size: usize,
    ranks: Py<PyAny>,
}

/// The group for what `shardmill._checkpoint.cpu_group` gives.
pub(crate) fn group(ranks: Option<Py<PyAny>>) -> PyResult<Box<dyn Group>> {
    let Some(ranks) = ranks else { return Ok(Box::new(Solo)) };
    let number = |name| Python::attach(|py| ranks.bind(py).getattr(name)?.extract());
    Ok(Box::new(Ranks { rank: number("rank")?, size: number("size")?, ranks }))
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
}
