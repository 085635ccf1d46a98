//! Renders plain answers as text, JSON and HTML.

#[cfg(feature = "commands")]
mod commands;
pub mod explain;
mod first_line;
mod json;
pub mod text;

#[cfg(feature = "commands")]
pub use commands::{GpusReport, Text, headline, job_table, row_in_words};
pub use json::{judged_to_json, to_json};
