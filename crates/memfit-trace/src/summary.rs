//! The figures that sum up a run. Their field names are keys of the JSON contract.

use serde::{Deserialize, Serialize};

/// Something that an answer could not see.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Caveat {
    pub code: String,
    pub message: String,
}

impl Caveat {
    pub fn new(code: impl Into<String>, message: impl Into<String>) -> Self {
        Self { code: code.into(), message: message.into() }
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Peaks {
    /// What tensors asked for.
    pub peak_requested_bytes: u64,
    /// The same, rounded as PyTorch counts it.
    pub peak_allocated_bytes: u64,
    /// What the allocator took from the card.
    pub peak_reserved_bytes: u64,
}

/// How much of the job a run saw.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Coverage {
    pub optimizer_steps: u64,
    pub saw_evaluation: bool,
    /// The job ran to its end with nothing cut short.
    pub completed: bool,
}
