//! What puts memory behind addresses. Every call to the operating system or the driver is below this module.

pub mod cuda;
pub mod host;

use std::ops::Range;

use crate::{Error, Stream};

/// A huge page on x86-64, and the granule of every CUDA card so far.
pub const PAGE_BYTES: usize = 2 << 20;
/// With larger ones, the pool would waste more than PyTorch's expandable segments on some real traces.
const LARGEST_CARD_PAGE_BYTES: usize = 8 << 20;
/// What PyTorch's CUDA allocator gives, and so what kernels may count on.
pub const DEVICE_ALIGNMENT: usize = 512;

/// Each page costs driver calls whenever it is mapped or moved, whatever its size. So a larger card has larger ones,
/// of at most a thousandth of it.
pub fn card_page_bytes(capacity_bytes: usize) -> usize {
    1 << (capacity_bytes / 1024).clamp(PAGE_BYTES, LARGEST_CARD_PAGE_BYTES).ilog2()
}

/// The addresses that a backing has reserved.
#[derive(Clone, Copy)]
pub struct Layout {
    pub base: usize,
    /// A whole number of pages.
    pub range_bytes: usize,
    /// A power of two.
    pub page_bytes: usize,
    /// A power of two, at most 4096.
    pub alignment: usize,
    /// The size of the machine's or the card's memory.
    pub capacity_bytes: Option<usize>,
}

#[derive(Debug)]
pub enum Failure {
    NoMemory(Error),
    Other(Error),
}

impl From<Failure> for Error {
    fn from(failure: Failure) -> Self {
        let (Failure::NoMemory(error) | Failure::Other(error)) = failure;
        error
    }
}

/// A point in a stream's work.
pub type Event = usize;

/// Pages are counted from the base. A call that fails has changed nothing.
/// Dropping a backing gives back all that it has. The defaults suit memory with no streams.
pub trait Backing: Send {
    fn map(&mut self, pages: Range<usize>) -> Result<(), Failure>;

    /// Gives a page's memory back. No work may be using it.
    fn unmap(&mut self, page: usize) -> Result<(), Failure>;

    /// Puts the memory of the pages that start at `from`, whose contents may be lost, behind others. No work may
    /// be using it.
    fn relocate(&mut self, from: usize, to: Range<usize>) -> Result<(), Failure>;

    /// The most pages that `relocate` takes at once.
    fn longest_move(&self) -> usize {
        1
    }

    /// Waits for all queued work.
    fn synchronize(&mut self) -> Result<(), Failure> {
        Ok(())
    }

    /// Marks the end of a stream's queued work.
    fn record(&mut self, _stream: Stream) -> Result<Event, Failure> {
        Ok(0)
    }

    fn has_happened(&mut self, _event: Event) -> Result<bool, Failure> {
        Ok(true)
    }

    fn discard(&mut self, _event: Event) {}
}

/// Addresses with nothing behind them, laid out as on a card.
pub struct Imaginary;

impl Imaginary {
    pub const LAYOUT: Layout = Layout {
        base: 1 << 48,
        range_bytes: 1 << 46,
        page_bytes: PAGE_BYTES,
        alignment: DEVICE_ALIGNMENT,
        capacity_bytes: None,
    };
}

impl Backing for Imaginary {
    fn map(&mut self, _pages: Range<usize>) -> Result<(), Failure> {
        Ok(())
    }

    fn unmap(&mut self, _page: usize) -> Result<(), Failure> {
        Ok(())
    }

    fn relocate(&mut self, _from: usize, _to: Range<usize>) -> Result<(), Failure> {
        Ok(())
    }
}

/// Reserves many times the memory, so that holes between blocks never use up the addresses.
/// Where addresses are rationed, it settles for less. Returns the base and the size.
fn reserve_amply(
    capacity_bytes: usize,
    page_bytes: usize,
    mut reserve: impl FnMut(usize) -> Result<usize, Failure>,
) -> Result<(usize, usize), Failure> {
    let mut bytes = (capacity_bytes * 8).max(256 << 30).next_power_of_two();
    loop {
        match reserve(bytes) {
            Err(Failure::NoMemory(_)) if bytes > 16 * page_bytes => bytes /= 2,
            result => return Ok((result?, bytes)),
        }
    }
}
