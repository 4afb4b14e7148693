//! The native half of `shardmill.Dataset`.

use std::num::NonZero;

use numpy::PyArray1;
use pyo3::prelude::*;
use shardmill_shards::Tokens;

use crate::call::call;

#[pyclass(frozen, module = "shardmill._native")]
pub(crate) struct Dataset(shardmill_shards::Dataset);

#[pymethods]
impl Dataset {
    #[new]
    fn new(py: Python<'_>, location: &str, version: Option<u64>) -> PyResult<Self> {
        let open = || shardmill_shards::Dataset::open_in(shardmill_store::open(location)?, version);
        call(py, open).map(Self)
    }

    #[getter]
    fn version(&self) -> u64 {
        self.0.version()
    }

    #[getter]
    fn documents(&self) -> u64 {
        self.0.manifest().documents
    }

    #[getter]
    fn tokens(&self) -> u64 {
        self.0.manifest().tokens
    }

    #[getter]
    fn content_hash(&self) -> String {
        self.0.manifest().content_hash.to_string()
    }

    #[getter]
    fn vocab_size(&self) -> u64 {
        self.0.manifest().tokenizer.vocab_size
    }

    #[getter]
    fn eos_id(&self) -> Option<u32> {
        self.0.manifest().tokenizer.eos
    }

    fn document<'py>(&self, py: Python<'py>, number: u64) -> PyResult<Bound<'py, PyArray1<i64>>> {
        Ok(array(py, &call(py, || self.0.document(number))?))
    }

    fn documents_from<'py>(
        &self,
        py: Python<'py>,
        first: u64,
    ) -> PyResult<Vec<Bound<'py, PyArray1<i64>>>> {
        let documents = call(py, || self.0.documents(first, NonZero::<u64>::MAX))?;
        Ok(documents.iter().map(|tokens| array(py, tokens)).collect())
    }

    fn origin(&self, py: Python<'_>, number: u64) -> PyResult<Vec<(String, u64, Option<String>)>> {
        let origins = call(py, || self.0.provenance(number..number.saturating_add(1)))?;
        Ok(origins.into_iter().map(|found| (found.file.to_string(), found.row, found.id)).collect())
    }

    #[getter]
    fn field_names(&self) -> Vec<String> {
        self.0.manifest().fields.clone()
    }

    /// The name and the JSON of each kept field that a document has.
    fn fields(&self, py: Python<'_>, number: u64) -> PyResult<Vec<(String, String)>> {
        let origins = call(py, || self.0.provenance(number..number.saturating_add(1)))?;
        let fields = origins.into_iter().flat_map(|origin| origin.fields);
        Ok(fields.map(|(name, value)| (name.to_string(), value)).collect())
    }

    fn decode(&self, py: Python<'_>, ids: Vec<u32>) -> PyResult<String> {
        call(py, || self.0.decode(&ids))
    }
}

fn array<'py>(py: Python<'py>, tokens: &Tokens) -> Bound<'py, PyArray1<i64>> {
    let mut ids = vec![0; tokens.len()];
    tokens.widen(0, &mut ids);
    PyArray1::from_vec(py, ids)
}
