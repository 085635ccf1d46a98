//! Where blocks go: best fit, split to size, and free neighbours merged. All of it is arithmetic on offsets.
//!
//! The range is cut into spans, each a hole or a block. Every span belongs to a lane, and lanes never
//! share a page. So the pages that no block touches are exactly the whole pages inside holes, and no
//! page needs a count of its blocks. Nothing here knows of the limit, or of which pages are backed.

#![allow(clippy::inline_always, reason = "the bin moves are on every call's path, and were left out of line")]

mod bins;
#[cfg(test)]
mod check;

use std::ops::Range;

use bins::{Bins, bin_of};

/// A span's place in the table.
pub type Id = u32;
pub type Lane = u32;

/// Entry 0 of the table stands for "no span". Links may be written to it, which saves many branches.
const NONE: Id = 0;
/// The `free_in` of a span that is not a hole.
const TAKEN: Lane = Lane::MAX;
const FIRST_BUCKET_BITS: u32 = 10;

/// What the caller keeps with a block.
#[derive(Clone, Copy, Default)]
pub struct Note {
    pub label: u64,
    pub lane: Lane,
    /// The block's size, less what was asked for.
    pub padding: u16,
    /// Whether other streams use it.
    pub is_shared: bool,
}

/// One cache line.
#[derive(Clone, Copy)]
#[repr(align(64))]
pub struct Span {
    pub start: usize,
    pub bytes: usize,
    pub note: Note,
    /// The neighbours by address.
    left: Id,
    right: Id,
    /// What follows in a hole's bin, a block's bucket, or the list of unused entries.
    next: Id,
    /// What comes before in a hole's bin.
    previous: Id,
    /// A hole's lane, or `TAKEN`.
    free_in: Lane,
    bin: u16,
}

impl Span {
    const BLANK: Self = Self {
        start: 0,
        bytes: 0,
        note: Note { label: 0, lane: 0, padding: 0, is_shared: false },
        left: NONE,
        right: NONE,
        next: NONE,
        previous: NONE,
        free_in: TAKEN,
        bin: 0,
    };

    #[inline]
    fn end(&self) -> usize {
        self.start + self.bytes
    }
}

pub struct Placement {
    spans: Vec<Span>,
    unused: Id,
    lanes: Vec<Bins>,
    /// A chained hash table of the blocks, by start.
    buckets: Vec<Id>,
    bucket_shift: u32,
    blocks: usize,
    /// The span that ends at `claimed`, above which no lane has been yet.
    last: Id,
    claimed: usize,
    range_bytes: usize,
    page_bits: u32,
}

impl Placement {
    pub fn new(range_bytes: usize, page_bits: u32) -> Self {
        Self {
            spans: vec![Span::BLANK],
            unused: NONE,
            lanes: Vec::new(),
            buckets: vec![NONE; 1 << FIRST_BUCKET_BITS],
            bucket_shift: u64::BITS - FIRST_BUCKET_BITS,
            blocks: 0,
            last: NONE,
            claimed: 0,
            range_bytes,
            page_bits,
        }
    }

    pub fn add_lane(&mut self) {
        self.lanes.push(Bins::new());
    }

    pub fn claimed_pages(&self) -> usize {
        self.claimed >> self.page_bits
    }

    pub fn block_count(&self) -> usize {
        self.blocks
    }

    /// Whether the table has entries left for a split or two.
    #[inline]
    pub fn has_entries(&self) -> bool {
        self.spans.len() < (Id::MAX / 2) as usize
    }

    #[inline]
    pub fn span(&self, id: Id) -> &Span {
        &self.spans[id as usize]
    }

    #[inline]
    fn at(&mut self, id: Id) -> &mut Span {
        &mut self.spans[id as usize]
    }

    pub fn note_mut(&mut self, id: Id) -> &mut Note {
        &mut self.at(id).note
    }

    /// The best fit among the first `candidates` holes of the request's own bin, or else a hole from the
    /// next full bin. O(candidates).
    #[inline]
    pub fn find_hole(&self, lane: Lane, bytes: usize, candidates: usize) -> Option<Id> {
        self.best_of_bin(lane, bytes, candidates)
            .or_else(|| self.lanes[lane as usize].first_above(bin_of(bytes)))
    }

    #[inline]
    fn best_of_bin(&self, lane: Lane, bytes: usize, candidates: usize) -> Option<Id> {
        let mut id = self.lanes[lane as usize].first(bin_of(bytes));
        let (mut best, mut best_bytes) = (None, usize::MAX);
        for _ in 0..candidates {
            if id == NONE {
                break;
            }
            let hole = self.span(id);
            if hole.bytes == bytes {
                return Some(id);
            }
            if hole.bytes > bytes && hole.bytes < best_bytes {
                (best, best_bytes) = (Some(id), hole.bytes);
            }
            id = hole.next;
        }
        best
    }

