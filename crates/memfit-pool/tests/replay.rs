//! Placement and limits, on the imaginary backing.

#[path = "../src/tests/random.rs"]
mod random;

use std::sync::mpsc;

use memfit_pool::{Error, Limit, Pool, Shortage, Stream};
use random::Random;

const MIB: usize = 1 << 20;

fn quiet_pool(limit: Limit) -> Pool {
    let pool = Pool::imaginary();
    pool.on_leak(|_| ());
    pool.set_limit(limit).unwrap();
    pool
}

fn take(pool: &Pool, bytes: usize) -> Result<usize, Error> {
    pool.allocate(bytes, Stream::DEFAULT, 0)
}

/// The addresses that a seeded job gets.
fn replay(pool: &Pool, seed: u64) -> Result<Vec<usize>, Error> {
    let (mut random, mut live, mut addresses) = (Random(seed), Vec::new(), Vec::new());
    for _ in 0..2000 {
        let address = pool.allocate(random.size(31), Stream(random.below(8) / 6), 0)?;
        addresses.push(address);
        live.push(address);
        while live.len() > random.below(3000) {
            pool.free(live.swap_remove(random.below(live.len())))?;
        }
    }
    Ok(addresses)
}

#[test]
fn one_replay_finds_the_smallest_limit() {
    for seed in 0..10 {
        let pool = quiet_pool(Limit::None);
        let addresses = replay(&pool, seed).unwrap();
        let smallest = pool.stats().peak_needed_bytes;
        assert!(smallest < pool.stats().peak_held_bytes);

        let tight = quiet_pool(Limit::Bytes(smallest));
        assert_eq!(replay(&tight, seed), Ok(addresses));
        assert_eq!(tight.stats().peak_held_bytes, smallest);
        assert!(matches!(replay(&quiet_pool(Limit::Bytes(smallest - 1)), seed), Err(Error::OutOfMemory(_))));
    }
}

#[test]
fn blocks_are_split_to_size_and_merge_again() {
    let pool = quiet_pool(Limit::None);
    let [a, b, c, d] = [1, 1500, 0, 512].map(|bytes| take(&pool, bytes).unwrap());
    assert_eq!([b - a, c - b, d - c], [512, 1536, 512]);
    for address in [a, c, b] {
        pool.free(address).unwrap();
    }
    assert_eq!(take(&pool, d - a), Ok(a));
}

#[test]
fn scattered_holes_do_not_refuse_what_the_limit_allows() {
    let pool = quiet_pool(Limit::Bytes(200 * MIB));
    let blocks: Vec<usize> = (0..100).map(|_| take(&pool, 2 * MIB).unwrap()).collect();
    for address in blocks.iter().step_by(2) {
        pool.free(*address).unwrap();
    }
    take(&pool, 100 * MIB).unwrap();
    assert_eq!((pool.stats().pages_mapped, pool.stats().pages_moved), (100, 50));
}

#[test]
fn a_refusal_gives_the_figures() {
    let pool = quiet_pool(Limit::Bytes(10 * MIB));
    take(&pool, 5 * MIB).unwrap();
    assert_eq!(
        take(&pool, 6 * MIB).unwrap_err().to_string(),
        "out of memory: a request for 6.00 MiB would pass the pool's limit \
         (5.00 MiB live, 6.00 MiB held, limit 10.00 MiB)"
    );
    take(&pool, 5 * MIB).unwrap();
    assert_eq!((pool.stats().allocations, pool.stats().refusals), (2, 1));
}

#[test]
fn absurd_requests_are_refused() {
    for (limit, cause) in [(Limit::None, Shortage::Addresses), (Limit::Bytes(8 * MIB), Shortage::Limit)] {
        let pool = quiet_pool(limit);
        take(&pool, 1).unwrap();
        for bytes in [usize::MAX, usize::MAX - 511, 1 << 63, 1 << 46] {
            assert!(matches!(take(&pool, bytes), Err(Error::OutOfMemory(refusal)) if refusal.cause == cause));
        }
        pool.allocate(MIB, Stream(usize::MAX), u64::MAX).unwrap();
        assert!(
            [0, 1, usize::MAX].iter().all(|address| pool.free(*address).is_err() && !pool.contains(*address))
        );
    }
}

#[test]
fn bad_limits_leave_the_old_one() {
    let pool = quiet_pool(Limit::Bytes(8 * MIB));
    take(&pool, 3 * MIB).unwrap();
    for fraction in [0.0, -1.0, 1.01, f64::NAN] {
        assert!(matches!(pool.set_limit(Limit::Fraction(fraction)), Err(Error::InvalidFraction { .. })));
    }
    assert!(matches!(pool.set_limit(Limit::Fraction(0.5)), Err(Error::Unavailable { .. })));
    assert!(matches!(pool.set_limit(Limit::Bytes(3 * MIB)), Err(Error::LimitTooLow { .. })));
    assert_eq!(pool.stats().limit_bytes, Some(8 * MIB));
}

#[test]
fn peaks_can_be_reset() {
    let pool = quiet_pool(Limit::None);
    let peaks = || {
        let stats = pool.stats();
        [stats.peak_live_bytes, stats.peak_needed_bytes, stats.peak_held_bytes].map(|bytes| bytes / MIB)
    };
    take(&pool, 3 * MIB).unwrap();
    pool.free(take(&pool, 10 * MIB).unwrap()).unwrap();
    assert_eq!(peaks(), [13, 14, 14]);
    pool.reset_peaks();
    assert_eq!(peaks(), [3, 4, 14]);
    assert_eq!(pool.trim(), Ok(10 * MIB));
    pool.reset_peaks();
    assert_eq!(peaks(), [3, 4, 4]);
}

#[test]
fn thousands_of_streams_and_blocks_are_kept_apart() {
    let pool = quiet_pool(Limit::None);
    let addresses: Vec<usize> =
        (0..50_000).map(|n| pool.allocate(n, Stream(n % 5000), n as u64).unwrap()).collect();
    for (n, address) in addresses.into_iter().enumerate() {
        let block = pool.free(address).unwrap();
        assert_eq!((block.bytes, block.stream, block.label), (n, Stream(n % 5000), n as u64));
    }
    assert_eq!(pool.stats().needed_bytes, 0);
}

#[test]
fn a_dropped_pool_reports_what_is_live() {
    let (pool, (sender, receiver)) = (Pool::imaginary(), mpsc::channel());
    pool.on_leak(move |blocks| sender.send(blocks.to_vec()).unwrap());
    let [_, freed, _] =
        [(10, 1), (20, 2), (30, 3)].map(|(bytes, label)| pool.allocate(bytes, Stream(4), label));
    pool.free(freed.unwrap()).unwrap();
    drop(pool);
    let leaks: Vec<_> = receiver.recv().unwrap().iter().map(|block| (block.bytes, block.label)).collect();
    assert_eq!(leaks, [(10, 1), (30, 3)]);
}
