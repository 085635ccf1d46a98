//! Plays a workload through the model of PyTorch's allocator on a card of a given size.

use memfit_device::MIB;
use memfit_trace::{Request, Workload};

use crate::caching::CachingAllocator;

/// The peak reserved, or `None` if the card runs out. `size` may change each allocation, given its number.
pub(crate) fn play(workload: &Workload, capacity: u64, size: impl Fn(usize, u64) -> u64) -> Option<u64> {
    let mut allocator = CachingAllocator::new(workload.expandable, workload.tie_break, capacity);
    let mut addresses = Vec::new();
    for request in &workload.requests {
        match *request {
            Request::Allocate { bytes, stream } => {
                addresses.push(allocator.allocate(size(addresses.len(), bytes), stream)?);
            }
            Request::Free { allocation } => allocator.free(*addresses.get(allocation)?),
            Request::ReleaseCache => allocator.release_cache(),
        }
    }
    Some(allocator.peak_reserved_bytes())
}

/// About the least memory in which the workload runs. That is below its usual reserved peak,
/// since a full card makes the allocator release its cache.
pub fn smallest_capacity(workload: &Workload) -> u64 {
    const PAGE: u64 = 2 * MIB;
    let peak_within = |capacity| play(workload, capacity, |_, bytes| bytes);
    let (mut failing, mut fitting) = (0, peak_within(u64::MAX).unwrap_or(u64::MAX) / PAGE);
    while fitting - failing > 1 {
        let middle = failing.midpoint(fitting);
        if peak_within(middle * PAGE).is_some() { fitting = middle } else { failing = middle }
    }
    fitting * PAGE
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn cache_that_can_be_released_is_not_needed() {
        let allocate = |mib: u64| Request::Allocate { bytes: mib * MIB, stream: 0 };
        let requests = vec![allocate(100), Request::Free { allocation: 0 }, allocate(150)];
        let workload = Workload { requests, ..Workload::default() };
        assert_eq!(play(&workload, u64::MAX, |_, bytes| bytes), Some(250 * MIB));
        assert_eq!(smallest_capacity(&workload), 150 * MIB);
    }
}