    /// The pages that no block touches, and that `bytes` at the start of a hole would. May be backwards if empty.
    #[inline]
    pub fn fresh_pages(&self, hole: Id, bytes: usize) -> Range<usize> {
        let hole = self.span(hole);
        self.pages_freed(hole.start..hole.start + bytes, hole.start..hole.end())
    }

    /// The whole pages of `hole` that `block`, which lies inside it, touches.
    #[inline]
    fn pages_freed(&self, block: Range<usize>, hole: Range<usize>) -> Range<usize> {
        let down = |offset: usize| offset >> self.page_bits;
        let up = |offset: usize| down(offset + ((1 << self.page_bits) - 1));
        up(hole.start).max(down(block.start))..down(hole.end).min(up(block.end))
    }

    /// Makes a block of the first `bytes` of a hole, and returns its start. O(1), amortised.
    #[inline]
    pub fn place(&mut self, hole: Id, bytes: usize, note: Note) -> usize {
        let Span { start, bytes: hole_bytes, left, .. } = *self.span(hole);
        let bucket = self.bucket_of(start);
        let next = self.buckets[bucket];
        let id = if hole_bytes == bytes {
            self.leave_bin(hole);
            let block = self.at(hole);
            (block.free_in, block.note, block.next) = (TAKEN, note, next);
            hole
        } else {
            self.resize_hole(hole, start + bytes, hole_bytes - bytes);
            self.insert(Span { start, bytes, note, left, right: hole, next, ..Span::BLANK })
        };
        self.buckets[bucket] = id;
        self.blocks += 1;
        if self.blocks > self.buckets.len() / 2 {
            self.double_buckets();
        }
        start
    }

    /// The block that starts at `start`.
    pub fn find_block(&self, start: usize) -> Option<Id> {
        self.chain(self.buckets[self.bucket_of(start)]).find(|id| self.span(*id).start == start)
    }

    pub fn blocks(&self) -> impl Iterator<Item = Id> {
        self.buckets.iter().flat_map(|first| self.chain(*first))
    }

    /// Forgets the block at `start`. Its span stays taken until it is released.
    #[inline]
    pub fn retire(&mut self, start: usize) -> Option<Id> {
        let bucket = self.bucket_of(start);
        let (mut before, mut id) = (NONE, self.buckets[bucket]);
        while id != NONE {
            let Span { start: found, next, .. } = *self.span(id);
            if found == start {
                if before == NONE {
                    self.buckets[bucket] = next;
                } else {
                    self.at(before).next = next;
                }
                self.blocks -= 1;
                return Some(id);
            }
            (before, id) = (id, next);
        }
        None
    }

    /// Turns a taken span into a hole of its lane, and returns the pages that no block touches any longer. O(1).
    #[inline]
    pub fn release(&mut self, id: Id) -> Range<usize> {
        let Span { start, bytes, left, right, note: Note { lane, .. }, .. } = *self.span(id);
        let block = start..start + bytes;
        let joins_left = self.span(left).free_in == lane;
        let joins_right = self.span(right).free_in == lane;
        let hole_start = if joins_left { self.span(left).start } else { block.start };
        let hole_end = if joins_right { self.span(right).end() } else { block.end };
        if joins_left || joins_right {
            self.remove(id);
            if joins_left && joins_right {
                self.leave_bin(left);
                self.remove(left);
            }
            self.resize_hole(if joins_right { right } else { left }, hole_start, hole_end - hole_start);
        } else {
            self.at(id).free_in = lane;
            self.enter_bin(id);
        }
        self.pages_freed(block, hole_start..hole_end)
    }

    /// Gives a lane `step` addresses that no lane has had, or half of those left, but at least `bytes`.
    /// Returns a hole that holds `bytes`, if the lane now has one.
    pub fn claim(&mut self, lane: Lane, bytes: usize, step: usize) -> Option<Id> {
        let unclaimed = self.range_bytes - self.claimed;
        let taken = bytes.max(step.min(unclaimed / 2)).next_multiple_of(1 << self.page_bits).min(unclaimed);
        if taken > 0 {
            let (start, note) = (self.claimed, Note { lane, ..Note::default() });
            let id = self.insert(Span { start, bytes: taken, note, left: self.last, ..Span::BLANK });
            self.claimed += taken;
            self.release(id);
        }
        self.find_hole(lane, bytes, usize::MAX)
    }

