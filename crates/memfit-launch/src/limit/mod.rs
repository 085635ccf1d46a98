//! Runs a job for real, within its share of each card.

mod error;
mod process;

pub use error::RunError;
pub use process::{HeldSignals, Job};
