//! A model of PyTorch's CUDA caching allocator, with and without expandable segments.

use std::collections::{BTreeMap, VecDeque};

use memfit_device::MIB;
use memfit_trace::{Extent, TieBreak};

const ROUNDING: u64 = 512;
pub(crate) const LARGEST_SMALL_REQUEST: u64 = MIB;
const SMALL_SEGMENT: u64 = 2 * MIB;
const MEDIUM_SEGMENT: u64 = 20 * MIB;
const SMALLEST_REQUEST_WITH_OWN_SEGMENT: u64 = 10 * MIB;
/// The address range of one expandable segment, which only has to be out of reach.
pub(crate) const EXPANDABLE_RANGE: u64 = 1 << 52;

/// The least that a block for this request measures.
pub(crate) fn rounded(bytes: u64) -> u64 {
    bytes.max(1).checked_next_multiple_of(ROUNDING).unwrap_or(u64::MAX)
}

/// Each stream has a pool for small requests and one for large.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct PoolKey {
    pub stream: u64,
    pub small: bool,
}

impl PoolKey {
    pub fn serving(bytes: u64, stream: u64) -> Self {
        Self { stream, small: bytes <= LARGEST_SMALL_REQUEST }
    }

    /// The unit in which an expandable segment is backed.
    pub fn page(self) -> u64 {
        if self.small { SMALL_SEGMENT } else { MEDIUM_SEGMENT }
    }
}

#[derive(Debug)]
struct Pool {
    key: PoolKey,
    /// By size, rank and address: the order of the best-fit search.
    free: BTreeMap<(u64, u32, u64), BlockId>,
    unmapped: BTreeMap<u64, BlockId>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum State {
    Live,
    Free,
    Unmapped,
}

/// A block, from its allocation until it is freed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct BlockId(u32);

#[derive(Clone, Copy, Debug)]
struct Block {
    address: u64,
    size: u64,
    /// Its segment's first address.
    base: u64,
    /// Its segment's age where that breaks ties, and otherwise 0.
    rank: u32,
    pool: u32,
    state: State,
    /// Its neighbours within the segment.
    previous: Option<BlockId>,
    next: Option<BlockId>,
}

impl Block {
    fn end(&self) -> u64 {
        self.address + self.size
    }

    fn is_whole_segment(&self) -> bool {
        self.previous.is_none() && self.next.is_none()
    }
}

/// Where new memory comes from.
#[derive(Debug)]
enum Card {
    /// Invented addresses fall, as the driver's mostly do.
    Imaginary { capacity: u64, lowest_address: u64 },
    /// It grants just what a recording shows it granting next.
    Recorded(VecDeque<Extent>),
}

#[derive(Debug)]
pub struct CachingAllocator {
    expandable: bool,
    tie_break: TieBreak,
    card: Card,
    pools: Vec<Pool>,
    pool_numbers: BTreeMap<PoolKey, u32>,
    blocks: Vec<Block>,
    spare_blocks: Vec<BlockId>,
    segments_made: u32,
    reserved: u64,
    /// In segments with no live block.
    idle: u64,
    peak_reserved: u64,
}

impl CachingAllocator {
    pub fn new(expandable: bool, tie_break: TieBreak, capacity: u64) -> Self {
        Self::on(Card::Imaginary { capacity, lowest_address: u64::MAX }, expandable, tie_break)
    }

    /// An allocator that gets only the memory put in [`Self::grants`].
    pub(crate) fn recorded(expandable: bool, tie_break: TieBreak) -> Self {
        Self::on(Card::Recorded(VecDeque::new()), expandable, tie_break)
    }

    fn on(card: Card, expandable: bool, tie_break: TieBreak) -> Self {
        Self {
            expandable,
            tie_break,
            card,
            pools: Vec::new(),
            pool_numbers: BTreeMap::new(),
            blocks: Vec::new(),
            spare_blocks: Vec::new(),
            segments_made: 0,
            reserved: 0,
            idle: 0,
            peak_reserved: 0,
        }
    }

    pub fn peak_reserved_bytes(&self) -> u64 {
        self.peak_reserved
    }

