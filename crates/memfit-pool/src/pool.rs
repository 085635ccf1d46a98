//! The public face of the allocator: one lock around it, and a report when it ends.

use std::cmp::Reverse;
use std::fmt;
use std::io::{self, Write};
use std::ops::Range;
use std::sync::{Mutex, MutexGuard, PoisonError};

use crate::allocator::Allocator;
use crate::backing::cuda::Cuda;
use crate::backing::cuda::driver::Driver;
use crate::backing::host::Host;
use crate::backing::{Backing, Imaginary, Layout, card_page_bytes};
use crate::error::Size;
use crate::{Block, Error, Limit, Stats, Stream};

const HOST_HEADROOM: f64 = 1.0 / 16.0;
const LEAKS_LISTED: usize = 20;

type LeakHandler = Box<dyn FnOnce(&[Block]) + Send>;

struct State {
    allocator: Allocator,
    on_leak: Option<LeakHandler>,
}

/// A range of addresses, backed by memory as blocks need it. Any thread may call any method.
///
/// Dropping it gives every page back, so no address from it may be used afterwards.
pub struct Pool {
    addresses: Range<usize>,
    state: Mutex<State>,
}

impl Pool {
    /// A pool of host memory. Blocks are aligned to 64 bytes, and their contents start out arbitrary.
    ///
    /// After a `fork`, the child has a working copy of its own: see [`Pool::lock`].
    pub fn host() -> Result<Self, Error> {
        let (host, layout) = Host::new()?;
        let pool = Self::over(host, layout);
        pool.set_headroom(Some(HOST_HEADROOM));
        Ok(pool)
    }

    /// A pool on the CUDA device with this ordinal, in its primary context. Blocks are aligned to 512 bytes.
    ///
    /// This loads and initialises the driver. In a forked child, and once the process is exiting, the pool
    /// no longer calls it: frees succeed, and whatever needs the driver gives [`Error::Unavailable`].
    ///
    /// **This backing has run only on stand-in drivers, and not on a real card.**
    pub fn cuda(ordinal: u32) -> Result<Self, Error> {
        let (cuda, layout) = Cuda::new(Driver::load()?, ordinal)?;
        Ok(Self::over(cuda, layout))
    }

    /// A pool of 64 TiB of addresses with nothing behind them, which places blocks as a CUDA pool does.
    ///
    /// Placement does not depend on the limit, so one replay finds the smallest limit that a job fits in.
    ///
    /// ```
    /// use memfit_pool::{Pool, Stream};
    ///
    /// let pool = Pool::imaginary();
    /// let weights = pool.allocate(60 << 30, Stream::DEFAULT, 0)?;
    /// pool.free(weights)?;
    /// assert_eq!(pool.stats().peak_needed_bytes, 60 << 30);
    /// # Ok::<(), memfit_pool::Error>(())
    /// ```
    pub fn imaginary() -> Self {
        Self::over(Imaginary, Imaginary::LAYOUT)
    }

    /// As [`Self::imaginary`], with the pages that the pool has on a card of this size.
    pub fn imaginary_card(capacity_bytes: usize) -> Self {
        Self::over(Imaginary, Layout { page_bytes: card_page_bytes(capacity_bytes), ..Imaginary::LAYOUT })
    }

    pub(crate) fn over(backing: impl Backing + 'static, layout: Layout) -> Self {
        Self {
            addresses: layout.base..layout.base + layout.range_bytes,
            state: Mutex::new(State { allocator: Allocator::new(Box::new(backing), layout), on_leak: None }),
        }
    }

    /// Allocates a block for work on `stream`, and returns its address. The label is the caller's to choose.
    ///
    /// A request for 0 bytes gets an address of its own too. On a card, a request that has to move idle
    /// pages first waits for the device.
    pub fn allocate(&self, bytes: usize, stream: Stream, label: u64) -> Result<usize, Error> {
        self.lock().allocate(bytes, stream, label)
    }

    /// Frees the block that starts at `address`, and says what it was. Its pages stay with the pool.
    ///
    /// Work that is already queued on the block's stream may go on using it. The only error is
    /// [`Error::NotLive`]. A second free of an address that has since been given out again frees the new block.
    pub fn free(&self, address: usize) -> Result<Block, Error> {
        self.lock().free(address)
    }

    /// Notes that another stream uses the block that starts at `address`.
    ///
    /// Once the block is freed, it is not reused until that stream has done the work it had by then.
    pub fn record_stream(&self, address: usize, stream: Stream) -> Result<(), Error> {
        self.lock().0.allocator.record_stream(address, stream)
    }

    /// The live block that starts at `address`.
    pub fn block(&self, address: usize) -> Option<Block> {
        self.lock().0.allocator.block(address)
    }

    /// Whether `address` is in this pool's range, live or not. It takes no lock.
    #[inline]
    pub fn contains(&self, address: usize) -> bool {
        self.addresses.contains(&address)
    }

