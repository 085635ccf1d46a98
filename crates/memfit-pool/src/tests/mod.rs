//! The allocator and the CUDA backing together, on a card that checks how it is used.

mod card;
mod random;
mod shadow;

use std::collections::BTreeSet;

use card::{Card, card};
use shadow::Shadow;

use crate::backing::PAGE_BYTES;
use crate::backing::cuda::driver::OUT_OF_MEMORY;
use crate::pool::list_leaks;
use crate::{Error, Limit, Pool, Shortage, Stream};

const UNKNOWN_ERROR: i32 = 999;

fn run(card: Card, seed: u64, steps: usize) -> Result<Shadow, Error> {
    let mut shadow = Shadow::new(card.open()?, seed, 1 + seed as usize % 3);
    shadow.pool.set_headroom([None, Some(0.0)][seed as usize % 2]);
    for _ in 0..steps {
        shadow.step();
        shadow.check();
    }
    Ok(shadow)
}

#[test]
fn random_use_agrees_with_a_shadow_map() {
    let (mut causes, mut moves) = (Vec::new(), 0);
    for seed in 0..60 {
        let mut test_card = Card::of(64);
        test_card.foreign_pages = seed as usize % 5 * 8;
        if seed % 4 == 0 {
            // So few addresses that lanes must take them from each other.
            test_card.most_addresses = 32 * PAGE_BYTES;
        }
        let mut shadow = run(test_card, seed, 800).unwrap();
        assert_eq!(shadow.failures, 0);
        causes.append(&mut shadow.refusals);
        moves += shadow.pool.stats().pages_moved;
        if seed % 2 == 0 {
            shadow.free_all();
            shadow.pool.trim().unwrap();
            shadow.pool.check();
            assert_eq!(card(|card| card.used_pages()), 0);
        }
        drop(shadow);
        card(|card| card.assert_empty());
    }
    assert!(
        [Shortage::Limit, Shortage::Memory, Shortage::Addresses].iter().all(|cause| causes.contains(cause))
    );
    assert!(moves > 1000, "{moves}");
}

#[test]
fn the_pool_is_intact_after_a_failure_at_each_driver_call() {
    const SEED: u64 = 5;
    const STEPS: usize = 110;
    let shadow = run(Card::of(20), SEED, STEPS).unwrap();
    shadow.pool.trim().unwrap();
    let calls = card(|card| card.calls.clone());
    assert!(shadow.pool.stats().pages_moved > 0);
    drop(shadow);
    let exercised: BTreeSet<_> = calls.iter().collect();
    assert!(["cuMemUnmap", "cuMemRelease", "cuEventQuery"].iter().all(|name| exercised.contains(name)));

    let mut failures = 0;
    // Pushing a context starts each group of calls, and failing there is the same each time.
    let worth_failing =
        |(index, name): &(usize, &&str)| *index < 12 || !name.starts_with("cuCtxP") || index % 7 == 0;
    for (index, name) in calls.iter().enumerate().filter(worth_failing) {
        let may_run_out = ["cuMemCreate", "cuMemMap", "cuMemSetAccess", "cuMemAddressReserve"].contains(name);
        for status in [UNKNOWN_ERROR, OUT_OF_MEMORY].into_iter().take(1 + usize::from(may_run_out)) {
            let mut test_card = Card::of(20);
            test_card.fault = Some((index + 1, status));
            match run(test_card, SEED, STEPS) {
                Ok(mut shadow) => {
                    let _ = shadow.pool.trim();
                    shadow.check();
                    card(|card| card.fault = None);
                    failures += shadow.failures;
                    shadow.free_all();
                    shadow.pool.set_limit(Limit::None).unwrap();
                    shadow.pool.allocate(19 * PAGE_BYTES, Stream::DEFAULT, 0).unwrap();
                }
                Err(error) => {
                    assert!(matches!(error, Error::Backing { call, .. } if call == *name), "{error}");
                }
            }
            card(|card| card.assert_empty());
        }
    }
    assert!(failures > 100, "{failures}");
}

#[test]
fn a_steady_loop_makes_no_driver_call() {
    let pool = Card::of(1024).open().unwrap();
    let step = || {
        let mut random = random::Random(1);
        let mut live = Vec::new();
        for _ in 0..300 {
            live.push(pool.allocate(random.size(25), Stream::DEFAULT, 0).unwrap());
            if random.below(2) == 0 {
                pool.free(live.swap_remove(random.below(live.len()))).unwrap();
            }
        }
        for address in live {
            pool.free(address).unwrap();
        }
        card(|card| std::mem::take(&mut card.calls).len())
    };
    assert!(step() > 0);
    assert_eq!([step(), step(), step()], [0; 3]);
}

#[test]
fn more_streams_than_the_range_has_claims_for_settle_down() {
    let pool = Card::of(1024).open().unwrap();
    let step = || {
        for stream in (0..64).map(Stream) {
            let blocks = [100, 3 << 20].map(|bytes| pool.allocate(bytes, stream, 0).unwrap());
            assert!(blocks.into_iter().all(|address| pool.free(address).is_ok()));
        }
        pool.check();
        card(|card| std::mem::take(&mut card.calls).contains(&"cuCtxSynchronize"))
    };
    assert_eq!([step(), step()], [true, false]);
}

#[test]
fn a_shared_block_is_reused_once_the_other_stream_is_done() {
    let (pool, own, other) = (Card::of(8).open().unwrap(), Stream(1), Stream(2));
    let address = pool.allocate(1000, own, 0).unwrap();
    card(|card| card.launch(other, address..address + 1000));
    pool.record_stream(address, other).unwrap();
    pool.free(address).unwrap();
    assert_eq!(pool.record_stream(address, other), Err(Error::NotLive { address }));
    assert_ne!(pool.allocate(1000, own, 0), Ok(address));
    card(|card| card.finish(other));
    assert_eq!(pool.allocate(1000, own, 0), Ok(address));
    assert!(card(|card| !card.calls.contains(&"cuCtxSynchronize")));
}

#[test]
fn a_request_larger_than_the_card_takes_nothing_from_it() {
    let pool = Card::of(8).open().unwrap();
    let refused = pool.allocate(9 * PAGE_BYTES, Stream::DEFAULT, 0);
    assert!(matches!(refused, Err(Error::OutOfMemory(refusal)) if refusal.cause == Shortage::Memory));
    assert!(card(|card| !card.calls.contains(&"cuMemCreate")));
}

#[test]
fn leaks_are_listed_largest_first() {
    let pool = Pool::imaginary();
    pool.on_leak(|_| ());
    for label in 0..23 {
        pool.allocate(512 * label, Stream::DEFAULT, label as u64).unwrap();
    }
    let mut text = Vec::new();
    list_leaks(pool.live_blocks(), &mut text).unwrap();
    let text = String::from_utf8(text).unwrap();
    assert!(text.starts_with(
        "memfit-pool: dropped with 126.50 KiB still live in 23 blocks\n  11.00 KiB, label 22\n"
    ));
    assert!(text.ends_with("  1.50 KiB, label 3\n  and 3 more\n"));
}
