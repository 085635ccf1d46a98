//! Which allocator a job runs on, and so how a workload's need for memory is worked out.

use memfit_device::MIB;
use memfit_trace::{Request, Workload};

use crate::capacity::{play, smallest_capacity};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Allocator {
    /// PyTorch's own for CUDA.
    #[default]
    Caching,
    /// memfit's, on the host or on a card.
    Pool,
}

impl Allocator {
    /// About the least memory in which the workload runs.
    pub fn smallest_capacity(self, workload: &Workload) -> u64 {
        match self {
            Self::Caching => smallest_capacity(workload),
            Self::Pool => pool_bytes(workload, |_, bytes| bytes),
        }
    }

    /// The least need of a run that had `capacity` and reserved `reserved`. `None` unless a replay reserves just what
    /// the run did, and also fits where that need is `fraction` of the room.
    pub fn proved_need(
        self,
        workload: &Workload,
        capacity: u64,
        reserved: u64,
        fraction: f64,
    ) -> Option<u64> {
        let is_faithful = self == Self::Pool || play(workload, capacity, |_, bytes| bytes) == Some(reserved);
        let need = is_faithful.then(|| self.smallest_capacity(workload))?;
        self.fits(workload, (need as f64 / fraction) as u64, |_, bytes| bytes).then_some(need)
    }

    /// `size` may change each allocation, given its number.
    pub(super) fn fits(self, workload: &Workload, capacity: u64, size: impl Fn(usize, u64) -> u64) -> bool {
        match self {
            Self::Caching => play(workload, capacity, size).is_some(),
            Self::Pool => pool_bytes(workload, size) <= capacity,
        }
    }
}

/// Near its limit the pool moves idle pages to where they are needed, so it holds little more than is live.
fn pool_bytes(workload: &Workload, size: impl Fn(usize, u64) -> u64) -> u64 {
    let (mut sizes, mut live, mut peak) = (Vec::new(), 0_u64, 0);
    for request in &workload.requests {
        match *request {
            Request::Allocate { bytes, .. } => {
                let bytes = size(sizes.len(), bytes);
                sizes.push(bytes);
                live = live.saturating_add(bytes);
                peak = peak.max(live);
            }
            Request::Free { allocation } => live = live.saturating_sub(*sizes.get(allocation).unwrap_or(&0)),
            Request::ReleaseCache => {}
        }
    }
    peak.checked_next_multiple_of(2 * MIB).unwrap_or(u64::MAX)
}
