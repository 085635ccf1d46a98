//! Turns what PyTorch's allocator held before a trial, and did during it, into a workload.

use std::collections::HashMap;

use memfit_device::MIB;
use memfit_trace::{Request, TieBreak, Workload};

#[derive(Clone, Copy, Debug)]
pub struct Block {
    pub address: u64,
    pub bytes: u64,
    pub live: bool,
}

#[derive(Clone, Debug)]
pub struct Segment {
    pub stream: u64,
    pub small: bool,
    pub blocks: Vec<Block>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Event {
    /// The address is 0 if the request failed.
    Allocate {
        address: u64,
        bytes: u64,
        stream: u64,
    },
    Free {
        address: u64,
    },
    /// Memory was taken from the card.
    Grow,
    /// Memory was given back to the card.
    Shrink,
}

#[derive(Clone, Debug)]
pub struct History {
    /// As they were when the trial began.
    pub segments: Vec<Segment>,
    pub events: Vec<Event>,
    pub expandable: bool,
    pub tie_break: TieBreak,
    /// The allocator released its cache at least once to make room.
    pub was_full: bool,
}

#[derive(Default)]
struct Builder {
    requests: Vec<Request>,
    allocations: usize,
}

impl Builder {
    fn allocate(&mut self, bytes: u64, stream: u64) -> usize {
        self.requests.push(Request::Allocate { bytes, stream });
        self.allocations += 1;
        self.allocations - 1
    }

    fn free(&mut self, allocation: usize) {
        self.requests.push(Request::Free { allocation });
    }
}

impl History {
    /// The trial's requests, after others that rebuild its segments and the `cached` ones.
    pub fn workload(&self, cached: &[Segment]) -> Workload {
        let mut builder = Builder::default();
        let (mut live, mut holes) = (HashMap::new(), Vec::new());
        // Holes stay filled until all segments stand, so that each block lands in its own.
        for segment in self.segments.iter().chain(cached) {
            if !segment.small && !self.expandable {
                let whole =
                    builder.allocate(segment.blocks.iter().map(|block| block.bytes).sum(), segment.stream);
                builder.free(whole);
            }
            for block in &segment.blocks {
                let piece = if segment.small { MIB } else { block.bytes.max(1) };
                for offset in (0..block.bytes).step_by(piece as usize) {
                    let allocation = builder.allocate(piece.min(block.bytes - offset), segment.stream);
                    if block.live {
                        live.insert(block.address, allocation);
                    } else {
                        holes.push(allocation);
                    }
                }
            }
        }
        for hole in holes {
            builder.free(hole);
        }
        for event in &self.events {
            let after_release = builder.requests.last() == Some(&Request::ReleaseCache);
            match *event {
                Event::Allocate { address, bytes, stream } => {
                    // A release just before the request that failed was the allocator's own too.
                    if after_release && self.was_full && address == 0 {
                        builder.requests.pop();
                    }
                    live.insert(address, builder.allocate(bytes, stream));
                }
                Event::Free { address } => live.remove(&address).into_iter().for_each(|it| builder.free(it)),
                Event::Shrink if !after_release => builder.requests.push(Request::ReleaseCache),
                // That release was the allocator's own, which its model makes when it has to.
                Event::Grow if after_release && self.was_full => drop(builder.requests.pop()),
                Event::Shrink | Event::Grow => {}
            }
        }
        Workload { requests: builder.requests, expandable: self.expandable, tie_break: self.tie_break }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::smallest_capacity;

    fn history(events: Vec<Event>) -> History {
        let block = |mib: u64, size: u64, live| Block { address: mib * MIB, bytes: size * MIB, live };
        let blocks = vec![block(0, 30, false), block(30, 10, true), block(40, 60, false)];
        let segments = vec![Segment { stream: 0, small: false, blocks }];
        History { segments, events, expandable: false, tie_break: TieBreak::default(), was_full: false }
    }

    fn allocate(mib: u64) -> Event {
        Event::Allocate { address: 1 << 40, bytes: mib * MIB, stream: 0 }
    }

    #[test]
    fn holes_from_before_the_trial_keep_their_sizes() {
        let needed = |events| smallest_capacity(&history(events).workload(&[])) / MIB;
        assert_eq!(needed(vec![allocate(60)]), 100);
        assert_eq!(needed(vec![allocate(70)]), 170);
        assert_eq!(needed(vec![Event::Free { address: 30 * MIB }, allocate(70)]), 100);
    }

    #[test]
    fn only_the_jobs_own_releases_are_kept() {
        let mut trial = history(vec![Event::Shrink, Event::Shrink, Event::Grow, allocate(70)]);
        let releases = |trial: &History| {
            trial.workload(&[]).requests.iter().filter(|request| **request == Request::ReleaseCache).count()
        };
        assert_eq!(releases(&trial), 1);
        trial.was_full = true;
        assert_eq!(releases(&trial), 0);
    }
}