    /// Once all addresses are claimed, takes free pages from other lanes: the upper half of their largest
    /// hole, so that two lanes do not take turns to rob each other, or failing that all they have. O(spans).
    pub fn commandeer(&mut self, lane: Lane, bytes: usize) -> Option<Id> {
        let foreign = self.downwards().filter(|id| ![TAKEN, lane].contains(&self.span(*id).free_in));
        let mut holes: Vec<_> = foreign.map(|id| (id, self.fresh_pages(id, self.span(id).bytes))).collect();
        holes.retain(|(_, pages)| !pages.is_empty());
        let wanted = bytes.div_ceil(1 << self.page_bits);
        match holes.iter().max_by_key(|(_, pages)| pages.len()) {
            Some((id, pages)) if pages.len() >= wanted => {
                self.hand_over(*id, pages.end - wanted.max(pages.len() / 2)..pages.end, lane);
            }
            _ => holes.into_iter().for_each(|(id, pages)| self.hand_over(id, pages, lane)),
        }
        self.find_hole(lane, bytes, usize::MAX)
    }

    /// Cuts whole pages out of a hole, and makes them a hole of another lane.
    fn hand_over(&mut self, id: Id, pages: Range<usize>, lane: Lane) {
        let (start, end) = (pages.start << self.page_bits, pages.end << self.page_bits);
        let (hole, note) = (*self.span(id), Note { lane, ..Note::default() });
        self.leave_bin(id);
        *self.at(id) = Span { start, bytes: end - start, note, free_in: TAKEN, ..hole };
        let below = Span { bytes: start - hole.start, right: id, ..hole };
        let above = Span { start: end, bytes: hole.end() - end, left: id, ..hole };
        for rest in [below, above].into_iter().filter(|rest| rest.bytes > 0) {
            let rest = self.insert(rest);
            self.enter_bin(rest);
        }
        self.release(id);
    }

    fn downwards(&self) -> impl Iterator<Item = Id> {
        std::iter::successors(Some(self.last), |id| Some(self.span(*id).left)).take_while(|id| *id != NONE)
    }

    fn chain(&self, first: Id) -> impl Iterator<Item = Id> {
        std::iter::successors(Some(first), |id| Some(self.span(*id).next)).take_while(|id| *id != NONE)
    }

    /// Enters a span between the neighbours that it names.
    #[inline]
    fn insert(&mut self, span: Span) -> Id {
        if self.unused == NONE {
            self.add_entry();
        }
        let id = self.unused;
        self.unused = std::mem::replace(self.at(id), span).next;
        self.at(span.left).right = id;
        self.set_left_of(span.right, id);
        id
    }

    #[cold]
    fn add_entry(&mut self) {
        self.unused = self.spans.len() as Id;
        self.spans.push(Span::BLANK);
    }

    #[inline]
    fn remove(&mut self, id: Id) {
        let unused = std::mem::replace(&mut self.unused, id);
        let span = self.at(id);
        span.next = unused;
        let Span { left, right, .. } = *span;
        self.at(left).right = right;
        self.set_left_of(right, left);
    }

    #[inline]
    fn set_left_of(&mut self, id: Id, left: Id) {
        if id == NONE {
            self.last = left;
        } else {
            self.at(id).left = left;
        }
    }

    /// A large hole seldom changes bin when a small block leaves or joins it.
    #[inline(always)]
    fn resize_hole(&mut self, id: Id, start: usize, bytes: usize) {
        let changes_bin = usize::from(self.span(id).bin) != bin_of(bytes);
        if changes_bin {
            self.leave_bin(id);
        }
        let hole = self.at(id);
        (hole.start, hole.bytes) = (start, bytes);
        if changes_bin {
            self.enter_bin(id);
        }
    }

    #[inline(always)]
    fn enter_bin(&mut self, id: Id) {
        let hole = &mut self.spans[id as usize];
        let bin = bin_of(hole.bytes);
        let next = self.lanes[hole.free_in as usize].push(bin, id);
        (hole.previous, hole.next, hole.bin) = (NONE, next, bin as u16);
        self.at(next).previous = id;
    }

    #[inline(always)]
    fn leave_bin(&mut self, id: Id) {
        let Span { bin, previous, next, free_in, .. } = *self.span(id);
        self.at(next).previous = previous;
        if previous == NONE {
            self.lanes[free_in as usize].pop(bin.into(), next);
        } else {
            self.at(previous).next = next;
        }
    }

    #[inline]
    fn bucket_of(&self, start: usize) -> usize {
        // Two rounds, since one multiplication bunches starts at some regular strides.
        const GOLDEN: u64 = 0x9e37_79b9_7f4a_7c15;
        let mixed = (start as u64).wrapping_mul(GOLDEN);
        ((mixed ^ mixed >> 32).wrapping_mul(GOLDEN) >> self.bucket_shift) as usize
    }

    #[cold]
    fn double_buckets(&mut self) {
        let doubled = vec![NONE; self.buckets.len() * 2];
        self.bucket_shift -= 1;
        for mut id in std::mem::replace(&mut self.buckets, doubled) {
            while id != NONE {
                let bucket = self.bucket_of(self.span(id).start);
                let first = std::mem::replace(&mut self.buckets[bucket], id);
                id = std::mem::replace(&mut self.at(id).next, first);
            }
        }
    }
}
