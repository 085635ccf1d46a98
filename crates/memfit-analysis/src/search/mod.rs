//! The search for the largest batch.
//!
//! **Short trials propose, and only a whole trial at the answer's own size accepts.** The [`Driver`] holds that rule,
//! and asks a [`Runner`] for each trial. It takes one result at a time, so its answer does not depend on what a
//! runner starts ahead of time.
//!
//! Forecasts only choose the trials. The answer is always a size that was run and fitted, with the next size run
//! and out of memory. After several trials a failure within 1% will do, and after many or long ones, within 3%.

mod align;
mod allocator;
mod bracket;
mod candidates;
mod driver;
mod forecast;
pub mod in_process;
pub mod plan;
mod runner;

pub use allocator::Allocator;
pub use candidates::{Candidates, LARGEST_BATCH};
pub use driver::{Driver, Tried};
pub use runner::{Ending, Outcome, Runner, Seen, Trial};

#[cfg(test)]
mod tests;
