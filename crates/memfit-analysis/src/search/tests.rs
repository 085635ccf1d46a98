//! Searches over invented jobs, whose true answer is found by trying every size.

use memfit_device::{GIB, MIB};
use memfit_trace::{Request, TieBreak};

use super::*;
use crate::caching::CachingAllocator;

/// Keeps weights, builds activations, frees them, and ends with an optimizer's temporaries.
fn training(weights: u64, activation: impl Fn(u64) -> u64) -> Workload {
    let allocate = |bytes| Request::Allocate { bytes, stream: 0 };
    let mut requests = vec![allocate(weights)];
    requests.extend((1..=40).map(|layer| allocate(activation(layer))));
    requests.extend((1..=40).rev().map(|allocation| Request::Free { allocation }));
    requests.push(allocate(weights));
    Workload { requests, expandable: false, tie_break: TieBreak::OldestSegment }
}

fn run(workload: &Workload, budget: u64) -> Option<Peaks> {
    let mut allocator = CachingAllocator::new(false, workload.tie_break, budget);
    let (mut blocks, mut live, mut peak) = (Vec::new(), 0, 0);
    for request in &workload.requests {
        match *request {
            Request::Allocate { bytes, stream } => {
                blocks.push((allocator.allocate(bytes, stream)?, bytes));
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
    let peak_reserved_bytes = allocator.peak_reserved_bytes();
    Some(Peaks { peak_requested_bytes: peak, peak_allocated_bytes: peak, peak_reserved_bytes })
}

const BUDGET: u64 = 8 * GIB;

fn search(candidates: Candidates, recorded: bool, job: &impl Fn(u64) -> Workload) -> (Outcome, Vec<u64>) {
    let mut search = Search::new(candidates, BUDGET);
    let mut tried = Vec::new();
    loop {
        let batch = match search.next_step() {
            Step::Try(batch) => batch,
            Step::Done(outcome) => return (outcome, tried),
        };
        assert!(!tried.contains(&batch) && candidates.nearest(batch) == batch, "{batch} after {tried:?}");
        tried.push(batch);
        let workload = job(batch);
        match run(&workload, BUDGET) {
            Some(peaks) => search.record_fit(Sample { batch, peaks, workload: recorded.then_some(workload) }),
            None => search.record_failure(batch),
        }
    }
}

fn any_size() -> Candidates {
    Candidates::new(1, LARGEST_BATCH, 1).unwrap()
}

/// Returns the number of trials.
fn assert_proved(candidates: Candidates, recorded: bool, job: impl Fn(u64) -> Workload) -> usize {
    let (outcome, tried) = search(candidates, recorded, &job);
    let Outcome::Largest(batch) = outcome else { panic!("{outcome:?} after {tried:?}") };
    let next = *tried.iter().filter(|size| **size > batch).min().unwrap();
    assert!(tried.contains(&batch));
    assert!(
        next == batch + candidates.step
            || CLOSE_ENOUGH
                .iter()
                .any(|(trials, parts)| tried.len() >= *trials as usize && next <= batch + batch / parts),
        "{tried:?}"
    );
    assert!(run(&job(batch), BUDGET).is_some() && run(&job(next), BUDGET).is_none());
    tried.len()
}

#[test]
fn linear_and_square_growth_take_four_trials() {
    // The peak is the optimizer's in the first trials, and the activations' at the answer.
    assert_eq!(assert_proved(any_size(), true, |batch| training(GIB, |layer| batch * layer * 50_000)), 4);
    assert_eq!(
        assert_proved(any_size(), true, |length| training(GIB, |layer| length * length * layer * 4)),
        4
    );
    let multiples = Candidates::new(20, LARGEST_BATCH, 8).unwrap();
    assert_eq!(assert_proved(multiples, true, |batch| training(GIB, |layer| batch * layer * 9_000)), 4);
}

#[test]
fn wrong_forecasts_still_end_in_a_proved_answer() {
    for knee in [5, 37, 400, 3000] {
        let steeper =
            |batch: u64| training(MIB, move |_| batch * 30_000 + batch.saturating_sub(knee) * 900_000);
        let flatter = |batch: u64| training(MIB, move |_| batch.min(knee) * 50_000 + batch * 7_000);
        for recorded in [true, false] {
            assert!(assert_proved(any_size(), recorded, steeper) <= 24);
            assert!(assert_proved(any_size(), recorded, flatter) <= 24);
        }
    }
}

#[test]
fn a_round_size_is_doubted_only_where_the_forecast_had_given_up() {
    let after = |sizes: &[(u64, u64)]| {
        let mut search = Search::new(any_size(), BUDGET);
        for &(batch, bytes) in sizes {
            let peaks = Peaks { peak_allocated_bytes: bytes, ..Peaks::default() };
            search.record_fit(Sample { batch, peaks, workload: None });
        }
        search.record_failure(899);
        search.doubtful_size()
    };
    let (steep, gentle) = (BUDGET / 700, BUDGET / 900);
    assert_eq!(after(&[(2, 2 * gentle), (4, 4 * gentle), (898, 898 * gentle)]), None);
    let past_the_forecast = [(2, 2 * steep), (4, 4 * steep), (757, 757 * gentle)];
    assert_eq!(after(&past_the_forecast), None);
    assert_eq!(after(&[&past_the_forecast[..], &[(898, 898 * gentle)]].concat()), Some(768));
    assert_eq!(after(&[&past_the_forecast[..], &[(768, 768 * gentle)]].concat()), None);
}

#[test]
fn the_ends_of_the_range_are_told_apart() {
    let job = |per_sample: u64| move |batch: u64| training(GIB, |_| batch * per_sample);
    assert_eq!(search(any_size(), true, &job(GIB)), (Outcome::NothingFits, vec![2, 1]));
    assert_eq!(search(any_size(), true, &job(100 * MIB)), (Outcome::Largest(1), vec![2, 1]));
    let capped = Candidates::new(1, 100, 8).unwrap();
    assert_eq!(search(capped, true, &job(1000)).0, Outcome::ReachedMax(96));
    assert_eq!(Candidates::new(9, 15, 8), None);
}

#[test]
fn memory_that_does_not_grow_is_noticed() {
    let ignoring = search(any_size(), true, &|_| training(GIB, |_| MIB));
    assert_eq!(ignoring, (Outcome::Ignored(256), vec![2, 4, 256]));
    let (outcome, _) = search(any_size(), true, &|batch: u64| training(GIB, |_| batch.min(50) * MIB));
    assert!(matches!(outcome, Outcome::StoppedGrowing(_)), "{outcome:?}");
}
