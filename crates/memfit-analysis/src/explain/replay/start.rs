//! The allocator's blocks before the first event of a trace that begins mid-run.

use std::collections::{BTreeMap, HashMap};

use memfit_trace::{DeviceTrace, Event, Segment, SegmentAction};

use crate::caching::{BlockId, CachingAllocator, EXPANDABLE_RANGE, LARGEST_SMALL_REQUEST, PoolKey, State};
use crate::explain::lifetimes::Lifetimes;

/// A segment, or a whole expandable range, tiled with blocks.
struct Tiling {
    pool: PoolKey,
    parts: Vec<(u64, u64, State)>,
    /// The allocation in each live part.
    tenants: Vec<usize>,
}

impl Tiling {
    /// Fills up to an address. `None` if that lies behind.
    fn fill(&mut self, from: u64, to: u64, state: State) -> Option<()> {
        let size = to.checked_sub(from)?;
        if size > 0 {
            self.parts.push((from, size, state));
        }
        Some(())
    }
}

pub(super) struct Start(Vec<Tiling>);

impl Start {
    /// `None` if the early blocks overlap or lie outside the segments. Corrects their sizes in `block_bytes`.
    pub fn find(lifetimes: &Lifetimes, expandable: bool, block_bytes: &mut [u64]) -> Option<Self> {
        let device = lifetimes.device;
        let early: Vec<(u64, usize)> =
            lifetimes.live_at(0).map(|(id, allocation)| (allocation.address, id)).collect();
        let mut unplaced: BTreeMap<u64, usize> = early.iter().copied().collect();
        let apart = device.outline.start.is_sorted_by(|low, high| low.address + low.size <= high.address);
        if unplaced.len() < early.len() || !apart {
            return None;
        }
        let ranges = if expandable {
            expandable_ranges(device)
        } else {
            recover_tails(lifetimes, &unplaced, block_bytes);
            let ordinary = |segment: &Segment| {
                let pool = PoolKey { stream: segment.stream, small: segment.small };
                Range {
                    pool,
                    base: segment.address,
                    stretches: vec![(segment.address, segment.address + segment.size)],
                }
            };
            device.outline.start.iter().map(ordinary).collect()
        };
        let mut tilings = Vec::new();
        for Range { pool, base, stretches } in ranges {
            let mut tiling = Tiling { pool, parts: Vec::new(), tenants: Vec::new() };
            let mut reached = base;
            for (start, end) in stretches {
                tiling.fill(reached, start, State::Unmapped)?;
                reached = start;
                for (address, id) in unplaced.extract_if(start..end, |_, _| true) {
                    tiling.fill(reached, address, State::Free)?;
                    reached = address + block_bytes[id];
                    tiling.fill(address, reached, State::Live)?;
                    tiling.tenants.push(id);
                }
                tiling.fill(reached, end, State::Free)?;
                reached = end;
            }
            if expandable {
                tiling.fill(reached, base + EXPANDABLE_RANGE, State::Unmapped)?;
            }
            tilings.push(tiling);
        }
        // Private pools serve no ordinary request.
        if !expandable {
            for (tiling, _) in
                tilings.iter_mut().zip(&device.outline.start).filter(|(_, segment)| segment.private)
            {
                tiling.pool.stream = u64::MAX;
            }
        }
        unplaced.is_empty().then_some(Self(tilings))
    }

    /// Sets the allocator up, and returns the block of each allocation that has one yet.
    pub fn restore(&self, allocator: &mut CachingAllocator, allocations: usize) -> Vec<Option<BlockId>> {
        let mut blocks = vec![None; allocations];
        for Tiling { pool, parts, tenants } in &self.0 {
            let adopted = allocator.adopt(*pool, parts).into_iter().zip(parts);
            for ((block, _), tenant) in adopted.filter(|(_, (.., state))| *state == State::Live).zip(tenants)
            {
                blocks[*tenant] = Some(block);
            }
        }
        blocks
    }
}

