//! Nanoseconds of CPU time for one allocation and one free, the player's own loop included.
//!
//! Each contender keeps its state, and they take turns for 15 rounds after one to warm up. The figure is the
//! median. The pool runs over its imaginary backing, with its lock held throughout, and taken for each call.
//! The peers have no lock, and work in units of 512 B. They do less: the caller keeps a handle or the size for
//! them, and they have no pages, limit, streams, labels or check for a bad free.

use buddy_system_allocator::FrameAllocator;
use memfit_pool::{Locked, Pool, Stream};

use crate::jobs::{Action, Job};
use crate::{median, print_header, print_row};

const ROUNDS: usize = 15;
const PAIRS_PER_ROUND: usize = 100_000;
const UNIT: usize = 512;
const CONTENDERS: [&str; 4] =
    ["Pool", "Pool, locking each call", "offset-allocator", "buddy_system_allocator"];

trait Contender {
    type Handle: Copy;
    fn take(&mut self, bytes: usize, stream: usize) -> Self::Handle;
    fn give(&mut self, handle: Self::Handle);
}

/// The pool and its guard have the same two methods.
macro_rules! pool_contends {
    ($($pool:ty),*) => {$(
        impl Contender for $pool {
            type Handle = usize;

            fn take(&mut self, bytes: usize, stream: usize) -> usize {
                self.allocate(bytes, Stream(stream), 0).unwrap()
            }

            fn give(&mut self, address: usize) {
                self.free(address).unwrap();
            }
        }
    )*};
}

pool_contends!(Locked<'_>, &Pool);

impl Contender for offset_allocator::Allocator {
    type Handle = offset_allocator::Allocation;

    fn take(&mut self, bytes: usize, _stream: usize) -> Self::Handle {
        self.allocate(bytes.div_ceil(UNIT).max(1) as u32).unwrap()
    }

    fn give(&mut self, handle: Self::Handle) {
        self.free(handle);
    }
}

impl Contender for FrameAllocator {
    type Handle = (u32, u32);

    fn take(&mut self, bytes: usize, _stream: usize) -> Self::Handle {
        let units = bytes.div_ceil(UNIT).max(1);
        (self.alloc(units).unwrap() as u32, units as u32)
    }

    fn give(&mut self, (start, units): Self::Handle) {
        self.dealloc(start as usize, units as usize);
    }
}

fn thread_nanoseconds() -> f64 {
    let mut time = libc::timespec { tv_sec: 0, tv_nsec: 0 };
    // SAFETY: it writes one `timespec`.
    unsafe { libc::clock_gettime(libc::CLOCK_THREAD_CPUTIME_ID, &raw mut time) };
    time.tv_sec as f64 * 1e9 + time.tv_nsec as f64
}

#[inline(never)]
fn play<C: Contender>(contender: &mut C, handles: &mut [Option<C::Handle>], actions: &[Action]) {
    for action in actions {
        match *action {
            Action::Allocate { slot, bytes, stream } => {
                handles[slot as usize] = Some(contender.take(bytes, stream))
            }
            Action::Free { slot } => contender.give(handles[slot as usize].unwrap()),
        }
    }
}

/// Sets a contender up, and returns what times one round of it.
fn enter<'a, C: Contender + 'a>(mut contender: C, job: &'a Job) -> Box<dyn FnMut() -> f64 + 'a> {
    let (mut handles, repeats) = (vec![None; job.slots], PAIRS_PER_ROUND.div_ceil(job.pairs()));
    play(&mut contender, &mut handles, &job.setup);
    Box::new(move || {
        let started = thread_nanoseconds();
        (0..repeats).for_each(|_| play(&mut contender, &mut handles, &job.round));
        (thread_nanoseconds() - started) / (repeats * job.pairs()) as f64
    })
}

fn race(job: &Job) -> [f64; 4] {
    let pools = [Pool::imaginary(), Pool::imaginary()];
    pools.iter().for_each(|pool| pool.on_leak(|_| ()));
    let offsets: offset_allocator::Allocator =
        offset_allocator::Allocator::with_max_allocs(1 << 31, 2 * job.slots as u32 + 64);
    let mut buddy: FrameAllocator = FrameAllocator::new();
    buddy.add_frame(0, 1 << 31);
    let mut timers =
        [enter(pools[0].lock(), job), enter(&pools[1], job), enter(offsets, job), enter(buddy, job)];
    let rounds: Vec<[f64; 4]> = (0..=ROUNDS).map(|_| timers.each_mut().map(|time| time())).collect();
    std::array::from_fn(|index| median(rounds[1..].iter().map(|round| round[index])))
}

fn print_races(
    title: &str,
    first_column: &str,
    jobs: impl Iterator<Item = impl std::borrow::Borrow<Job>>,
) -> Vec<[f64; 4]> {
    print_header(title, &[&[first_column], &CONTENDERS[..]].concat());
    let run = |job: &Job| {
        let times = race(job);
        print_row(&job.name, times.map(|time| format!("{time:.0}")));
        times
    };
    jobs.map(|job| run(job.borrow())).collect()
}

pub fn print_traces(jobs: &[Job]) {
    let times = print_races("Nanoseconds per pair, on real traces", "Trace", jobs.iter());
    print_row("**Median**", (0..4).map(|index| format!("{:.0}", median(times.iter().map(|row| row[index])))));
}

/// The first table shows the work that grows with the number of blocks. The second adds the cache misses.
pub fn print_scale() {
    let sizes = || [1_000, 10_000, 100_000, 1_000_000].into_iter();
    let title = "Nanoseconds per pair, replacing blocks at random among";
    let few = sizes().map(|live| Job::churn(live, 1000, PAIRS_PER_ROUND));
    print_races(&format!("{title} 1,000 of those live"), "Live blocks", few);
    let all = sizes().map(|live| Job::churn(live, live, live.clamp(PAIRS_PER_ROUND, 3 * PAIRS_PER_ROUND)));
    print_races(&format!("{title} all those live"), "Live blocks", all);
}
