//! `memfit._core`: the thin binding between the Python API and the Rust crates.

mod batching;
mod search;
mod watch;

#[pyo3::pymodule(name = "_core")]
mod binding {
    use pyo3::exceptions::PyValueError;
    use pyo3::prelude::*;

    #[pymodule_export]
    use crate::batching::token_batches;
    #[pymodule_export]
    use crate::search::{History, Search};
    #[pymodule_export]
    use crate::watch::Recording;

    #[pymodule_export]
    const VERSION: &str = env!("CARGO_PKG_VERSION");

    #[pyfunction]
    fn parse_size(text: &str) -> PyResult<u64> {
        memfit_device::parse_size(text).map_err(|error| PyValueError::new_err(error.to_string()))
    }

    #[pyfunction]
    fn format_size(bytes: u64) -> String {
        memfit_device::Size(bytes).to_string()
    }
}
