//! Pure functions over what a run recorded.

pub mod caching;
mod capacity;
pub mod explain;
pub mod search;

pub use capacity::smallest_capacity;
