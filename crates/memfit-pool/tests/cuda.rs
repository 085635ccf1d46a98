//! The CUDA backing on whatever `libcuda.so.1` is there. It needs an idle card of at most 2 GiB, such as
//! the null GPU's: `tests/test_pool_crate.py` runs it so.

#![allow(unsafe_code)]

use std::ffi::CStr;
use std::sync::OnceLock;
use std::thread;

use memfit_pool::{Error, Limit, Pool, Shortage, Stream};

const MIB: usize = 1 << 20;

/// Outlives `main`, as a framework's allocator does. It comes with a block that a second stream uses.
static LASTING: OnceLock<(Pool, usize)> = OnceLock::new();

/// Calls a driver function that takes up to three words.
fn driver(name: &CStr, [first, second, third]: [usize; 3]) -> i32 {
    // SAFETY: each use passes what that function takes, and spare registers are ignored.
    unsafe {
        let function = libc::dlsym(libc::dlopen(c"libcuda.so.1".as_ptr(), libc::RTLD_NOW), name.as_ptr());
        let function: extern "C" fn(usize, usize, usize) -> i32 = std::mem::transmute(function);
        function(first, second, third)
    }
}

/// The word that a driver function writes through its first argument.
fn ask(name: &CStr, second: usize) -> usize {
    let mut answer = 0_usize;
    assert_eq!(driver(name, [(&raw mut answer).expose_provenance(), second, 0]), 0, "{name:?}");
    answer
}

fn free_bytes() -> usize {
    let mut total = 0_usize;
    ask(c"cuMemGetInfo_v2", (&raw mut total).expose_provenance())
}

fn write(address: usize, word: usize) -> i32 {
    driver(c"cuMemcpyHtoD_v2", [address, (&raw const word).expose_provenance(), 8])
}

fn read(address: usize) -> usize {
    let mut word = 0_usize;
    assert_eq!(driver(c"cuMemcpyDtoH_v2", [(&raw mut word).expose_provenance(), address, 8]), 0);
    word
}

fn cause(result: Result<usize, Error>) -> Shortage {
    match result.unwrap_err() {
        Error::OutOfMemory(refusal) => refusal.cause,
        error => panic!("{error}"),
    }
}

/// Ends the process with 0 if frees succeed, and the pool will not call the driver.
extern "C" fn exit_by_whether_the_pool_keeps_away() {
    let keeps_away = LASTING.get().is_some_and(|(pool, shared)| {
        let result = pool.free(*shared).and_then(|_| pool.allocate(64 * MIB, Stream::DEFAULT, 0));
        matches!(result, Err(Error::Unavailable { .. })) && pool.stats().live_blocks == 0
    });
    // SAFETY: nothing is left to do.
    unsafe { libc::_exit((!keeps_away).into()) }
}

#[test]
#[ignore = "needs a CUDA driver"]
fn from_first_call_to_exit() {
    // SAFETY: a plain handler. It is registered before the pool's own, and so runs after it.
    unsafe { libc::atexit(exit_by_whether_the_pool_keeps_away) };
    assert!(matches!(Pool::cuda(99), Err(Error::Backing { call: "cuDeviceGet", code: 101, .. })));
    let pool = Pool::cuda(0).unwrap();
    pool.on_leak(|_| ());
    assert_eq!(ask(c"cuCtxGetCurrent", 0), 0, "the pool leaves no context current");
    assert_eq!(driver(c"cuCtxPushCurrent_v2", [ask(c"cuDevicePrimaryCtxRetain", 0), 0, 0]), 0);
    let (at_start, side) = (free_bytes(), Stream(ask(c"cuStreamCreate", 1)));

    fills_the_card_and_moves_idle_pages(&pool, at_start);
    keeps_a_fraction_across_streams_and_threads(&pool, side);
    drop(pool);
    assert_eq!(free_bytes(), at_start, "a dropped pool gives back its live blocks too");

    let pool = Pool::cuda(0).unwrap();
    let shared = pool.allocate(100, Stream::DEFAULT, 0).unwrap();
    pool.record_stream(shared, side).unwrap();
    let mut status = -1;
    // SAFETY: the child uses only the pool, which no other thread has.
    unsafe {
        LASTING.set((pool, shared)).unwrap();
        let child = libc::fork();
        if child == 0 {
            exit_by_whether_the_pool_keeps_away();
        }
        libc::waitpid(child, &raw mut status, 0);
        if status != 0 {
            libc::_exit(2);
        }
    }
}

fn fills_the_card_and_moves_idle_pages(pool: &Pool, at_start: usize) {
    let take = |bytes| pool.allocate(bytes, Stream::DEFAULT, 0);
    let blocks: Vec<usize> = std::iter::from_fn(|| take(8 * MIB).ok()).collect();
    assert_eq!((blocks.len(), cause(take(8 * MIB))), (at_start / (8 * MIB), Shortage::Memory));
    assert_eq!(free_bytes(), at_start - pool.stats().held_bytes);
    assert!(blocks.iter().all(|address| write(*address, *address) == 0));

    let freed: usize = blocks.iter().step_by(2).map(|address| pool.free(*address).unwrap().bytes).sum();
    let large = take(freed).unwrap();
    assert!(pool.stats().pages_moved > 0);
    assert!((large..large + freed).step_by(2 * MIB).all(|address| write(address, 0) == 0));
    for address in blocks.into_iter().skip(1).step_by(2) {
        assert_eq!(read(address), address);
        pool.free(address).unwrap();
    }
    pool.free(large).unwrap();
    pool.trim().unwrap();
    assert_eq!(free_bytes(), at_start);
    assert_ne!(write(large, 0), 0, "trimmed pages are unmapped");
}

fn keeps_a_fraction_across_streams_and_threads(pool: &Pool, side: Stream) {
    pool.set_limit(Limit::Fraction(0.25)).unwrap();
    let quarter = pool.stats().capacity_bytes.unwrap() / 4 / (2 * MIB) * (2 * MIB);
    let first = pool.allocate(quarter, Stream::DEFAULT, 0).unwrap();
    assert_eq!(cause(pool.allocate(1, side, 0)), Shortage::Limit);
    pool.record_stream(first, side).unwrap();
    // A new thread has no current context.
    let on_new_thread = || pool.free(first).and_then(|_| pool.allocate(quarter, side, 0));
    let second = thread::scope(|scope| scope.spawn(on_new_thread).join().unwrap()).unwrap();
    assert_eq!((write(second + quarter - 8, 5), pool.stats().held_bytes), (0, quarter));
}
