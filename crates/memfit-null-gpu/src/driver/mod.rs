//! The CUDA driver API. All state lives here, and the runtime is a thin layer over it.

pub mod callbacks;
pub mod context;
pub mod copies;
pub mod device;
mod graphs;
pub mod kernels;
mod lookup;
pub mod memory;
mod modules;
pub mod pointers;
mod pools;
pub mod streams;
mod virtual_memory;

/// The CUDA version that the driver claims. It runs any older runtime.
pub const VERSION: u32 = 13020;
