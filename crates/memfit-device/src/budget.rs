//! How much of a card a job may use.

use serde::Serialize;

/// The terms of `memory × fraction − overhead`.
#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
pub struct Budget {
    /// The card's total, or what is free on a local card.
    pub memory_bytes: u64,
    pub fraction: f64,
    /// The allowance for the CUDA context and libraries.
    pub overhead_bytes: u64,
}

impl Budget {
    pub fn bytes(&self) -> u64 {
        ((self.memory_bytes as f64 * self.fraction) as u64).saturating_sub(self.overhead_bytes)
    }

    /// For what a run turns out to keep outside its allocator.
    #[must_use]
    pub fn with_more_overhead(self, bytes: u64) -> Self {
        Self { overhead_bytes: self.overhead_bytes.saturating_add(bytes), ..self }
    }

    /// The same card with no margin.
    #[must_use]
    pub fn whole_card(self) -> Self {
        Self { fraction: 1.0, ..self }
    }
}
