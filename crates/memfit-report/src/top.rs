//! The view of `memfit top`.
