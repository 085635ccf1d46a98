//! The answer of `memfit explain`.
