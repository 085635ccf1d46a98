//! Searches over invented jobs, whose true answer is found by trying every size.

use memfit_device::{GIB, MIB};
use memfit_protocol::Reach;
use memfit_trace::{Peaks, Request, TieBreak, Workload};
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::bracket::CLOSE_ENOUGH;
use super::*;
use crate::caching::CachingAllocator;

const BUDGET: u64 = 8 * GIB;
/// A late phase comes at this event.
const LATE: u64 = 9000;

/// Keeps weights, builds activations, frees them, and ends with an optimizer's temporaries.
fn training(weights: u64, activation: impl Fn(u64) -> u64) -> Workload {
    let allocate = |bytes| Request::Allocate { bytes, stream: 0 };
    let mut requests = vec![allocate(weights)];
    requests.extend((1..=40).map(|layer| allocate(activation(layer))));
    requests.extend((1..=40).rev().map(|allocation| Request::Free { allocation }));
    requests.push(allocate(weights));
    Workload { requests, expandable: false, tie_break: TieBreak::OldestSegment }
}

/// The peaks, and the count of requests that it takes to run out.
fn play(workload: &Workload, budget: u64) -> (Peaks, Option<usize>) {
    let mut allocator = CachingAllocator::new(false, workload.tie_break, budget);
    let (mut blocks, mut live, mut peak) = (Vec::new(), 0, 0);
    for (count, request) in (1..).zip(&workload.requests) {
        match *request {
            Request::Allocate { bytes, stream } => {
                let Some(block) = allocator.allocate(bytes, stream) else {
                    return (Peaks::all(live + bytes), Some(count));
                };
                blocks.push((block, bytes));
                live += bytes;
                peak = peak.max(live);
            }
            Request::Free { allocation } => {
                allocator.free(blocks[allocation].0);
                live -= blocks[allocation].1;
            }
            Request::ReleaseCache => allocator.release_cache(),
        }
    }
    (Peaks { peak_reserved_bytes: allocator.peak_reserved_bytes(), ..Peaks::all(peak) }, None)
}

type BySize<T> = Box<dyn Fn(u64) -> T>;

struct Job {
    opening: BySize<Workload>,
    /// What it takes for each sample, late in its run. With none, every trial is final.
    late_bytes: Option<u64>,
    takes: BySize<bool>,
    own_limit: BySize<Option<u64>>,
    is_recorded: bool,
    asked: Vec<Trial>,
    foretold: Vec<Trial>,
}

impl Job {
    fn new(opening: impl Fn(u64) -> Workload + 'static) -> Self {
        Self {
            opening: Box::new(opening),
            late_bytes: None,
            takes: Box::new(|_| true),
            own_limit: Box::new(|_| None),
            is_recorded: true,
            asked: Vec::new(),
            foretold: Vec::new(),
        }
    }

    fn of(weights: u64, sample_bytes: u64) -> Self {
        Self::new(move |size| training(weights, |_| size * sample_bytes / 40))
    }

    fn seen(&self, Trial { size, reach, is_unlimited }: Trial) -> Seen {
        let mut workload = (self.opening)(size);
        let opening = workload.requests.len();
        let late = self.late_bytes.filter(|bytes| *bytes > 0 && reach != Reach::Short);
        workload.requests.extend(late.map(|bytes| Request::Allocate { bytes: bytes * size, stream: 0 }));
        let (peaks, failure) = play(&workload, if is_unlimited { u64::MAX } else { BUDGET });
        workload.requests.truncate(failure.unwrap_or(usize::MAX));
        let events = if workload.requests.len() > opening { LATE } else { 5 - u64::from(failure.is_some()) };
        let ran_out = Ending::OutOfMemory { needed_bytes: peaks.peak_allocated_bytes };
        Seen {
            ending: match failure {
                _ if !(self.takes)(size) => Ending::Failed { may_be_the_size: true },
                Some(_) => ran_out,
                None => Ending::Fitted,
            },
            peaks,
            workload: self.is_recorded.then_some(workload),
            is_final: self.late_bytes.is_none() || reach == Reach::Whole,
            can_be_measured: self.late_bytes.is_some(),
            own_limit: (self.own_limit)(size),
            events,
            ..Seen::default()
        }
    }

    fn fits(&self, size: u64) -> bool {
        self.seen(Trial { size, reach: Reach::Whole, is_unlimited: false }).ending == Ending::Fitted
    }

    fn search(&mut self, candidates: Candidates) -> Outcome {
        Driver::new(candidates, BUDGET, Allocator::Caching).search(self).unwrap()
    }

