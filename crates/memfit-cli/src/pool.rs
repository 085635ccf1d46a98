//! The flags that put a job on memfit's pool.