    pub(crate) fn reserved_bytes(&self) -> u64 {
        self.reserved
    }

    /// The size of the segments that hold a live block, and so cannot be released.
    pub(crate) fn pinned_bytes(&self) -> u64 {
        self.reserved - self.idle
    }

    /// The address and size of a live block.
    pub(crate) fn place(&self, id: BlockId) -> (u64, u64) {
        (self.block(id).address, self.block(id).size)
    }

    /// The recorded segments and pages that are yet to be asked for.
    pub(crate) fn grants(&mut self) -> Option<&mut VecDeque<Extent>> {
        match &mut self.card {
            Card::Recorded(grants) => Some(grants),
            Card::Imaginary { .. } => None,
        }
    }

    /// Takes over a segment of unknown age, given as the address, size and state of each of its blocks.
    pub(crate) fn adopt(&mut self, key: PoolKey, parts: &[(u64, u64, State)]) -> Vec<BlockId> {
        let (pool, base) = (self.pool_number(key), parts.first().map_or(0, |(address, ..)| *address));
        let mut ids: Vec<BlockId> = Vec::new();
        for &(address, size, state) in parts {
            let previous = ids.last().copied();
            ids.push(self.link(Block { address, size, base, rank: 0, pool, state, previous, next: None }));
            self.reserved += if state == State::Unmapped { 0 } else { size };
        }
        for id in &ids {
            self.list(*id);
        }
        ids
    }

    /// `None` where PyTorch would run out of memory.
    pub fn allocate(&mut self, bytes: u64, stream: u64) -> Option<BlockId> {
        self.attempt(bytes, stream, None).or_else(|| {
            self.release_cache();
            self.attempt(bytes, stream, None)
        })
    }

    /// Allocates without releasing the cache. Between adopted segments, whose ages are unknown,
    /// a tie goes to the `recorded_address`.
    pub(crate) fn attempt(
        &mut self,
        bytes: u64,
        stream: u64,
        recorded_address: Option<u64>,
    ) -> Option<BlockId> {
        let size = Some(rounded(bytes)).filter(|size| *size < EXPANDABLE_RANGE)?;
        let key = PoolKey::serving(size, stream);
        let pool = self.pool_number(key);
        let id = self.best_fit(pool, size, recorded_address).or_else(|| self.grow(pool, size))?;
        self.unlist(id);
        let rest = self.block(id).size - size;
        if if key.small || self.expandable { rest >= ROUNDING } else { rest > LARGEST_SMALL_REQUEST } {
            let rest = self.split(id, size);
            self.list(rest);
        }
        self.block_mut(id).state = State::Live;
        Some(id)
    }

    pub fn free(&mut self, id: BlockId) {
        if self.block(id).state == State::Live {
            self.merge_and_list(id, State::Free);
        }
    }

    pub fn release_cache(&mut self) {
        self.release(|_, _| {});
    }

    /// Gives back wholly free segments, or the whole pages inside free blocks, and reports each address and size.
    pub(crate) fn release(&mut self, mut report: impl FnMut(u64, u64)) {
        let free: Vec<BlockId> = self.pools.iter().flat_map(|pool| pool.free.values().copied()).collect();
        for id in free {
            let block = *self.block(id);
            let page = if self.expandable { self.pools[block.pool as usize].key.page() } else { 1 };
            let start = block.base + (block.address - block.base).next_multiple_of(page);
            let end = block.base + (block.end() - block.base) / page * page;
            if start < end && (self.expandable || block.is_whole_segment()) {
                report(start, end - start);
                self.reserved -= end - start;
                let gap = self.change_state(id, start, end, State::Unmapped);
                if self.block(gap).is_whole_segment() {
                    self.unlist(gap);
                    self.spare_blocks.push(gap);
                }
            }
        }
    }

