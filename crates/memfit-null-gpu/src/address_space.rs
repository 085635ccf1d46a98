//! The host addresses that stand for device memory.
//!
//! They all come from one mapping, so that a job's segments never count against `vm.max_map_count`, and so
//! that their order does not depend on what else the process maps. PyTorch breaks ties between free blocks
//! by address, which makes that order part of the answer.

use std::collections::BTreeMap;
use std::ops::Range;
use std::{io, ptr};

use crate::contents;
use crate::process::stop;
use crate::status::{OUT_OF_MEMORY, Result};

/// The driver's unit of physical memory.
pub const GRANULE: usize = 2 << 20;
const LARGEST_SPACE: usize = 16 << 40;

#[derive(Default)]
pub struct AddressSpace {
    whole: Range<usize>,
    /// Addresses below this one have never been handed out, and cannot be accessed.
    lowest_used: usize,
    holes: Holes,
}

impl AddressSpace {
    pub fn contains(&self, address: usize) -> bool {
        self.whole.contains(&address)
    }

    /// Addresses that read as zeros. They fall from one call to the next, as the real driver's mostly do.
    pub fn take(&mut self, bytes: usize, alignment: usize) -> Result<usize> {
        if self.whole.is_empty() {
            self.whole = reserve();
            self.lowest_used = self.whole.end;
            self.holes.add(self.whole.clone());
        }
        let Some(start) = self.holes.take_highest(bytes, alignment) else {
            // Running out of a space that the host cut short must not pass for the card being full.
            if self.whole.len() < LARGEST_SPACE / 2 {
                refused_by_host(&io::ErrorKind::OutOfMemory.into());
            }
            return Err(OUT_OF_MEMORY);
        };
        if start < self.lowest_used {
            let opened = start - start % GRANULE..self.lowest_used;
            let access = libc::PROT_READ | libc::PROT_WRITE;
            // SAFETY: the range is an unused part of our own mapping.
            if unsafe { libc::mprotect(opened.start as *mut _, opened.len(), access) } != 0 {
                refused_by_host(&io::Error::last_os_error());
            }
            self.lowest_used = opened.start;
        }
        Ok(start)
    }

    pub fn give_back(&mut self, start: usize, bytes: usize) {
        // SAFETY: the range came from `take`, and its owner has given it up.
        unsafe { contents::zero(start, bytes) };
        self.holes.add(start..start + bytes);
    }
}

fn reserve() -> Range<usize> {
    let mut limit = libc::rlimit { rlim_cur: libc::RLIM_INFINITY, rlim_max: 0 };
    // SAFETY: `limit` outlives the call.
    unsafe { libc::getrlimit(libc::RLIMIT_AS, &raw mut limit) };
    // Under `ulimit -v`, there are two spaces to fit beside the job itself.
    let mut bytes = LARGEST_SPACE.min(limit.rlim_cur as usize / 3);
    while bytes > 2 * GRANULE {
        let flags = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | libc::MAP_NORESERVE;
        // SAFETY: a new mapping, at an address of the kernel's choice.
        let start = unsafe { libc::mmap(ptr::null_mut(), bytes, libc::PROT_NONE, flags, -1, 0) };
        if start != libc::MAP_FAILED {
            // A huge page would turn one small value into 2 MiB of RAM, and a core dump would never end.
            for advice in [libc::MADV_NOHUGEPAGE, libc::MADV_DONTDUMP] {
                // SAFETY: the advice changes no contents.
                unsafe { libc::madvise(start, bytes, advice) };
            }
            // The top is where placement starts, so its alignment must be the same in every run.
            let end = start as usize + bytes;
            return (start as usize).next_multiple_of(GRANULE)..end - end % GRANULE;
        }
        bytes /= 2;
    }
    refused_by_host(&io::Error::last_os_error())
}

fn refused_by_host(error: &io::Error) -> ! {
    stop(&format!(
        "the host refused address space for the null GPU's memory ({error}); it takes no RAM, \
         but needs `ulimit -v` and `ulimit -d` unlimited, and vm.overcommit_memory 0 or 1"
    ))
}

/// Free ranges, as the end of each by its start.
#[derive(Default)]
struct Holes(BTreeMap<usize, usize>);

impl Holes {
    fn add(&mut self, Range { mut start, mut end }: Range<usize>) {
        if let Some((&before, _)) = self.0.range(..start).next_back().filter(|(_, end)| **end == start) {
            start = before;
        }
        end = self.0.remove(&end).unwrap_or(end);
        self.0.insert(start, end);
    }

    fn take_highest(&mut self, bytes: usize, alignment: usize) -> Option<usize> {
        let (hole, start) = self.0.iter().rev().find_map(|(&low, &high)| {
            let start = high.checked_sub(bytes)? / alignment * alignment;
            (start >= low).then_some((low..high, start))
        })?;
        self.0.remove(&hole.start);
        let rests = [(hole.start, start), (start + bytes, hole.end)];
        self.0.extend(rests.into_iter().filter(|(low, high)| low < high));
        Some(start)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn addresses_fall_and_holes_merge() {
        let mut holes = Holes::default();
        holes.add(100..200);
        assert_eq!(holes.take_highest(10, 1), Some(190));
        assert_eq!(holes.take_highest(10, 16), Some(176));
        assert_eq!(holes.take_highest(4, 1), Some(186));
        assert_eq!(holes.take_highest(77, 1), None);
        for range in [190..200, 176..186, 186..190] {
            holes.add(range);
        }
        assert_eq!(holes.take_highest(100, 1), Some(100));
    }
}
