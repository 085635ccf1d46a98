//! What a trial inside the user's own process, as the Python API runs it, tells the driver.

mod history;

use memfit_trace::Peaks;

pub use history::{Block, Event, History, Segment};

use super::{Ending, Seen};
use crate::capacity::play;
use crate::smallest_capacity;

pub struct InProcess {
    pub budget_bytes: u64,
    /// Free segments that the process had cached, as a fresh process would, and that trials run without.
    pub cached: Vec<Segment>,
}

impl InProcess {
    /// `peak_bytes` is `None` for a trial that ran out, whose `history` ends with the request that failed. One that
    /// ran still fails if it would not have run with the cache of a fresh process.
    pub fn seen(&self, peak_bytes: Option<u64>, history: Option<&History>) -> Seen {
        let (alone, cached) =
            (history.map(|it| it.workload(&[])), history.map(|it| it.workload(&self.cached)));
        let fits = |workload: &_| play(workload, self.budget_bytes, |_, bytes| bytes).is_some();
        // Where the model refuses what just ran, it does not describe this allocator and has no say.
        let needs_empty_cache =
            !self.cached.is_empty() && alone.as_ref().is_some_and(fits) && !cached.as_ref().is_some_and(fits);
        let (ending, workload) = match peak_bytes {
            Some(_) if !needs_empty_cache => (Ending::Fitted, alone),
            _ => (Ending::OutOfMemory { needed_bytes: 0 }, cached),
        };
        Seen {
            ending,
            workload,
            peaks: Peaks::all(peak_bytes.unwrap_or(0)),
            is_final: true,
            ..Seen::default()
        }
    }
}

/// About the least memory in which a trial would have run.
pub fn needed_bytes(history: &History) -> u64 {
    smallest_capacity(&history.workload(&[]))
}

#[cfg(test)]
mod tests {
    use memfit_device::MIB;
    use memfit_trace::TieBreak;

    use super::*;

    #[test]
    fn a_size_that_ran_only_because_the_cache_was_emptied_fails() {
        let allocate = |address, mib: u64| Event::Allocate { address, bytes: mib * MIB, stream: 0 };
        let history = History {
            segments: Vec::new(),
            events: vec![allocate(1, 10), allocate(2, 80)],
            expandable: false,
            tie_break: TieBreak::default(),
            was_full: false,
        };
        let blocks = vec![Block { address: 0, bytes: 60 * MIB, live: false }];
        let mut process = InProcess { budget_bytes: 100 * MIB, cached: Vec::new() };
        assert_eq!(process.seen(Some(0), Some(&history)).ending, Ending::Fitted);
        process.cached = vec![Segment { stream: 0, small: false, blocks }];
        assert_ne!(process.seen(Some(0), Some(&history)).ending, Ending::Fitted);
    }
}
