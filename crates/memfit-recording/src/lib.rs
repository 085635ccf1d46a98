//! Turns what the probe recorded into a trace.

use std::path::{Path, PathBuf};

use memfit_trace::Trace;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("no process of the job left a recording in {0}")]
    Missing(PathBuf),
}

/// Reads the recording in a run's folder.
pub fn read(folder: &Path) -> Result<Trace, Error> {
    Err(Error::Missing(folder.to_owned()))
}
