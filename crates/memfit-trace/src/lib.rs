//! What a run recorded, as plain data.

mod summary;
mod workload;

pub use summary::{Caveat, Coverage, Peaks};
pub use workload::{Request, TieBreak, Workload};
