//! Lends a batch's memory to numpy, without a copy.

use numpy::{
    Element, PyArray1, PyArray2, ToPyArray,
    ndarray::{ArrayView2, aview0},
};
use pyo3::{intern, prelude::*, types::PyDict};
use shardmill_loader::{Array, Batch};

/// The base of a numpy array. When that is dropped, the loader gets the memory back.
#[pyclass(frozen, module = "shardmill._native")]
struct Memory {
    _array: Box<dyn Send + Sync>,
}

/// A batch as a dict of numpy arrays, under its fields' names. Counts have no dimensions.
pub(crate) fn batch_dict(py: Python<'_>, batch: Batch) -> PyResult<Bound<'_, PyDict>> {
    let dict = PyDict::new(py);
    let count = |count: u64| aview0(&(count as i64)).to_pyarray(py);
    dict.set_item(intern!(py, "input_ids"), matrix(py, batch.input_ids)?)?;
    dict.set_item(intern!(py, "targets"), matrix(py, batch.targets)?)?;
    dict.set_item(intern!(py, "loss_tokens"), count(batch.loss_tokens))?;
    dict.set_item(intern!(py, "step"), count(batch.step))?;
    if let Some(positions) = batch.position_ids {
        dict.set_item(intern!(py, "position_ids"), matrix(py, positions)?)?;
    }
    if let Some(segments) = batch.segment_ids {
        dict.set_item(intern!(py, "segment_ids"), matrix(py, segments)?)?;
    }
    if let Some((bounds, longest)) = batch.cu_seqlens.zip(batch.max_seqlen) {
        dict.set_item(intern!(py, "cu_seqlens"), PyArray1::from_vec(py, bounds))?;
        dict.set_item(intern!(py, "max_seqlen"), count(longest))?;
    }
    if let Some(prefix) = batch.prefix_mask {
        dict.set_item(intern!(py, "prefix_mask"), matrix(py, prefix)?)?;
    }
    if let Some((mask, ids)) = batch.attention_mask.zip(batch.decoder_input_ids) {
        dict.set_item(intern!(py, "attention_mask"), matrix(py, mask)?)?;
        dict.set_item(intern!(py, "decoder_input_ids"), matrix(py, ids)?)?;
    }
    Ok(dict)
}

fn matrix<T>(py: Python<'_>, mut array: Array<T>) -> PyResult<Bound<'_, PyArray2<T>>>
where
    T: Element + Copy + 'static,
{
    let (shape, values) = (array.shape(), array.as_mut_ptr());
    let memory = Bound::new(py, Memory { _array: Box::new(array) })?;
    // SAFETY: `values` points to `shape` values on the heap, which moving their owner does not
    // move. `memory` never touches them, and numpy keeps it alive for as long as it uses them.
    Ok(unsafe {
        PyArray2::borrow_from_array(&ArrayView2::from_shape_ptr(shape, values), memory.into_any())
    })
}
