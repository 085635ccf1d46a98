//! The requests that an allocator received, in order, without the addresses that it chose.

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Request {
    Allocate {
        bytes: u64,
        stream: u64,
    },
    /// Frees the allocation with this number, counted from 0 in the order they were made.
    Free {
        allocation: usize,
    },
    /// The job called `empty_cache`.
    ReleaseCache,
}

/// Which of two free blocks of equal size PyTorch's allocator takes. It depends on the version.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum TieBreak {
    #[default]
    LowestAddress,
    OldestSegment,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Workload {
    pub requests: Vec<Request>,
    /// The job had PyTorch's expandable segments on.
    pub expandable: bool,
    pub tie_break: TieBreak,
}

impl Workload {
    /// The size of each allocation, by its number.
    pub fn sizes(&self) -> impl Iterator<Item = u64> {
        self.requests.iter().filter_map(|request| match request {
            Request::Allocate { bytes, .. } => Some(*bytes),
            _ => None,
        })
    }
}
