//! Runs a job for real, within its share of each card.

mod bypass;
mod error;
mod frameworks;
mod library;
mod process;
mod share;

pub use error::RunError;
pub use process::{HeldSignals, Job};
pub use share::{Booking, CardShare, Request};