/// A large block keeps a tail of up to 1 MiB, which no event shows. It reaches as far as the next thing known to
/// begin while it lived: another block, or its segment's end.
fn recover_tails(lifetimes: &Lifetimes, early: &BTreeMap<u64, usize>, block_bytes: &mut [u64]) {
    let device = lifetimes.device;
    // From each unsized block's least end, to the allocation and the nearest such limit.
    let mut open: BTreeMap<u64, (usize, u64)> = BTreeMap::new();
    for segment in device.outline.start.iter().filter(|segment| !segment.small) {
        let mut limit = segment.address + segment.size;
        for (&address, &id) in early.range(segment.address..limit).rev() {
            if device.allocations[id].block_bytes == 0 {
                open.insert(address + block_bytes[id], (id, limit));
            }
            limit = address;
        }
    }
    let last_death = open.values().map(|(id, _)| lifetimes.lives[*id].died).max().unwrap_or(0);
    for (_, allocation, life) in lifetimes.iter().filter(|(.., life)| (1..last_death).contains(&life.born)) {
        if let Some((_, (id, limit))) = open.range_mut(..=allocation.address).next_back()
            && life.born < lifetimes.lives[*id].died
        {
            *limit = allocation.address.min(*limit);
        }
    }
    for (end, (id, limit)) in open {
        block_bytes[id] += limit.checked_sub(end).filter(|tail| *tail <= LARGEST_SMALL_REQUEST).unwrap_or(0);
    }
}

struct Range {
    pool: PoolKey,
    base: u64,
    /// The start and end of what is mapped, in order.
    stretches: Vec<(u64, u64)>,
}

fn expandable_ranges(device: &DeviceTrace) -> Vec<Range> {
    if device.outline.start.is_empty() {
        return Vec::new();
    }
    // Pages that were unmapped within the trace do not name their pool. It is that of the nearest known address.
    let mut known: BTreeMap<(u64, u64), bool> = BTreeMap::new();
    known.extend(device.outline.end.iter().map(|segment| ((segment.stream, segment.address), segment.small)));
    let mut maps_by_end = HashMap::new();
    let mut just_mapped = false;
    for event in &device.events {
        match *event {
            Event::Segment(SegmentAction::Map, extent) => {
                let extent = device.extents[extent as usize];
                maps_by_end.insert(extent.address + extent.size, extent.address);
                just_mapped = true;
            }
            Event::Allocate(id) | Event::Free(id) => {
                let allocation = &device.allocations[id as usize];
                if std::mem::take(&mut just_mapped) || allocation.predates {
                    known.insert(
                        (allocation.stream, allocation.address),
                        allocation.bytes <= LARGEST_SMALL_REQUEST,
                    );
                }
            }
            _ => {}
        }
    }
    let mut pools: BTreeMap<PoolKey, Vec<(u64, u64)>> = BTreeMap::new();
    for &Segment { address, size, stream, .. } in &device.outline.start {
        let below = known.range((stream, 0)..(stream, address)).next_back();
        let above = known.range((stream, address)..=(stream, u64::MAX)).next();
        let nearest = below.into_iter().chain(above).min_by_key(|((_, known), _)| known.abs_diff(address));
        let only_small_pages_fit = size % PoolKey { stream, small: false }.page() != 0;
        let small = only_small_pages_fit || nearest.is_some_and(|(_, small)| *small);
        let stretches = pools.entry(PoolKey { stream, small }).or_default();
        match stretches.last_mut() {
            Some((_, end)) if *end == address => *end += size,
            _ => stretches.push((address, address + size)),
        }
    }
    let range = |(pool, stretches): (PoolKey, Vec<(u64, u64)>)| {
        // The front of a range may be unmapped at first. Later maps that join up with it show where it begins.
        let mut base = stretches[0].0;
        while let Some(lower) = maps_by_end.remove(&base) {
            base = lower;
        }
        Range { pool, base, stretches }
    };
    pools.into_iter().map(range).collect()
}
