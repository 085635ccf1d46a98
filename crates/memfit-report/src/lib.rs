//! Answers as plain structs, and their rendering as text and JSON.

pub mod fit;
pub mod gpus;
mod json;
pub mod text;

pub use json::{ErrorReport, to_json};
