//! `shardmill._native`: the crates, as the typed package in `python/shardmill` calls them.

mod call;
mod checkpoint;
mod command;
mod convert;
mod dataset;
mod device;
mod ingest;
mod loader;
mod loader_batch;
mod location;
mod ray;
mod run;
mod signals;
mod stacks;
mod train;

use pyo3::prelude::*;

#[pymodule]
fn _native(module: &Bound<'_, PyModule>) -> PyResult<()> {
    call::queue_logs();
    module.add("__version__", env!("CARGO_PKG_VERSION"))?;
    module.add_function(wrap_pyfunction!(call::for_stderr, module)?)?;
    module.add_function(wrap_pyfunction!(location::is_supported, module)?)?;
    module.add_function(wrap_pyfunction!(location::local_path, module)?)?;
    module.add_function(wrap_pyfunction!(command::run_command, module)?)?;
    module.add_function(wrap_pyfunction!(ray::run_ingest_task, module)?)?;
    module.add_class::<checkpoint::Checkpointer>()?;
    module.add_class::<checkpoint::Hold>()?;
    module.add_class::<checkpoint::Approval>()?;
    module.add_class::<checkpoint::Saving>()?;
    module.add_class::<checkpoint::Snapshot>()?;
    module.add_class::<checkpoint::Stored>()?;
    convert::register(module)?;
    module.add_class::<dataset::Dataset>()?;
    module.add_function(wrap_pyfunction!(ingest::ingest, module)?)?;
    device::register(module)?;
    module.add_class::<loader::Loader>()?;
    module.add_class::<run::Run>()?;
    module.add_function(wrap_pyfunction!(run::request_stop, module)?)?;
    module.add_function(wrap_pyfunction!(signals::notice_signal, module)?)?;
    module.add_function(wrap_pyfunction!(checkpoint::job_interface, module)?)?;
    Ok(())
}
