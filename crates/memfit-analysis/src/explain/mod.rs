//! Where a trace's memory goes, and what to change.

mod explanation;

pub use explanation::*;
