//! A buddy allocator for host and CUDA memory.
