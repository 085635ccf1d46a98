//! The same requests, made of an allocator that starts empty: the fair way to compare allocators.

use std::collections::BTreeMap;

use memfit_pool::{Pool, Stream};
use memfit_trace::{DeviceTrace, Event, TieBreak};

use crate::caching::CachingAllocator;

/// PyTorch makes far fewer. Each costs the pool some tables, so any more share the last.
const MOST_STREAMS: usize = 256;

/// The trace's events, after an allocation for each block that predates them, in the order of their addresses.
fn from_empty(device: &DeviceTrace) -> impl Iterator<Item = Event> {
    let mut early: Vec<u32> =
        (0..).zip(&device.allocations).filter_map(|(id, it)| it.predates.then_some(id)).collect();
    early.sort_by_key(|id| device.allocations[*id as usize].address);
    early.into_iter().map(Event::Allocate).chain(device.events.iter().copied())
}

/// The peak reserved by PyTorch's allocator, or `None` if a card of this capacity runs out.
pub(crate) fn cold_peak(
    device: &DeviceTrace,
    expandable: bool,
    tie_break: TieBreak,
    capacity: u64,
) -> Option<u64> {
    let mut allocator = CachingAllocator::new(expandable, tie_break, capacity);
    let mut blocks = vec![None; device.allocations.len()];
    let mut releasing = false;
    for event in from_empty(device) {
        let was_releasing = std::mem::take(&mut releasing);
        match event {
            Event::Allocate(id) => {
                let allocation = &device.allocations[id as usize];
                blocks[id as usize] = Some(allocator.allocate(allocation.bytes, allocation.stream)?);
            }
            Event::Free(id) => allocator.free(blocks[id as usize]?),
            Event::Segment(action, _) if !action.takes() => {
                releasing = true;
                if !was_releasing {
                    allocator.release_cache();
                }
            }
            _ => {}
        }
    }
    Some(allocator.peak_reserved_bytes())
}

/// The smallest limit in which the requests run through memfit's pool, whose placement does not depend on its limit.
pub(crate) fn pool_bytes(device: &DeviceTrace, card_bytes: u64) -> Option<u64> {
    let pool = Pool::imaginary_card(card_bytes as usize);
    pool.on_leak(|_| ());
    let mut pool = pool.lock();
    let mut streams = BTreeMap::new();
    let mut addresses = vec![0; device.allocations.len()];
    for event in from_empty(device) {
        match event {
            Event::Allocate(id) => {
                let allocation = &device.allocations[id as usize];
                let next = streams.len().min(MOST_STREAMS);
                let stream = Stream(*streams.entry(allocation.stream).or_insert(next));
                addresses[id as usize] = pool.allocate(allocation.bytes as usize, stream, 0).ok()?;
            }
            Event::Free(id) => _ = pool.free(addresses[id as usize]).ok()?,
            _ => {}
        }
    }
    Some(pool.stats().peak_needed_bytes as u64)
}
