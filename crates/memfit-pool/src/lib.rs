#![doc = include_str!("../README.md")]
#![deny(unsafe_code)]
#![warn(missing_docs)]

#[cfg(not(all(target_os = "linux", target_pointer_width = "64")))]
compile_error!("memfit-pool needs 64-bit Linux");

mod allocator;
mod backing;
mod error;
mod pages;
mod placement;
mod pool;
#[cfg(test)]
mod tests;
mod values;

pub use error::{Error, OutOfMemory, Shortage};
pub use pool::{Locked, Pool};
pub use values::{Block, Limit, Stats, Stream};