    /// Sets the limit, and gives back idle pages to get within it. On an error, the old limit stays.
    ///
    /// ```
    /// use memfit_pool::{Error, Limit, Pool, Stream};
    ///
    /// let pool = Pool::host()?;
    /// pool.set_limit(Limit::Bytes(64 << 20))?;
    /// let Err(Error::OutOfMemory(refusal)) = pool.allocate(65 << 20, Stream::DEFAULT, 0) else { panic!() };
    /// assert_eq!(refusal.limit_bytes, Some(64 << 20));
    /// # Ok::<(), Error>(())
    /// ```
    pub fn set_limit(&self, limit: Limit) -> Result<(), Error> {
        self.lock().0.allocator.set_limit(limit)
    }

    /// Sets how far the pool grows beyond need before it moves idle pages instead.
    ///
    /// With `Some(0.1)` it holds up to 10% more than the most it has needed since the last trim, or 8 MiB
    /// more if that is larger. With `None` it grows until the limit or the system stops it. A host pool
    /// starts with 1/16, since moving a page is cheap there. The others start with `None`.
    pub fn set_headroom(&self, headroom: Option<f64>) {
        self.lock().0.allocator.headroom = headroom;
    }

    /// Gives every idle page back to the system, and returns their size. On a card, it waits for the device.
    pub fn trim(&self) -> Result<usize, Error> {
        self.lock().0.allocator.trim()
    }

    /// The pool's figures.
    pub fn stats(&self) -> Stats {
        self.lock().stats()
    }

    /// Lowers each peak to the present figure.
    pub fn reset_peaks(&self) {
        self.lock().0.allocator.reset_peaks();
    }

    /// The live blocks, by address.
    pub fn live_blocks(&self) -> Vec<Block> {
        self.lock().0.allocator.live_blocks()
    }

    /// Sets what is called if blocks are still live when the pool is dropped, just before their memory goes.
    /// Without it, they are listed on standard error.
    ///
    /// ```
    /// use memfit_pool::{Pool, Stream};
    ///
    /// let pool = Pool::imaginary();
    /// pool.on_leak(|blocks| assert_eq!((blocks[0].bytes, blocks[0].label), (100, 7)));
    /// pool.allocate(100, Stream::DEFAULT, 7)?;
    /// # Ok::<(), memfit_pool::Error>(())
    /// ```
    pub fn on_leak(&self, handler: impl FnOnce(&[Block]) + Send + 'static) {
        // The old handler is dropped outside the lock.
        let _old = self.lock().0.on_leak.replace(Box::new(handler));
    }

    /// Keeps other threads out until the guard is dropped. Calling the pool itself meanwhile deadlocks.
    ///
    /// Use it to make many calls for one lock, or hold it across a `fork` and drop it in both processes,
    /// so that the child does not inherit a pool that another thread was changing.
    #[inline]
    pub fn lock(&self) -> Locked<'_> {
        // A caller's panic under the guard comes between the allocator's calls, so its state is whole.
        Locked(self.state.lock().unwrap_or_else(PoisonError::into_inner))
    }

    #[cfg(test)]
    pub(crate) fn check(&self) {
        self.lock().0.allocator.check();
    }
}

impl Drop for Pool {
    fn drop(&mut self) {
        let state = self.state.get_mut().unwrap_or_else(PoisonError::into_inner);
        let leaks = state.allocator.live_blocks();
        match state.on_leak.take() {
            _ if leaks.is_empty() => {}
            Some(handler) => handler(&leaks),
            None => _ = list_leaks(leaks, &mut io::stderr().lock()),
        }
    }
}

pub(crate) fn list_leaks(mut leaks: Vec<Block>, out: &mut impl Write) -> io::Result<()> {
    let total = Size(leaks.iter().map(|block| block.bytes).sum());
    let noun = if leaks.len() == 1 { "block" } else { "blocks" };
    writeln!(out, "memfit-pool: dropped with {total} still live in {} {noun}", leaks.len())?;
    leaks.sort_by_key(|block| Reverse(block.bytes));
    for block in leaks.iter().take(LEAKS_LISTED) {
        writeln!(out, "  {}, label {}", Size(block.bytes), block.label)?;
    }
    if leaks.len() > LEAKS_LISTED {
        writeln!(out, "  and {} more", leaks.len() - LEAKS_LISTED)?;
    }
    Ok(())
}

impl fmt::Debug for Pool {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Range { start, end } = self.addresses;
        write!(out, "Pool({start:#x}..{end:#x})")
    }
}

/// Sole use of a pool, from [`Pool::lock`].
#[must_use = "the pool is unlocked when this is dropped"]
pub struct Locked<'pool>(MutexGuard<'pool, State>);

impl Locked<'_> {
    /// As [`Pool::allocate`].
    #[inline]
    pub fn allocate(&mut self, bytes: usize, stream: Stream, label: u64) -> Result<usize, Error> {
        self.0.allocator.allocate(bytes, stream, label)
    }

    /// As [`Pool::free`].
    #[inline]
    pub fn free(&mut self, address: usize) -> Result<Block, Error> {
        self.0.allocator.free(address)
    }

    /// As [`Pool::stats`].
    pub fn stats(&self) -> Stats {
        self.0.allocator.stats()
    }
}

impl fmt::Debug for Locked<'_> {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.debug_tuple("Locked").field(&self.stats()).finish()
    }
}
