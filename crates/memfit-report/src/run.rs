//! The report of `memfit run`.
