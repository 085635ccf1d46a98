//! Finds and diagnoses an out-of-memory message in a log.
