//! Which pages are needed by a block, and which are backed by memory. A page that is only backed is idle.

use std::collections::BTreeSet;
use std::ops::Range;

/// A bit for each of 64 pages.
#[derive(Clone, Copy, Default)]
struct Group {
    needed: u64,
    backed: u64,
}

#[derive(Default)]
pub struct Pages {
    groups: Vec<Group>,
    /// The groups with a backed page. The range is sparse, and this keeps the search for idle pages short.
    in_use: BTreeSet<usize>,
    needed: usize,
    backed: usize,
}

/// Calls `visit` with the index of each group that a run of pages, not empty, covers, and its bits there.
#[inline]
fn each_group(pages: &Range<usize>, mut visit: impl FnMut(usize, u64)) {
    let last = pages.end - 1;
    let mut bits = !0 << (pages.start % 64);
    for index in pages.start / 64..last / 64 {
        visit(index, bits);
        bits = !0;
    }
    visit(last / 64, bits & !0 >> (63 - last % 64));
}

impl Pages {
    pub fn cover(&mut self, pages: usize) {
        self.groups.resize(pages.div_ceil(64), Group::default());
    }

    #[inline]
    pub fn needed(&self) -> usize {
        self.needed
    }

    pub fn backed(&self) -> usize {
        self.backed
    }

    /// Marks pages as needed, and says whether all are backed already.
    #[inline]
    pub fn need(&mut self, pages: &Range<usize>) -> bool {
        let mut missing = 0;
        each_group(pages, |index, bits| {
            let group = &mut self.groups[index];
            group.needed |= bits;
            missing |= bits & !group.backed;
        });
        self.needed += pages.end - pages.start;
        missing == 0
    }

    #[inline]
    pub fn let_go(&mut self, pages: &Range<usize>) {
        each_group(pages, |index, bits| self.groups[index].needed &= !bits);
        self.needed -= pages.end - pages.start;
    }

    pub fn mark_backed(&mut self, pages: &Range<usize>) {
        each_group(pages, |index, bits| {
            if self.groups[index].backed == 0 {
                self.in_use.insert(index);
            }
            self.groups[index].backed |= bits;
        });
        self.backed += pages.len();
    }

    pub fn mark_unbacked(&mut self, page: usize) {
        let group = &mut self.groups[page / 64];
        group.backed &= !(1 << (page % 64));
        if group.backed == 0 {
            self.in_use.remove(&(page / 64));
        }
        self.backed -= 1;
    }

    /// The runs among `pages` that have no memory, lowest first.
    pub fn gaps(&self, pages: &Range<usize>) -> Vec<Range<usize>> {
        let mut gaps: Vec<Range<usize>> = Vec::new();
        each_group(pages, |index, bits| {
            let mut missing = bits & !self.groups[index].backed;
            while missing != 0 {
                let low = missing.trailing_zeros();
                let high = low + (missing >> low).trailing_ones();
                let run = index * 64 + low as usize..index * 64 + high as usize;
                match gaps.last_mut() {
                    Some(gap) if gap.end == run.start => gap.end = run.end,
                    _ => gaps.push(run),
                }
                missing &= u64::MAX.unbounded_shl(high);
            }
        });
        gaps
    }

    /// Idle pages, highest first: holes fill from below, so these are the last to be wanted again.
    pub fn idle(&self) -> impl Iterator<Item = usize> {
        self.in_use.iter().rev().flat_map(|index| {
            let mut idle = self.groups[*index].backed & !self.groups[*index].needed;
            std::iter::from_fn(move || {
                let bit = idle.checked_ilog2()?;
                idle ^= 1 << bit;
                Some(index * 64 + bit as usize)
            })
        })
    }

    /// Panics unless exactly `needed` are needed, and all of those are backed.
    #[cfg(test)]
    pub fn check(&self, needed: &BTreeSet<usize>) {
        let count = |bits: fn(&Group) -> u64| {
            self.in_use.iter().map(|index| bits(&self.groups[*index]).count_ones() as usize).sum::<usize>()
        };
        assert_eq!((count(|group| group.needed), self.needed), (needed.len(), needed.len()));
        assert_eq!(count(|group| group.backed), self.backed);
        for page in needed {
            let group = self.groups[page / 64];
            assert!(
                (group.needed & group.backed) >> (page % 64) & 1 == 1,
                "page {page} is needed and backed"
            );
        }
    }
}
