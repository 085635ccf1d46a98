//! A model of PyTorch's CUDA caching allocator, with and without expandable segments.

use std::collections::{BTreeMap, BTreeSet};

use memfit_device::MIB;
use memfit_trace::TieBreak;

const ROUNDING: u64 = 512;
const LARGEST_SMALL_REQUEST: u64 = MIB;
const SMALL_SEGMENT: u64 = 2 * MIB;
const MEDIUM_SEGMENT: u64 = 20 * MIB;
const SMALLEST_REQUEST_WITH_OWN_SEGMENT: u64 = 10 * MIB;
/// The address range of one expandable segment, which only has to be out of reach.
const EXPANDABLE_RANGE: u64 = 1 << 52;

/// Each stream has a pool for small requests and one for large.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
struct Pool {
    stream: u64,
    small: bool,
}

impl Pool {
    /// The unit in which an expandable segment is backed.
    fn page(self) -> u64 {
        if self.small { SMALL_SEGMENT } else { MEDIUM_SEGMENT }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum State {
    Live,
    Free,
    Unmapped,
}

#[derive(Clone, Copy, Debug)]
struct Block {
    address: u64,
    size: u64,
    state: State,
    pool: Pool,
    /// The segment's number, by age, and its first address.
    segment: (u64, u64),
}

impl Block {
    fn end(&self) -> u64 {
        self.address + self.size
    }
}

#[derive(Debug)]
pub struct CachingAllocator {
    expandable: bool,
    tie_break: TieBreak,
    capacity: u64,
    blocks: BTreeMap<u64, Block>,
    /// Pool, size, tie-break rank and address: the order of the best-fit search.
    free: BTreeSet<(Pool, u64, u64, u64)>,
    unmapped: BTreeSet<(Pool, u64)>,
    segments_made: u64,
    /// Invented addresses fall, as the driver's mostly do.
    lowest_address: u64,
    reserved: u64,
    peak_reserved: u64,
}

impl CachingAllocator {
    pub fn new(expandable: bool, tie_break: TieBreak, capacity: u64) -> Self {
        Self {
            expandable,
            tie_break,
            capacity,
            blocks: BTreeMap::new(),
            free: BTreeSet::new(),
            unmapped: BTreeSet::new(),
            segments_made: 0,
            lowest_address: u64::MAX,
            reserved: 0,
            peak_reserved: 0,
        }
    }

    pub fn peak_reserved_bytes(&self) -> u64 {
        self.peak_reserved
    }

    /// The new block's address, or `None` where PyTorch would run out of memory.
    pub fn allocate(&mut self, bytes: u64, stream: u64) -> Option<u64> {
        let size = bytes.max(1).checked_next_multiple_of(ROUNDING).filter(|size| *size < EXPANDABLE_RANGE)?;
        let pool = Pool { stream, small: size <= LARGEST_SMALL_REQUEST };
        let address = self.best_fit(pool, size).or_else(|| self.grow(pool, size)).or_else(|| {
            self.release_cache();
            self.grow(pool, size)
        })?;
        let mut block = self.take(address)?;
        let rest = block.size - size;
        let splits =
            if pool.small || self.expandable { rest >= ROUNDING } else { rest > LARGEST_SMALL_REQUEST };
        if splits {
            self.put(Block { address: address + size, size: rest, ..block });
            block.size = size;
        }
        self.put(Block { state: State::Live, ..block });
        Some(address)
    }

    pub fn free(&mut self, address: u64) {
        if let Some(block) = self.take(address) {
            self.put_merged(Block { state: State::Free, ..block });
        }
    }

    /// Gives back wholly free segments, or the whole pages inside free blocks.
    pub fn release_cache(&mut self) {
        let free: Vec<Block> = self.free.iter().map(|(.., address)| self.blocks[address]).collect();
        for block in free {
            if self.expandable {
                self.unmap_pages_within(block);
            } else if block.address == block.segment.1 && self.after(&block).is_none() {
                self.take(block.address);
                self.reserved -= block.size;
            }
        }
    }

    fn best_fit(&self, pool: Pool, size: u64) -> Option<u64> {
        let mut fitting = (self.free.range((pool, size, 0, 0)..))
            .take_while(|(other, ..)| *other == pool)
            .map(|(.., address)| &self.blocks[address]);
        let mut best = fitting.next()?;
        if self.expandable {
            // A block that can grow into unmapped space counts as that large, so it is used last.
            let reach = |block: &Block| {
                block.size
                    + self
                        .after(block)
                        .filter(|next| next.state == State::Unmapped)
                        .map_or(0, |next| next.size)
            };
            for next in fitting {
                if reach(next) >= reach(best) {
                    break;
                }
                best = next;
            }
        }
        Some(best.address)
    }

    /// Takes memory from the card, and returns a free block of at least `size`.
    fn grow(&mut self, pool: Pool, size: u64) -> Option<u64> {
        if self.expandable {
            return self.map_pages(pool, size);
        }
        let segment_size = match size {
            _ if pool.small => SMALL_SEGMENT,
            ..SMALLEST_REQUEST_WITH_OWN_SEGMENT => MEDIUM_SEGMENT,
            _ => size.next_multiple_of(2 * MIB),
        };
        self.reserve(segment_size)?;
        self.new_segment(pool, segment_size, State::Free)
    }

    fn new_segment(&mut self, pool: Pool, size: u64, state: State) -> Option<u64> {
        self.lowest_address = self.lowest_address.checked_sub(size)?;
        self.segments_made += 1;
        let address = self.lowest_address;
        self.put(Block { address, size, state, pool, segment: (self.segments_made, address) });
        Some(address)
    }

    fn reserve(&mut self, bytes: u64) -> Option<()> {
        self.reserved = self.reserved.checked_add(bytes).filter(|total| *total <= self.capacity)?;
        self.peak_reserved = self.peak_reserved.max(self.reserved);
        Some(())
    }

    /// Goes to the lowest place where free and unmapped space are long enough, and maps what is missing.
    fn map_pages(&mut self, pool: Pool, size: u64) -> Option<u64> {
        let start = match self.lowest_gap(pool, size) {
            Some(start) => start,
            None => self.new_segment(pool, EXPANDABLE_RANGE, State::Unmapped)?,
        };
        loop {
            let first = self.blocks[&start];
            let (gap, missing) = match first.state {
                State::Free if first.size >= size => return Some(start),
                State::Free => (*self.after(&first)?, size - first.size),
                _ => (first, size),
            };
            let mapped = missing.next_multiple_of(pool.page()).min(gap.size);
            self.reserve(mapped)?;
            self.change_state(gap, gap.address, gap.address + mapped, State::Free);
        }
    }

    fn lowest_gap(&self, pool: Pool, size: u64) -> Option<u64> {
        self.unmapped.range((pool, 0)..=(pool, u64::MAX)).find_map(|(_, address)| {
            let gap = &self.blocks[address];
            let first = self.before(gap).filter(|block| block.state == State::Free).unwrap_or(gap);
            std::iter::successors(Some(first), |block| self.after(block))
                .take_while(|block| block.state != State::Live)
                .any(|block| block.end() - first.address >= size)
                .then_some(first.address)
        })
    }

    fn unmap_pages_within(&mut self, block: Block) {
        let (base, page) = (block.segment.1, block.pool.page());
        let start = (block.address - base).next_multiple_of(page);
        let end = (block.end() - base) / page * page;
        if start < end {
            self.reserved -= end - start;
            self.change_state(block, base + start, base + end, State::Unmapped);
        }
    }

    /// Gives the part of `block` from `start` to `end` another state.
    fn change_state(&mut self, block: Block, start: u64, end: u64, state: State) {
        self.take(block.address);
        for (from, to) in [(block.address, start), (end, block.end())] {
            if from < to {
                self.put(Block { address: from, size: to - from, ..block });
            }
        }
        self.put_merged(Block { address: start, size: end - start, state, ..block });
    }

    fn before(&self, block: &Block) -> Option<&Block> {
        let (_, previous) = self.blocks.range(..block.address).next_back()?;
        (previous.segment == block.segment).then_some(previous)
    }

    fn after(&self, block: &Block) -> Option<&Block> {
        self.blocks.get(&block.end()).filter(|next| next.segment == block.segment)
    }

    fn put_merged(&mut self, mut block: Block) {
        for neighbour in [self.before(&block).copied(), self.after(&block).copied()].into_iter().flatten() {
            if neighbour.state == block.state {
                self.take(neighbour.address);
                block.address = block.address.min(neighbour.address);
                block.size += neighbour.size;
            }
        }
        self.put(block);
    }

    fn free_key(&self, block: &Block) -> (Pool, u64, u64, u64) {
        let rank = if self.tie_break == TieBreak::OldestSegment { block.segment.0 } else { 0 };
        (block.pool, block.size, rank, block.address)
    }

    fn put(&mut self, block: Block) {
        match block.state {
            State::Free => self.free.insert(self.free_key(&block)),
            State::Unmapped => self.unmapped.insert((block.pool, block.address)),
            State::Live => false,
        };
        self.blocks.insert(block.address, block);
    }

    fn take(&mut self, address: u64) -> Option<Block> {
        let block = self.blocks.remove(&address)?;
        match block.state {
            State::Free => self.free.remove(&self.free_key(&block)),
            State::Unmapped => self.unmapped.remove(&(block.pool, address)),
            State::Live => false,
        };
        Some(block)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn allocator(expandable: bool, capacity_mib: u64) -> CachingAllocator {
        CachingAllocator::new(expandable, TieBreak::LowestAddress, capacity_mib * MIB)
    }

    #[test]
    fn segments_come_in_three_sizes() {
        for (request, segment) in
            [(1, 2 * MIB), (MIB + 1, 20 * MIB), (10 * MIB, 10 * MIB), (11 * MIB, 12 * MIB)]
        {
            let mut allocator = allocator(false, 100);
            allocator.allocate(request, 0).unwrap();
            assert_eq!(allocator.peak_reserved_bytes(), segment);
        }
    }

    #[test]
    fn a_live_block_pins_its_segment_but_only_its_own_pages() {
        for (expandable, fits) in [(false, false), (true, true)] {
            let mut allocator = allocator(expandable, 160);
            let large = allocator.allocate(100 * MIB, 0).unwrap();
            allocator.free(large);
            allocator.allocate(10 * MIB, 0).unwrap();
            assert_eq!(allocator.allocate(120 * MIB, 0).is_some(), fits);
        }
    }

    #[test]
    fn a_full_card_releases_the_cache_of_other_streams() {
        for expandable in [false, true] {
            let mut allocator = allocator(expandable, 100);
            let block = allocator.allocate(80 * MIB, 1).unwrap();
            assert_eq!(allocator.allocate(80 * MIB, 2), None);
            allocator.free(block);
            assert!(allocator.allocate(80 * MIB, 2).is_some());
        }
    }
}