    fn best_fit(&self, pool: u32, size: u64, recorded_address: Option<u64>) -> Option<BlockId> {
        let free = &self.pools[pool as usize].free;
        let mut fitting = free.range((size, 0, 0)..);
        let (&(best_size, rank, _), &(mut best)) = fitting.next()?;
        if self.expandable {
            // A block that can grow into unmapped space counts as that large, so it is used last.
            let reach = |id| {
                let block = self.block(id);
                block.size + self.neighbour(block.next, State::Unmapped).map_or(0, |gap| self.block(gap).size)
            };
            for (_, &next) in fitting {
                if reach(next) >= reach(best) {
                    break;
                }
                best = next;
            }
        } else if let (0, TieBreak::OldestSegment, Some(address)) = (rank, self.tie_break, recorded_address) {
            best = free.get(&(best_size, 0, address)).copied().unwrap_or(best);
        }
        Some(best)
    }

    /// Takes memory from the card, and returns a free block of at least `size`.
    fn grow(&mut self, pool: u32, size: u64) -> Option<BlockId> {
        if self.expandable {
            return self.map_pages(pool, size);
        }
        let segment_size = match size {
            ..=LARGEST_SMALL_REQUEST => SMALL_SEGMENT,
            _ if size < SMALLEST_REQUEST_WITH_OWN_SEGMENT => MEDIUM_SEGMENT,
            _ => size.next_multiple_of(2 * MIB),
        };
        let address = self.reserve(None, segment_size)?;
        Some(self.new_segment(pool, address, segment_size, State::Free))
    }

    fn new_segment(&mut self, pool: u32, address: u64, size: u64, state: State) -> BlockId {
        self.segments_made += 1;
        let rank = if self.tie_break == TieBreak::OldestSegment { self.segments_made } else { 0 };
        let id =
            self.link(Block { address, size, base: address, rank, pool, state, previous: None, next: None });
        self.list(id);
        id
    }

    /// Asks the card for memory, at a given address or at one of its choice.
    fn reserve(&mut self, address: Option<u64>, size: u64) -> Option<u64> {
        let reserved = self.reserved.checked_add(size)?;
        let address = match (&mut self.card, address) {
            (Card::Imaginary { capacity, .. }, _) if reserved > *capacity => return None,
            (Card::Imaginary { .. }, Some(address)) => address,
            (Card::Imaginary { lowest_address, .. }, None) => {
                *lowest_address = lowest_address.checked_sub(size)?;
                *lowest_address
            }
            (Card::Recorded(grants), _) => {
                let matches =
                    |grant: &mut Extent| grant.size == size && address.is_none_or(|at| at == grant.address);
                grants.pop_front_if(matches)?.address
            }
        };
        self.reserved = reserved;
        self.peak_reserved = self.peak_reserved.max(reserved);
        Some(address)
    }

    /// Goes to the lowest place where free and unmapped space are long enough, and maps what is missing.
    fn map_pages(&mut self, pool: u32, size: u64) -> Option<BlockId> {
        let granted = match &self.card {
            Card::Recorded(grants) => Some(grants.front()?.address),
            Card::Imaginary { .. } => None,
        };
        let mut first = (self.lowest_gap(pool, size, granted)).unwrap_or_else(|| {
            self.new_segment(pool, granted.unwrap_or(0), EXPANDABLE_RANGE, State::Unmapped)
        });
        loop {
            let block = *self.block(first);
            let (gap, missing) = match block.state {
                State::Free if block.size >= size => return Some(first),
                State::Free => (self.neighbour(block.next, State::Unmapped)?, size - block.size),
                _ => (first, size),
            };
            let mapped =
                missing.next_multiple_of(self.pools[pool as usize].key.page()).min(self.block(gap).size);
            let start = self.reserve(Some(self.block(gap).address), mapped)?;
            first = self.change_state(gap, start, start + mapped, State::Free);
        }
    }

    /// A real range ends a little past the card's size. Where a recording `granted` pages elsewhere, it had run out.
    fn lowest_gap(&self, pool: u32, size: u64, granted: Option<u64>) -> Option<BlockId> {
        self.pools[pool as usize].unmapped.values().find_map(|&gap| {
            let first = self.neighbour(self.block(gap).previous, State::Free).unwrap_or(gap);
            let last = std::iter::successors(Some(self.block(first)), |block| Some(self.block(block.next?)))
                .take_while(|block| block.state != State::Live)
                .find(|block| block.end() - self.block(first).address >= size)?;
            let ran_out =
                last.next.is_none() && granted.is_some_and(|address| address != self.block(gap).address);
            (!ran_out).then_some(first)
        })
    }

