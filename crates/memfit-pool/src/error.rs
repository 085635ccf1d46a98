//! What can go wrong. After any error the pool is intact, and may be used again.

use std::fmt;

/// Why the pool could not do what it was asked.
#[derive(Clone, Debug, PartialEq, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// A request was refused. It may succeed once other blocks are freed.
    #[error(transparent)]
    OutOfMemory(#[from] OutOfMemory),

    /// No live block starts at this address: a double free, or memory from elsewhere.
    #[error("no live block starts at {address:#x}: it was freed already, or did not come from this pool")]
    #[non_exhaustive]
    NotLive {
        /// The address that was passed.
        address: usize,
    },

    /// The new limit is less than live blocks need, so the old one stays.
    #[error("cannot set a limit of {}: live blocks already need {}", Size(*limit_bytes), Size(*needed_bytes))]
    #[non_exhaustive]
    LimitTooLow {
        /// The limit that was asked for.
        limit_bytes: usize,
        /// The size of the pages that live blocks touch.
        needed_bytes: usize,
    },

    /// A [`Limit::Fraction`](crate::Limit::Fraction) that is not above 0 and at most 1.
    #[error("a limit of {fraction} is not a fraction of the memory: use a number above 0 and at most 1")]
    #[non_exhaustive]
    InvalidFraction {
        /// The fraction that was passed.
        fraction: f64,
    },

    /// Something that the call needs is not there, such as the CUDA driver.
    #[error("{reason}")]
    #[non_exhaustive]
    Unavailable {
        /// What is missing, in words.
        reason: String,
    },

    /// The operating system or the CUDA driver failed, for a reason other than a lack of memory.
    #[error("{call} failed with error {code}: {message}")]
    #[non_exhaustive]
    Backing {
        /// The function that failed.
        call: &'static str,
        /// Its `errno` or `CUresult`.
        code: i32,
        /// What the code means.
        message: String,
    },
}

/// A refused request, and how the pool stood.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct OutOfMemory {
    /// The size of the request.
    pub requested_bytes: usize,
    /// The sum of the live blocks.
    pub live_bytes: usize,
    /// The memory that the pool held.
    pub held_bytes: usize,
    /// The limit, if there was one.
    pub limit_bytes: Option<usize>,
    /// What ran out.
    pub cause: Shortage,
}

/// What a refused request ran out of.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Shortage {
    /// The pool's own limit.
    Limit,
    /// The memory of the machine or the card.
    Memory,
    /// The pool's range of addresses, which is many times larger than the memory.
    Addresses,
}

impl fmt::Display for OutOfMemory {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let why = match self.cause {
            Shortage::Limit => "would pass the pool's limit",
            Shortage::Memory => "is more than the system can supply",
            Shortage::Addresses => "does not fit in the pool's address range",
        };
        let (requested, live, held) =
            (Size(self.requested_bytes), Size(self.live_bytes), Size(self.held_bytes));
        write!(out, "out of memory: a request for {requested} {why} ({live} live, {held} held, ")?;
        match self.limit_bytes {
            Some(limit) => write!(out, "limit {})", Size(limit)),
            None => write!(out, "no limit)"),
        }
    }
}

impl std::error::Error for OutOfMemory {}

/// A byte count, shown in binary units.
pub(crate) struct Size(pub usize);

impl fmt::Display for Size {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let units = [("TiB", 40), ("GiB", 30), ("MiB", 20), ("KiB", 10)];
        match units.into_iter().find(|(_, bits)| self.0 >> bits > 0) {
            Some((unit, bits)) => write!(out, "{:.2} {unit}", self.0 as f64 / (1_u64 << bits) as f64),
            None => write!(out, "{} B", self.0),
        }
    }
}
