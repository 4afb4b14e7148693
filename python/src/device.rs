//! The native half of `shardmill._cuda`.

use numpy::{ToPyArray, ndarray::aview0};
use pyo3::{
    intern,
    prelude::*,
    types::{PyDict, PyTuple},
};
use pythonize::pythonize;
use shardmill_gpu::{Device, Path, Route, Stream};
use shardmill_loader::{DeviceBatch, Fed};

use crate::{
    call::{call, exception},
    loader_batch::batch_dict,
};

pub(crate) fn register(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add_function(wrap_pyfunction!(checkpoint_route, module)?)?;
    module.add_function(wrap_pyfunction!(prepare_checkpoints, module)?)?;
    module.add_class::<Feed>()?;
    module.add_class::<Staged>()
}

/// Sets a device up for saves and loads, also after a failure, and says how they will copy.
#[pyfunction]
fn prepare_checkpoints(py: Python<'_>, ordinal: u32) -> PyResult<Bound<'_, PyAny>> {
    route(py, ordinal, Device::prepare_checkpoints)
}

/// How saves and loads have last copied on a device.
#[pyfunction]
fn checkpoint_route(py: Python<'_>, ordinal: u32) -> PyResult<Bound<'_, PyAny>> {
    route(py, ordinal, Device::checkpoint_route)
}

fn route(py: Python<'_>, ordinal: u32, find: fn(Device) -> Route) -> PyResult<Bound<'_, PyAny>> {
    let plain = |error| Route::new(Path::Plain, error);
    let route = call(py, || Ok(Device::get(ordinal).map_or_else(plain, find)))?;
    Ok(pythonize(py, &route)?)
}

#[pyclass(frozen, module = "shardmill._native")]
pub(crate) struct Feed(pub shardmill_loader::Feed);

#[pymethods]
impl Feed {
    #[new]
    fn new(py: Python<'_>, ordinal: u32) -> PyResult<Self> {
        call(py, || shardmill_loader::Feed::new(Device::get(ordinal)?)).map(Self)
    }

    fn route<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyAny>> {
        Ok(pythonize(py, &self.0.route())?)
    }
}

impl Feed {
    /// A `Staged`, or a dict of numpy arrays.
    pub(crate) fn object<'py>(&self, py: Python<'py>, fed: Fed) -> PyResult<Bound<'py, PyAny>> {
        Ok(match fed {
            Fed::Device(batch) => Bound::new(py, Staged(self.0.device(), batch))?.into_any(),
            Fed::Host(batch) => batch_dict(py, *batch)?.into_any(),
        })
    }
}

#[pyclass(module = "shardmill._native")]
struct Staged(Device, Box<DeviceBatch>);

#[pymethods]
impl Staged {
    /// The name, the dtype and the shape of each array on the device.
    fn arrays<'py>(&self, py: Python<'py>) -> PyResult<Vec<(&str, &str, Bound<'py, PyTuple>)>> {
        self.1.arrays().iter().map(|a| Ok((a.name, a.dtype, PyTuple::new(py, &a.shape)?))).collect()
    }

    /// The counts and boundaries that the host knows, as numpy arrays.
    fn counts<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyDict>> {
        let (dict, count) = (PyDict::new(py), |count: u64| aview0(&(count as i64)).to_pyarray(py));
        dict.set_item(intern!(py, "step"), count(self.1.step))?;
        dict.set_item(intern!(py, "loss_tokens"), count(self.1.loss_tokens))?;
        if let Some((bounds, longest)) = self.1.cu_seqlens.as_ref().zip(self.1.max_seqlen) {
            dict.set_item(intern!(py, "cu_seqlens"), bounds.to_pyarray(py))?;
            dict.set_item(intern!(py, "max_seqlen"), count(longest))?;
        }
        Ok(dict)
    }

    /// This only queues work, and giving up the GIL could cost far more than that does.
    fn copy_to(&mut self, py: Python<'_>, stream: usize, addresses: Vec<u64>) -> PyResult<()> {
        // SAFETY: the package gives a stream of this device, and tensors that it has just made on
        // that stream with the arrays' dtypes and shapes.
        let queued = unsafe { self.1.copy_to(&Stream::borrowed(self.0, stream), &addresses) };
        queued.map_err(|error| exception(py, &error))
    }

    fn read(&mut self, py: Python<'_>) -> PyResult<Vec<Vec<u8>>> {
        call(py, || self.1.read())
    }
}