    /// Gives the part of a block from `start` to `end` another state, and returns the block that then holds it.
    fn change_state(&mut self, mut id: BlockId, start: u64, end: u64, state: State) -> BlockId {
        self.unlist(id);
        if start > self.block(id).address {
            let front = id;
            id = self.split(front, start - self.block(front).address);
            self.list(front);
        }
        if end < self.block(id).end() {
            let back = self.split(id, end - start);
            self.list(back);
        }
        self.merge_and_list(id, state)
    }

    /// Cuts an unlisted block down to `size`, and returns the rest, also unlisted.
    fn split(&mut self, id: BlockId, size: u64) -> BlockId {
        let whole = *self.block(id);
        self.block_mut(id).size = size;
        self.link(Block {
            address: whole.address + size,
            size: whole.size - size,
            previous: Some(id),
            ..whole
        })
    }

    fn merge_and_list(&mut self, mut id: BlockId, state: State) -> BlockId {
        self.block_mut(id).state = state;
        if let Some(next) = self.neighbour(self.block(id).next, state) {
            self.unlist(next);
            self.absorb(id, next);
        }
        if let Some(previous) = self.neighbour(self.block(id).previous, state) {
            self.unlist(previous);
            self.absorb(previous, id);
            id = previous;
        }
        self.list(id);
        id
    }

    fn absorb(&mut self, id: BlockId, following: BlockId) {
        let Block { size, next, .. } = *self.block(following);
        self.block_mut(id).size += size;
        self.block_mut(id).next = next;
        if let Some(next) = next {
            self.block_mut(next).previous = Some(id);
        }
        self.spare_blocks.push(following);
    }

    /// Stores a block, and points its neighbours at it.
    fn link(&mut self, block: Block) -> BlockId {
        let id = self.spare_blocks.pop().unwrap_or_else(|| {
            self.blocks.push(block);
            BlockId(self.blocks.len() as u32 - 1)
        });
        *self.block_mut(id) = block;
        if let Some(previous) = block.previous {
            self.block_mut(previous).next = Some(id);
        }
        if let Some(next) = block.next {
            self.block_mut(next).previous = Some(id);
        }
        id
    }

    /// Enters a block in its pool's list of free or of unmapped blocks.
    fn list(&mut self, id: BlockId) {
        let block = *self.block(id);
        self.idle += self.idle_share(&block);
        let pool = &mut self.pools[block.pool as usize];
        match block.state {
            State::Free => pool.free.insert((block.size, block.rank, block.address), id),
            State::Unmapped => pool.unmapped.insert(block.address, id),
            State::Live => None,
        };
    }

    fn unlist(&mut self, id: BlockId) {
        let block = *self.block(id);
        self.idle -= self.idle_share(&block);
        let pool = &mut self.pools[block.pool as usize];
        match block.state {
            State::Free => pool.free.remove(&(block.size, block.rank, block.address)),
            State::Unmapped => pool.unmapped.remove(&block.address),
            State::Live => None,
        };
    }

    fn idle_share(&self, block: &Block) -> u64 {
        if !self.expandable && block.state == State::Free && block.is_whole_segment() {
            block.size
        } else {
            0
        }
    }

    fn pool_number(&mut self, key: PoolKey) -> u32 {
        *self.pool_numbers.entry(key).or_insert_with(|| {
            self.pools.push(Pool { key, free: BTreeMap::new(), unmapped: BTreeMap::new() });
            self.pools.len() as u32 - 1
        })
    }

    fn neighbour(&self, id: Option<BlockId>, state: State) -> Option<BlockId> {
        id.filter(|id| self.block(*id).state == state)
    }

    fn block(&self, id: BlockId) -> &Block {
        &self.blocks[id.0 as usize]
    }

    fn block_mut(&mut self, id: BlockId) -> &mut Block {
        &mut self.blocks[id.0 as usize]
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