    fn sizes(&self) -> Vec<u64> {
        self.asked.iter().map(|trial| trial.size).collect()
    }

    /// Returns the answer.
    fn assert_proved(&mut self, candidates: Candidates) -> u64 {
        let mut driver = Driver::new(candidates, BUDGET, Allocator::Caching);
        let (outcome, asked) = (driver.search(self).unwrap(), &self.asked);
        let Outcome::Largest(size) = outcome else { panic!("{outcome:?} after {asked:?}") };
        let (best, bound) = (driver.best.as_ref().unwrap(), driver.bound.as_ref().unwrap().size);
        assert!(best.size == size && best.seen.is_final && self.fits(size) && !self.fits(bound), "{asked:?}");
        let is_long = asked.iter().any(|trial| matches!(trial.reach, Reach::Past { .. }));
        let is_close = |(trials, parts): &(u32, u64)| {
            (is_long || asked.len() >= *trials as usize) && bound <= size + size / parts
        };
        assert!(bound == driver.candidates().above(size) || CLOSE_ENOUGH.iter().any(is_close), "{asked:?}");
        size
    }
}

impl Runner for Job {
    type Run = ();
    type Error = ();

    fn run(&mut self, trial: Trial, ahead: &[Trial]) -> Result<(Seen, ()), ()> {
        assert!(self.asked.len() < 40 && !self.asked.contains(&trial), "{trial:?} after {:?}", self.asked);
        self.asked.push(trial);
        self.foretold.extend(ahead);
        Ok((self.seen(trial), ()))
    }
}

fn any_size() -> Candidates {
    Candidates::new(1, LARGEST_BATCH, 1).unwrap()
}

#[test]
fn linear_and_square_growth_take_four_trials_of_which_the_last_is_foretold() {
    // The peak is the optimizer's in the first trials, and the activations' at the answer.
    let linear = || Job::new(|batch| training(GIB, |layer| batch * layer * 50_000));
    let square = Job::new(|length| training(GIB, |layer| length * length * layer * 4));
    let multiples = Candidates::new(20, LARGEST_BATCH, 8).unwrap();
    let long = Job { late_bytes: Some(0), ..linear() };
    for (mut job, sizes) in
        [(linear(), any_size()), (square, any_size()), (linear(), multiples), (long, any_size())]
    {
        job.assert_proved(sizes);
        assert_eq!((job.asked.len(), &job.foretold[..]), (4, &job.asked[3..]), "{:?}", job.asked);
    }
}

#[test]
fn wrong_forecasts_still_end_in_a_proved_answer() {
    for knee in [5, 37, 400, 3000] {
        let steeper =
            move |batch: u64| training(MIB, move |_| batch * 30_000 + batch.saturating_sub(knee) * 900_000);
        let flatter = move |batch: u64| training(MIB, move |_| batch.min(knee) * 50_000 + batch * 7_000);
        for is_recorded in [true, false] {
            for job in [Job::new(steeper), Job::new(flatter)] {
                let mut job = Job { is_recorded, ..job };
                job.assert_proved(any_size());
                assert!(job.asked.len() <= 20, "{:?}", job.sizes());
            }
        }
    }
}

#[test]
fn memory_that_grows_ever_more_slowly_does_not_make_the_search_creep() {
    for power in [0.7, 0.8, 0.9, 0.97] {
        let mut job = Job::new(move |batch| training(MIB, |_| ((batch as f64).powf(power) * 2e5) as u64));
        job.assert_proved(any_size());
        assert!(job.asked.len() <= 9, "{power}: {:?}", job.sizes());
    }
}

#[test]
fn a_round_size_that_fails_below_one_that_fits_bounds_the_answer() {
    let mut job = Job::new(|batch| {
        let each = if batch <= 682 || batch == 768 { BUDGET / 682 } else { BUDGET / 930 };
        Workload {
            requests: vec![Request::Allocate { bytes: batch * each, stream: 0 }],
            ..Workload::default()
        }
    });
    assert!((745..768).contains(&job.assert_proved(any_size())), "{:?}", job.sizes());
}

#[test]
fn the_ends_of_the_range_are_told_apart() {
    for (sample_bytes, outcome) in [(40 * GIB, Outcome::NothingFits), (4 * GIB, Outcome::Largest(1))] {
        let mut job = Job::of(GIB, sample_bytes);
        assert_eq!((job.search(any_size()), job.sizes()), (outcome, vec![2, 1]));
    }
    assert_eq!(Job::of(GIB, 40_000).search(Candidates::new(1, 100, 8).unwrap()), Outcome::ReachedMax(96));
    assert_eq!(Candidates::new(9, 15, 8), None);
}

