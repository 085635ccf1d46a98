//! Distributed jobs, of which one rank runs at a time.

use memfit_trace::Caveat;
use serde::Deserialize;

/// The code of the caveat on memory that a rank put on another's card.
pub const WRONG_DEVICE: &str = "wrong-device";
pub(crate) const RANK_VARIABLE: &str = "MEMFIT_PROBE_RANK";

/// The shape of a distributed job, as its launcher gave it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
pub struct Ranks {
    pub world_size: u32,
    pub ranks_per_node: u32,
}

/// The rank that a run stood for, and the device that is its own.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
pub struct Rank {
    pub rank: u32,
    pub device: u32,
}

impl Rank {
    /// `peak_bytes` is what the run took of each device.
    pub(crate) fn caveat_on_other_cards(self, peak_bytes: &[u64]) -> Option<Caveat> {
        let (device, bytes) =
            (0..).zip(peak_bytes).find(|(device, bytes)| *device != self.device && **bytes > 0)?;
        let message = format!(
            "Rank {} put {} on cuda:{device}, which is another rank's card, and a CUDA context with it. If every rank \
             does, that card needs far more than this answer allows. `memfit explain` names the line.",
            self.rank,
            memfit_device::Size(*bytes)
        );
        Some(Caveat::new(WRONG_DEVICE, message))
    }
}
