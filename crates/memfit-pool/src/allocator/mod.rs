//! The pool without its lock: placement, pages and a backing, kept in step.

mod memory;
mod streams;

use std::collections::BTreeMap;
use std::ops::Range;

use streams::Waiting;

use crate::backing::{Backing, Failure, Layout};
use crate::pages::Pages;
use crate::placement::{Id, Lane, Note, Placement};
use crate::{Block, Error, OutOfMemory, Shortage, Stats, Stream};

/// Smaller blocks have a lane of their own, where one that lives long cannot split a large hole.
const SMALL_BYTES: usize = 1 << 20;
const LANES_PER_STREAM: usize = 2;
/// How many addresses the small and the large lane claim at a time. Holes do not merge across another
/// lane's claim, so the large lane takes more than a card holds.
const CLAIM_BYTES: [usize; LANES_PER_STREAM] = [1 << 30, 128 << 30];
/// How many holes of about the right size each lane compares. A near miss costs little in a small block.
const CANDIDATES: [usize; LANES_PER_STREAM] = [1, 8];

/// Why a request was not met.
enum Refusal {
    Short(Shortage),
    Failed(Box<Error>),
}

impl From<Failure> for Refusal {
    fn from(failure: Failure) -> Self {
        match failure {
            Failure::NoMemory(_) => Self::Short(Shortage::Memory),
            Failure::Other(error) => Self::Failed(Box::new(error)),
        }
    }
}

pub struct Allocator {
    placement: Placement,
    pages: Pages,
    backing: Box<dyn Backing>,
    layout: Layout,
    limit_pages: usize,
    pub headroom: Option<f64>,
    /// The most pages needed at once since the last trim, and since the peaks were reset.
    busiest_pages: usize,
    peak_needed_pages: usize,
    /// The running figures. `stats` fills in the rest.
    counts: Stats,
    /// Each stream, in the order of its lanes, and the first lane of each.
    streams: Vec<Stream>,
    first_lanes: BTreeMap<usize, Lane>,
    latest: (Stream, Lane),
    /// The other streams that use a live block.
    sharers: BTreeMap<Id, Vec<Stream>>,
    waiting: Waiting,
}

impl Allocator {
    pub fn new(backing: Box<dyn Backing>, layout: Layout) -> Self {
        let mut allocator = Self {
            placement: Placement::new(layout.range_bytes, layout.page_bytes.ilog2()),
            pages: Pages::default(),
            backing,
            layout,
            limit_pages: usize::MAX,
            headroom: None,
            busiest_pages: 0,
            peak_needed_pages: 0,
            counts: Stats { capacity_bytes: layout.capacity_bytes, ..Stats::default() },
            streams: Vec::new(),
            first_lanes: BTreeMap::new(),
            latest: (Stream::DEFAULT, 0),
            sharers: BTreeMap::new(),
            waiting: Waiting::default(),
        };
        allocator.switch_to(Stream::DEFAULT);
        allocator
    }

    #[inline]
    pub fn allocate(&mut self, bytes: usize, stream: Stream, label: u64) -> Result<usize, Error> {
        if !self.waiting.is_empty() {
            self.release_finished()?;
        }
        match self.try_allocate(bytes, stream, label) {
            Ok(address) => Ok(address),
            Err(refusal) => self.retry(refusal, bytes, stream, label),
        }
    }

    #[inline]
    fn try_allocate(&mut self, requested: usize, stream: Stream, label: u64) -> Result<usize, Refusal> {
        if requested > self.layout.range_bytes || !self.placement.has_entries() {
            return Err(Refusal::Short(self.shortage_of_addresses(requested)));
        }
        let bytes = (requested.saturating_sub(1) | (self.layout.alignment - 1)) + 1;
        if stream != self.latest.0 {
            self.switch_to(stream);
        }
        let is_large = bytes >= SMALL_BYTES;
        let lane = self.latest.1 + Lane::from(is_large);
        let hole = match self.placement.find_hole(lane, bytes, CANDIDATES[usize::from(is_large)]) {
            Some(hole) => hole,
            None => self.make_hole(lane, bytes)?,
        };
        let fresh = self.placement.fresh_pages(hole, bytes);
        if !fresh.is_empty() {
            self.need(&fresh)?;
        }
        let note = Note { label, lane, padding: (bytes - requested) as u16, is_shared: false };
        let start = self.placement.place(hole, bytes, note);
        self.counts.allocations += 1;
        self.counts.live_bytes += requested;
        self.counts.peak_live_bytes = self.counts.peak_live_bytes.max(self.counts.live_bytes);
        Ok(self.layout.base + start)
    }

    #[inline]
    fn need(&mut self, pages: &Range<usize>) -> Result<(), Refusal> {
        let needed = self.pages.needed() + (pages.end - pages.start);
        if needed > self.limit_pages {
            return Err(Refusal::Short(Shortage::Limit));
        }
        if !self.pages.need(pages) {
            self.back(pages).inspect_err(|_| self.pages.let_go(pages))?;
        }
        self.busiest_pages = self.busiest_pages.max(needed);
        self.peak_needed_pages = self.peak_needed_pages.max(needed);
        Ok(())
    }

