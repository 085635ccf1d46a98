//! Waste at the peak, which is 1 - the most bytes requested at once / the memory needed, and map calls.
//!
//! Each trace is played from empty through the pool's imaginary backing, and through memfit's model of
//! PyTorch's allocator, with default and with expandable segments. "With room" is the most held on an endless
//! card. "Full card" is the smallest card on which the trace runs, where PyTorch releases its cache and the pool
//! moves idle pages. Its pages are those of that card. Snapshots do not mark their steps, so map calls are counted for the whole trace: as it
//! first runs, and when it is repeated for the third time. PyTorch's are the times that it grows.

use memfit_analysis::caching::CachingAllocator;
use memfit_analysis::smallest_capacity;
use memfit_pool::{Limit, Pool, Stream};
use memfit_trace::{Request, TieBreak, Workload};

use crate::jobs::{Action, Job};
use crate::{median, print_header, print_row};

const REPEATS: usize = 3;

/// The peak held as recorded, and the map calls as recorded and in the last repeat.
struct Outcome {
    peak_bytes: u64,
    map_calls: [u64; 2],
}

/// `play` serves an action, and gives the peak held and the map calls so far.
fn measure(job: &Job, mut play: impl FnMut(&Action) -> (u64, u64)) -> Outcome {
    let (peak_bytes, first) = job.as_recorded().map(&mut play).fold((0, 0), |_, latest| latest);
    let mut calls_after = |actions: &[Action]| actions.iter().fold(first, |_, action| play(action).1);
    calls_after(&job.round[job.events..]);
    let totals = [(); REPEATS].map(|()| calls_after(&job.round));
    Outcome { peak_bytes, map_calls: [first, totals[REPEATS - 1] - totals[REPEATS - 2]] }
}

fn pytorch(job: &Job, expandable: bool) -> Outcome {
    let mut allocator = CachingAllocator::new(expandable, TieBreak::default(), u64::MAX);
    let (mut blocks, mut calls) = (vec![None; job.slots], 0);
    measure(job, |action| {
        let before = allocator.peak_reserved_bytes();
        match *action {
            Action::Allocate { slot, bytes, stream } => {
                blocks[slot as usize] = allocator.allocate(bytes as u64, stream as u64);
            }
            Action::Free { slot } => allocator.free(blocks[slot as usize].unwrap()),
        }
        calls += u64::from(allocator.peak_reserved_bytes() > before);
        (allocator.peak_reserved_bytes(), calls)
    })
}

fn pytorch_smallest(job: &Job, expandable: bool) -> u64 {
    let (mut numbers, mut count) = (vec![0; job.slots], 0);
    let requests = job.as_recorded().map(|action| match *action {
        Action::Allocate { slot, bytes, stream } => {
            (numbers[slot as usize], count) = (count, count + 1);
            Request::Allocate { bytes: bytes as u64, stream: stream as u64 }
        }
        Action::Free { slot } => Request::Free { allocation: numbers[slot as usize] },
    });
    smallest_capacity(&Workload { requests: requests.collect(), expandable, ..Workload::default() })
}

/// Also gives the peaks of what was live and needed as recorded, and of what was needed over all repeats.
fn pool(job: &Job, limit: Limit, card_bytes: usize) -> (Outcome, [usize; 3]) {
    let pool = Pool::imaginary_card(card_bytes);
    pool.on_leak(|_| ());
    pool.set_limit(limit).unwrap();
    let (mut addresses, mut left, mut recorded) =
        (vec![0; job.slots], job.as_recorded().count(), pool.stats());
    let outcome = measure(job, |action| {
        match *action {
            Action::Allocate { slot, bytes, stream } => {
                addresses[slot as usize] = pool.allocate(bytes, Stream(stream), 0).unwrap();
            }
            Action::Free { slot } => _ = pool.free(addresses[slot as usize]).unwrap(),
        }
        let stats = pool.stats();
        if left > 0 {
            (left, recorded) = (left - 1, stats);
        }
        (stats.peak_held_bytes as u64, stats.map_calls)
    });
    (outcome, [recorded.peak_live_bytes, recorded.peak_needed_bytes, pool.stats().peak_needed_bytes])
}

pub fn print(jobs: &[Job]) {
    let (mut wastes, mut calls) = (Vec::new(), Vec::new());
    for job in jobs {
        let (_, [card_bytes, ..]) = pool(job, Limit::None, 0);
        let (roomy, [live, needed, needed_over_repeats]) = pool(job, Limit::None, card_bytes);
        let (tight, _) = pool(job, Limit::Bytes(needed_over_repeats), card_bytes);
        let (default, expandable) = (pytorch(job, false), pytorch(job, true));
        let full = [pytorch_smallest(job, false), pytorch_smallest(job, true), needed as u64];
        let with_room = [&default, &expandable, &roomy].map(|outcome| outcome.peak_bytes);
        wastes.push(
            [full, with_room]
                .concat()
                .iter()
                .map(|bytes| 1.0 - live as f64 / *bytes as f64)
                .collect::<Vec<_>>(),
        );
        calls.push([default, expandable, roomy, tight].map(|outcome| outcome.map_calls));
    }

    let percent = |waste: f64| format!("{:.1}%", 100.0 * waste);
    let columns =
        ["Trace", "Full card: default", "expandable", "pool", "With room: default", "expandable", "pool"];
    print_header("Waste at the peak", &columns);
    for (job, wastes) in jobs.iter().zip(&wastes) {
        print_row(&job.name, wastes.iter().copied().map(percent));
    }
    let column = |index: usize| wastes.iter().map(move |row| row[index]);
    print_row("**Median**", (0..6).map(|index| percent(median(column(index)))));
    print_row("**Worst**", (0..6).map(|index| percent(column(index).fold(0.0, f64::max))));

    let columns = ["Trace", "Allocations", "Default", "Expandable", "Pool, with room", "Pool, full card"];
    print_header("Map calls: first run / third repeat", &columns);
    for (job, calls) in jobs.iter().zip(calls) {
        let cells = calls.map(|[first, repeated]| format!("{first} / {repeated}"));
        print_row(&job.name, std::iter::once(job.pairs().to_string()).chain(cells));
    }
}
