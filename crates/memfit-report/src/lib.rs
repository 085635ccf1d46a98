//! Answers as plain structs, and their rendering as text and JSON.

pub mod advice;
pub mod cards;
pub mod explain;
pub mod fit;
pub mod gpus;
mod json;
pub mod pool;
pub mod run;
pub mod text;
pub mod top;

pub use json::{ErrorReport, to_json};