    #[cold]
    fn make_hole(&mut self, lane: Lane, bytes: usize) -> Result<Id, Refusal> {
        // A hopeless request must not use up addresses.
        if bytes / self.layout.page_bytes > self.limit_pages {
            return Err(Refusal::Short(Shortage::Limit));
        }
        let hole = self.placement.claim(lane, bytes, CLAIM_BYTES[lane as usize % LANES_PER_STREAM]);
        self.pages.cover(self.placement.claimed_pages());
        if let Some(hole) = hole {
            return Ok(hole);
        }
        // Other streams may still be using what they have freed.
        self.backing.synchronize()?;
        self.placement.commandeer(lane, bytes).ok_or(Refusal::Short(self.shortage_of_addresses(bytes)))
    }

    /// The cause that the user can act on, when a request finds no addresses.
    #[cold]
    fn shortage_of_addresses(&self, bytes: usize) -> Shortage {
        let total = self.counts.live_bytes.saturating_add(bytes);
        let passes = |bound: Option<usize>| bound.is_some_and(|bound| total > bound);
        if passes(self.counts.limit_bytes) {
            Shortage::Limit
        } else if passes(self.layout.capacity_bytes) {
            Shortage::Memory
        } else {
            Shortage::Addresses
        }
    }

    /// Before a request is refused, freed blocks that other streams still use are waited for.
    #[cold]
    fn retry(&mut self, refusal: Refusal, bytes: usize, stream: Stream, label: u64) -> Result<usize, Error> {
        match refusal {
            Refusal::Failed(error) => Err(*error),
            Refusal::Short(_) if !self.waiting.is_empty() => {
                self.release_all_waiting()?;
                self.allocate(bytes, stream, label)
            }
            Refusal::Short(cause) => {
                self.counts.refusals += 1;
                let Stats { live_bytes, held_bytes, limit_bytes, .. } = self.stats();
                Err(OutOfMemory { requested_bytes: bytes, live_bytes, held_bytes, limit_bytes, cause }.into())
            }
        }
    }

    #[inline]
    pub fn free(&mut self, address: usize) -> Result<Block, Error> {
        let Some(id) = self.placement.retire(address.wrapping_sub(self.layout.base)) else {
            return Err(Error::NotLive { address });
        };
        let block = self.describe(id);
        self.counts.live_bytes -= block.bytes;
        if self.placement.span(id).note.is_shared {
            self.wait_for_sharers(id);
        } else {
            self.release(id);
        }
        Ok(block)
    }

    #[inline]
    fn release(&mut self, id: Id) {
        let freed = self.placement.release(id);
        if !freed.is_empty() {
            self.pages.let_go(&freed);
        }
    }

    #[inline]
    fn describe(&self, id: Id) -> Block {
        let span = self.placement.span(id);
        Block {
            address: self.layout.base + span.start,
            bytes: span.bytes - usize::from(span.note.padding),
            stream: self.streams[span.note.lane as usize / LANES_PER_STREAM],
            label: span.note.label,
        }
    }

    fn find(&self, address: usize) -> Option<Id> {
        self.placement.find_block(address.wrapping_sub(self.layout.base))
    }

    pub fn block(&self, address: usize) -> Option<Block> {
        self.find(address).map(|id| self.describe(id))
    }

    pub fn live_blocks(&self) -> Vec<Block> {
        let mut blocks: Vec<Block> = self.placement.blocks().map(|id| self.describe(id)).collect();
        blocks.sort_unstable_by_key(|block| block.address);
        blocks
    }

    pub fn stats(&self) -> Stats {
        let page_bytes = self.layout.page_bytes;
        Stats {
            live_blocks: self.placement.block_count(),
            needed_bytes: self.pages.needed() * page_bytes,
            held_bytes: self.pages.backed() * page_bytes,
            peak_needed_bytes: self.peak_needed_pages * page_bytes,
            ..self.counts
        }
    }

    pub fn reset_peaks(&mut self) {
        let now = self.stats();
        (self.counts.peak_live_bytes, self.counts.peak_held_bytes) = (now.live_bytes, now.held_bytes);
        self.peak_needed_pages = self.pages.needed();
    }

    /// Panics unless placement, pages and the figures agree.
    #[cfg(test)]
    pub fn check(&self) {
        let page_bytes = self.layout.page_bytes;
        let taken = self.placement.check();
        let touched = taken
            .iter()
            .flat_map(|span| span.start / page_bytes..(span.start + span.bytes).div_ceil(page_bytes));
        self.pages.check(&touched.collect());
        assert_eq!(taken.len(), self.placement.block_count() + self.waiting.len());
        assert!(self.pages.backed() <= self.limit_pages);
    }
}
