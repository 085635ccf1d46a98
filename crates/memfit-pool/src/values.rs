//! The plain values that go into a pool and come out of it.

/// A queue of device work: the value of a `CUstream` or `cudaStream_t`.
///
/// A host pool has no use for streams, and an imaginary one takes any numbers. The handle for CUDA's
/// per-thread default stream names a different queue on each thread, so it must not be used here.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Stream(pub usize);

impl Stream {
    /// CUDA's legacy default stream, and the one to use for host memory.
    pub const DEFAULT: Self = Self(0);
}

/// The most memory that a pool may hold. It holds whole pages, so it keeps to the multiple of 2 MiB below.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
#[non_exhaustive]
pub enum Limit {
    /// As much as the system will give.
    #[default]
    None,
    /// This many bytes.
    Bytes(usize),
    /// This share of [`Stats::capacity_bytes`]: above 0, and at most 1.
    Fraction(f64),
}

/// An allocation.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Block {
    /// Where it starts.
    pub address: usize,
    /// The size that was asked for.
    pub bytes: usize,
    /// The stream that it was allocated on.
    pub stream: Stream,
    /// The caller's own number for it.
    pub label: u64,
}

/// A pool's figures at one moment. Always, live ≤ needed ≤ held ≤ limit.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Stats {
    /// The sum of the live blocks, at the sizes asked for.
    pub live_bytes: usize,
    /// The number of live blocks.
    pub live_blocks: usize,
    /// The size of the pages that blocks touch. That includes freed blocks that wait for another stream.
    pub needed_bytes: usize,
    /// The size of the pages that have memory behind them, idle ones included.
    pub held_bytes: usize,
    /// The most that `live_bytes` has been since the peaks were reset.
    pub peak_live_bytes: usize,
    /// The most that `needed_bytes` has been: the smallest limit that would have refused nothing.
    pub peak_needed_bytes: usize,
    /// The most that `held_bytes` has been.
    pub peak_held_bytes: usize,
    /// The limit, if there is one.
    pub limit_bytes: Option<usize>,
    /// The size of the card, or of the machine or its control group. An imaginary pool has none.
    pub capacity_bytes: Option<usize>,
    /// The number of requests that were met.
    pub allocations: u64,
    /// The number of requests that ended in [`Error::OutOfMemory`](crate::Error::OutOfMemory).
    pub refusals: u64,
    /// The number of times that a run of new pages was mapped, or one idle page moved.
    pub map_calls: u64,
    /// The number of pages taken from the system.
    pub pages_mapped: u64,
    /// The number of times that an idle page was moved to another address.
    pub pages_moved: u64,
    /// The number of pages given back.
    pub pages_released: u64,
}
