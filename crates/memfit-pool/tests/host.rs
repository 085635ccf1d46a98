//! The host backing, on real memory.

#![allow(unsafe_code)]

#[path = "../src/tests/random.rs"]
mod random;

use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, Ordering};
use std::{ptr, thread};

use memfit_pool::{Error, Limit, Pool, Shortage, Stream};
use random::Random;

const MIB: usize = 1 << 20;
const SMALL_PAGE: usize = 4096;

/// A block whose ends, and a byte in every 4 KiB, hold a mark.
struct Marked {
    address: usize,
    bytes: usize,
    mark: u8,
}

impl Marked {
    fn new(pool: &Pool, bytes: usize, mark: u8) -> Result<Self, Error> {
        let block = Self { address: pool.allocate(bytes, Stream::DEFAULT, mark.into())?, bytes, mark };
        assert!(block.address.is_multiple_of(64));
        // SAFETY: the block is ours.
        block.places().for_each(|place| unsafe { place.write(mark) });
        Ok(block)
    }

    fn places(&self) -> impl Iterator<Item = *mut u8> {
        let offsets = (0..self.bytes).step_by(SMALL_PAGE).chain(self.bytes.checked_sub(1));
        offsets.map(|offset| ptr::with_exposed_provenance_mut(self.address + offset))
    }

    fn free(self, pool: &Pool) {
        // SAFETY: the block is still ours.
        assert!(self.places().all(|place| unsafe { place.read() } == self.mark));
        assert_eq!(pool.free(self.address).unwrap().label, self.mark.into());
    }
}

/// How much of a range is in memory, or `None` if it is not mapped.
fn resident_bytes(start: usize, bytes: usize) -> Option<usize> {
    let mut pages = vec![0_u8; bytes / SMALL_PAGE];
    // SAFETY: it writes a byte for each page.
    let status = unsafe { libc::mincore(ptr::without_provenance_mut(start), bytes, pages.as_mut_ptr()) };
    (status == 0).then(|| pages.iter().filter(|page| *page & 1 == 1).count() * SMALL_PAGE)
}

fn page_faults() -> i64 {
    // SAFETY: zeros are a valid `rusage`, which the call fills in.
    unsafe {
        let mut usage: libc::rusage = std::mem::zeroed();
        libc::getrusage(libc::RUSAGE_THREAD, &raw mut usage);
        usage.ru_minflt
    }
}

/// Whether `work` says yes in a forked child, within ten seconds.
fn in_child(lock: impl Sized, work: impl FnOnce() -> bool) -> bool {
    // SAFETY: the child runs only `work`, and leaves without unwinding or exit handlers.
    unsafe {
        let child = libc::fork();
        drop(lock);
        if child == 0 {
            libc::alarm(10);
            let passed = std::panic::catch_unwind(std::panic::AssertUnwindSafe(work)).unwrap_or(false);
            libc::_exit((!passed).into());
        }
        let mut status = -1;
        libc::waitpid(child, &raw mut status, 0);
        status == 0
    }
}

/// Another test's fork would make this one's pages fault again, and its mappings could take a dropped pool's place.
static ALONE: Mutex<()> = Mutex::new(());

#[test]
fn threads_keep_their_contents_and_free_each_others_blocks() {
    let _alone = ALONE.lock();
    let (pool, exchange) = (Pool::host().unwrap(), Mutex::new(Vec::new()));
    pool.set_limit(Limit::Bytes(48 * MIB)).unwrap();
    thread::scope(|scope| {
        for seed in 0..6 {
            let (pool, exchange, mut random) = (&pool, &exchange, Random(seed));
            scope.spawn(move || {
                for round in 0..4000 {
                    match Marked::new(pool, random.size(23), random.below(256) as u8) {
                        Ok(block) => exchange.lock().unwrap().push(block),
                        Err(error) => assert!(matches!(error, Error::OutOfMemory(_)), "{error}"),
                    }
                    let mut blocks = exchange.lock().unwrap();
                    let index = random.below(blocks.len().max(1));
                    let taken = (blocks.len() > 40).then(|| blocks.swap_remove(index));
                    drop(blocks);
                    if let Some(block) = taken {
                        block.free(pool);
                    }
                    if round % 500 == 0 {
                        pool.trim().unwrap();
                    }
                }
            });
        }
    });
    exchange.into_inner().unwrap().into_iter().for_each(|block| block.free(&pool));
    let stats = pool.stats();
    assert!(stats.refusals > 0 && stats.pages_moved > 0 && stats.peak_held_bytes <= 48 * MIB, "{stats:?}");
    assert_eq!((stats.live_bytes, stats.live_blocks, stats.needed_bytes), (0, 0, 0));
    assert_eq!(pool.trim(), Ok(stats.held_bytes));
}

