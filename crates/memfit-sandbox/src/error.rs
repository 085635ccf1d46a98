//! The ways in which protecting or starting a job can fail.

use std::io;
use std::path::PathBuf;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("command not found: {0}; check its spelling and PATH")]
    CommandNotFound(String),
    #[error("cannot run {command}: {reason}; check that it is an executable program")]
    CannotExecute { command: String, reason: String },
    #[error(
        "this system cannot protect your files from a dry run ({0}); \
         pass --unprotected to run anyway, preferably on a copy of your work"
    )]
    NoProtection(String),
    #[error(
        "this system cannot close the network, so a dry run could upload its junk results; \
         pass --allow-network to run with it open"
    )]
    OpenNetwork,
    #[error(
        "the disk that holds {} is full, and a dry run keeps the job's writes there; \
         free some space, or set TMPDIR to a folder with more room",
        .0.display()
    )]
    DiskFull(PathBuf),
    #[error("cannot create a scratch folder: {0}; set TMPDIR to a writable folder")]
    Scratch(#[source] io::Error),
    #[error("cannot protect the job, so it was not started: {0}")]
    Setup(String),
    #[error("lost the process that supervises the job: {0}; run the command again")]
    Supervisor(#[from] io::Error),
}

pub fn is_out_of_space(error: &io::Error) -> bool {
    matches!(error.kind(), io::ErrorKind::StorageFull | io::ErrorKind::QuotaExceeded)
}

/// Adds what was being attempted to an operating system error.
pub(crate) trait Context<T> {
    fn context(self, attempt: impl std::fmt::Display) -> io::Result<T>;
}

impl<T, E: Into<io::Error>> Context<T> for Result<T, E> {
    fn context(self, attempt: impl std::fmt::Display) -> io::Result<T> {
        self.map_err(|error| {
            let error = error.into();
            io::Error::new(error.kind(), format!("{attempt}: {error}"))
        })
    }
}
