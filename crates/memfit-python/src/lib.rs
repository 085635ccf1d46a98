//! `memfit._core`: the thin binding between the Python API and the Rust crates.

#[pyo3::pymodule(name = "_core")]
mod binding {
    #[pymodule_export]
    const VERSION: &str = env!("CARGO_PKG_VERSION");
}