#[test]
fn memory_goes_back_on_trim_and_on_drop() {
    let _alone = ALONE.lock();
    let pool = Pool::host().unwrap();
    pool.on_leak(|_| ());
    let [kept, freed] = [8, 24].map(|mib| Marked::new(&pool, mib * MIB, 1).unwrap());
    freed.free(&pool);
    assert_eq!(resident_bytes(kept.address, 64 * MIB), Some(32 * MIB));
    assert_eq!(pool.trim(), Ok(24 * MIB));
    assert_eq!(resident_bytes(kept.address, 64 * MIB), Some(8 * MIB));
    drop(pool);
    assert_eq!(resident_bytes(kept.address, 8 * MIB), None);
}

#[test]
fn with_no_limit_growing_blocks_reuse_idle_pages_and_take_no_faults() {
    let _alone = ALONE.lock();
    let pool = Pool::host().unwrap();
    let mut start = 0;
    // Each block is too large for the hole that the last one left, so addresses run far beyond need.
    let mut step = || {
        let mut pins = Vec::new();
        for mib in (20..40).step_by(2) {
            let block = Marked::new(&pool, mib * MIB, 1).unwrap();
            start = pins.first().map_or(block.address, |_| start);
            pins.push(Marked::new(&pool, mib * MIB, 2).unwrap());
            block.free(&pool);
            if pins.len() > 2 {
                pins.remove(0).free(&pool);
            }
        }
        for pin in pins {
            pin.free(&pool);
        }
    };
    step();
    step();
    let before = (page_faults(), pool.stats());
    step();
    let (faults, stats) = (page_faults() - before.0, pool.stats());
    assert!(stats.pages_moved > before.1.pages_moved && stats.pages_mapped == before.1.pages_mapped);
    assert!(faults < 5, "{faults}");
    assert!(stats.peak_held_bytes as f64 <= 1.1 * stats.peak_live_bytes as f64, "{stats:?}");
    assert!(resident_bytes(start, 1024 * MIB).unwrap() <= stats.held_bytes);
}

#[test]
fn a_forked_child_has_a_working_copy_while_another_thread_allocates() {
    let _alone = ALONE.lock();
    let (pool, is_done) = (Pool::host().unwrap(), AtomicBool::new(false));
    let inherited = Marked::new(&pool, 3 * MIB, 7).unwrap();
    let passed = thread::scope(|scope| {
        scope.spawn(|| {
            while !is_done.load(Ordering::Relaxed) {
                Marked::new(&pool, 1000, 1).unwrap().free(&pool);
            }
        });
        let child = || {
            Marked { ..inherited }.free(&pool);
            Marked::new(&pool, 5 * MIB, 9).unwrap().free(&pool);
            pool.trim().is_ok()
        };
        let passed = (0..10).all(|_| in_child(pool.lock(), child));
        is_done.store(true, Ordering::Relaxed);
        passed
    });
    assert!(passed);
    inherited.free(&pool);
}

#[test]
fn the_limits_of_the_process_are_refusals() {
    let _alone = ALONE.lock();
    let lower = |resource, bytes: usize| {
        let limit = libc::rlimit { rlim_cur: bytes as u64, rlim_max: bytes as u64 };
        // SAFETY: it reads one `rlimit`.
        unsafe { libc::setrlimit(resource, &raw const limit) };
    };
    assert!(in_child((), || {
        lower(libc::RLIMIT_AS, 16 << 30);
        lower(libc::RLIMIT_DATA, 1 << 30);
        let pool = Pool::host().unwrap();
        let refused = pool.allocate(2 << 30, Stream::DEFAULT, 0);
        Marked::new(&pool, 4 * MIB, 1).unwrap().free(&pool);
        matches!(refused, Err(Error::OutOfMemory(refusal)) if refusal.cause == Shortage::Memory)
    }));
}

#[test]
fn a_fraction_is_of_the_machine() {
    let _alone = ALONE.lock();
    let pool = Pool::host().unwrap();
    pool.set_limit(Limit::Fraction(0.25)).unwrap();
    assert_eq!(pool.stats().limit_bytes.unwrap(), pool.stats().capacity_bytes.unwrap() / 4);
}