#[test]
fn memory_that_does_not_grow_is_noticed() {
    let mut ignoring = Job::new(|_| training(GIB, |_| MIB));
    assert_eq!((ignoring.search(any_size()), ignoring.sizes()), (Outcome::Ignored(256), vec![2, 4, 256]));
    let outcome = Job::new(|batch| training(GIB, |_| batch.min(50) * MIB)).search(any_size());
    assert!(matches!(outcome, Outcome::StoppedGrowing(_)), "{outcome:?}");
}

#[test]
fn a_job_that_fails_whatever_its_size_or_above_one_is_given_up() {
    for (most, trials) in [(0, 3), (50, 5)] {
        let mut job = Job { takes: Box::new(move |size| size <= most), ..Job::of(GIB, MIB) };
        assert_eq!(job.search(any_size()), Outcome::Failed);
        assert!(job.asked.len() <= trials, "{:?}", job.sizes());
    }
}

#[test]
fn a_jobs_own_limit_is_believed_once_it_has_run() {
    let mut job = Job { own_limit: Box::new(|size| Some(5000 - size / 50)), ..Job::of(MIB, 8 * GIB / 4950) };
    let mut driver = Driver::new(any_size(), BUDGET, Allocator::Caching);
    driver.begin_with(&[256]);
    assert_eq!((driver.search(&mut job), job.sizes()), (Ok(Outcome::Largest(4901)), vec![256, 4995, 4901]));
}

#[test]
fn an_effective_batch_gets_its_largest_divisor_that_fits() {
    for (effective, multiple_of) in [(96, 1), (96, 8), (97, 1), (225, 1), (1, 1)] {
        for parts in 1..100 {
            let mut job = Job::of(MIB, BUDGET / parts);
            let sizes = Candidates::new(1, LARGEST_BATCH, multiple_of).unwrap().dividing(effective).unwrap();
            let allowed = |size: &u64| effective.is_multiple_of(*size) && size.is_multiple_of(multiple_of);
            let found = match job.search(sizes) {
                Outcome::Largest(size) | Outcome::ReachedMax(size) => Some(size),
                _ => None,
            };
            assert_eq!(found, (1..=effective).filter(allowed).rfind(|size| job.fits(*size)), "{parts}");
            assert!(job.sizes().iter().all(allowed));
        }
    }
    assert_eq!(Candidates::new(1, 50, 8).unwrap().dividing(100), None);
}

#[test]
fn another_ranks_answer_is_tried_before_it_is_accepted() {
    let mut job = Job::new(|size| training(MIB, |_| if size == 30 { GIB } else { size * 4 * MIB }));
    let mut driver = Driver::new(any_size(), BUDGET, Allocator::Caching);
    assert!(matches!(driver.search(&mut job), Ok(Outcome::Largest(45..))));
    driver.settle_at_or_below(30);
    assert_eq!(driver.search(&mut job), Ok(Outcome::Largest(29)));
    assert!(job.sizes().ends_with(&[30, 29]));
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(21), ..ProptestConfig::default() })]

    /// Layers of uneven sizes leave gaps in the allocator's segments, so a size may fail below one that fits.
    #[test]
    fn a_job_with_a_late_peak_and_refused_sizes_gets_a_size_that_fits_and_is_nearly_the_largest(
        weights in MIB..2 * GIB,
        layers in prop::collection::vec(1000..400_000u64, 41),
        late_bytes in prop_oneof![Just(None), Just(Some(0)), (MIB..30 * MIB).prop_map(Some)],
        least in prop_oneof![Just(1), 1..=64u64],
        multiple in prop_oneof![Just(1), prop::sample::select(vec![2, 3, 4, 6, 8, 16, 32])],
    ) {
        let takes = move |size: u64| size >= least && size.is_multiple_of(multiple);
        let job = Job::new(move |size| training(weights, |layer| size * layers[layer as usize]));
        let mut job = Job { late_bytes, takes: Box::new(takes), ..job };
        let answer = job.assert_proved(any_size());
        let larger = (answer * 10 / 9 + multiple).max(least).next_multiple_of(multiple);
        prop_assert!(!job.fits(larger), "{answer} after {:?}", job.asked);
        let most = if least == 1 && multiple == 1 && late_bytes < Some(1) { 4 } else { 20 };
        prop_assert!(job.asked.len() <= most, "{:?}", job.asked);
    }
}
