//! `--no-weights`: answers a job's requests to the Hugging Face Hub, and leaves the weights out.
//!
//! The job's own network stays closed. The probe hands each request to the [`Service`], which asks the Hub and
//! keeps the answer in memfit's cache. A file of weights comes back hollow: a sparse file in scratch space that
//! has its real size, its header and its small tensors.

mod cache;
mod client;
mod hollow;
mod hub;
mod network;
mod safetensors;
mod service;
mod torch_archive;

use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::Duration;

pub use service::Service;

#[derive(Debug, thiserror::Error)]
enum Error {
    /// No reply began. Trying again may help, as with the next.
    #[error("{0}")]
    Silent(String),
    #[error("{0}")]
    Interrupted(String),
    /// With the time to wait, if the Hub gave it.
    #[error("the Hub answered 429, too many requests; wait five minutes, or set HF_TOKEN for a higher limit")]
    Limited(Option<Duration>),
    #[error("the Hub answered {0}")]
    Refused(u16),
    #[error("{0}")]
    Unusable(String),
    #[error("memfit could not use its scratch folder ({0})")]
    Scratch(#[from] std::io::Error),
}

type Result<T> = std::result::Result<T, Error>;

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
