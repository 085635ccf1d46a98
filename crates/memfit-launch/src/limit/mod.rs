//! Starts a job for real, under the limit library.
