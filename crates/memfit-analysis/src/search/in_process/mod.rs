//! The search as the Python API runs it, with every trial inside the user's own process.

mod history;

use memfit_trace::Peaks;

pub use history::{Block, Event, History, Segment};

use super::forecast::Forecast;
use super::{Candidates, LARGEST_BATCH, Outcome, Sample, Search, Step};
use crate::capacity::play;
use crate::smallest_capacity;

/// Trials cost real time here, so after this many an answer within 2% of a failure is good enough.
const ENOUGH_TRIALS: usize = 6;
/// After this many, forecasts have missed too often, and the search bisects.
const MOST_GUIDED_TRIALS: usize = 8;

#[derive(Debug)]
pub struct InProcessSearch {
    search: Search,
    budget_bytes: u64,
    /// With an effective batch size, the only sizes allowed, in rising order.
    divisors: Option<Vec<u64>>,
    /// Free segments that the process had cached, as a fresh process would, and that trials run without.
    cached: Vec<Segment>,
    /// Each size tried, and whether it fitted.
    trials: Vec<(u64, bool)>,
    /// Set once the search is over, when another rank has a smaller answer.
    ceiling: Option<u64>,
    /// The latest trial that ran out, as far as it got.
    ran_out: Option<Sample>,
}

impl InProcessSearch {
    /// `None` if no candidate divides `effective`.
    pub fn new(
        candidates: Candidates,
        effective: Option<u64>,
        budget_bytes: u64,
        cached: Vec<Segment>,
    ) -> Option<Self> {
        let divisors = effective.map(|effective| divisors_among(effective, candidates));
        let candidates = match &divisors {
            Some(sizes) => Candidates { min: *sizes.first()?, max: *sizes.last()?, ..candidates },
            None => candidates,
        };
        let search = Search::new(candidates, budget_bytes);
        Some(Self {
            search,
            budget_bytes,
            divisors,
            cached,
            trials: Vec::new(),
            ceiling: None,
            ran_out: None,
        })
    }

    pub fn trials(&self) -> &[(u64, bool)] {
        &self.trials
    }

    /// Records a trial that ran. It still fails if it would not have run with the cache of a fresh process.
    pub fn record_run(&mut self, batch: u64, peaks: Peaks, history: Option<&History>) -> bool {
        let workload = history.map(|history| history.workload(&[]));
        let fits = |workload: &_| play(workload, self.budget_bytes, |_, bytes| bytes).is_some();
        // Where the model refuses what just ran, it does not describe this allocator and has no say.
        if !self.cached.is_empty()
            && workload.as_ref().is_some_and(fits)
            && history.is_some_and(|history| !fits(&history.workload(&self.cached)))
        {
            self.record_failure(batch, history);
            return false;
        }
        self.trials.push((batch, true));
        if self.ceiling.is_none() {
            self.search.record_fit(Sample { batch, peaks, workload });
        }
        true
    }

    /// `history` ends with the request that failed.
    pub fn record_failure(&mut self, batch: u64, history: Option<&History>) {
        let workload = history.map(|history| history.workload(&self.cached));
        self.ran_out = workload.is_some().then(|| Sample { batch, peaks: Peaks::default(), workload });
        self.trials.push((batch, false));
        if self.ceiling.is_none() {
            self.search.record_failure(batch);
        }
    }

    /// Asks for the largest size up to `batch` that runs. A size below one that fitted can still fail.
    pub fn settle_at_or_below(&mut self, batch: u64) {
        self.ceiling = Some(batch);
    }

    pub fn next_step(&self) -> Step {
        if let Some(ceiling) = self.ceiling {
            return self.next_at_or_below(ceiling);
        }
        let (low, failure) = (self.search.largest_fit(), self.search.smallest_failure);
        let max = self.search.candidates().max();
        let guess = match self.search.next_step() {
            Step::Try(guess) => self.guess_from_failure().unwrap_or(guess),
            // Memory that does not grow leaves nothing to find, unless the user has set a maximum.
            Step::Done(Outcome::Ignored(size) | Outcome::StoppedGrowing(size)) if max < LARGEST_BATCH / 2 => {
                return if size == max { Step::Done(Outcome::ReachedMax(max)) } else { Step::Try(max) };
            }
            done @ Step::Done(_) => return done,
        };
        if let (Some(low), Some(failure)) = (low, failure)
            && self.trials.len() >= ENOUGH_TRIALS
            && failure - low <= low / 50
        {
            return Step::Done(Outcome::Largest(low));
        }
        let Some(divisors) = &self.divisors else { return Step::Try(guess) };
        let open = || {
            divisors.iter().copied().filter(|&size| Some(size) > low && failure.is_none_or(|it| size < it))
        };
        let (below, above) = (open().rfind(|&size| size <= guess), open().find(|&size| size >= guess));
        // The first trial avoids a single sample, on which batch normalisation fails.
        let nearest = if self.trials.is_empty() { above.or(below) } else { below.or(above) };
        nearest.map_or(Step::Done(low.map_or(Outcome::NothingFits, Outcome::Largest)), Step::Try)
    }

    /// Some kernels take scratch space only at large sizes, which no small trial shows but a failed one does.
    fn guess_from_failure(&self) -> Option<u64> {
        let (fitted, failed) = (self.search.fitted.last()?, self.ran_out.as_ref()?);
        let from_failure = Forecast::new(fitted, failed, self.search.allocator);
        if self.trials.len() >= MOST_GUIDED_TRIALS || from_failure.fits(failed.batch, self.budget_bytes) {
            return None;
        }
        let (low, step) = (fitted.batch, self.search.candidates.step);
        let mut guess = self.search.largest_predicted(&from_failure, low, failed.batch - step);
        if let Some(from_fits) = self.search.forecast() {
            guess = self.search.largest_predicted(&from_fits, low, guess);
        }
        Some(guess.max(low + step))
    }

    fn next_at_or_below(&self, ceiling: u64) -> Step {
        let Candidates { min, step, .. } = self.search.candidates();
        let allowed = |size: &u64| self.divisors.as_ref().is_none_or(|divisors| divisors.contains(size));
        let mut sizes = (min / step..=ceiling / step).rev().map(|index| index * step).filter(allowed);
        match sizes.find(|&size| !self.trials.contains(&(size, false))) {
            Some(size) if self.trials.contains(&(size, true)) => Step::Done(Outcome::Largest(size)),
            Some(size) => Step::Try(size),
            None => Step::Done(Outcome::NothingFits),
        }
    }
}

/// About the least memory in which a trial would have run.
pub fn needed_bytes(history: &History) -> u64 {
    smallest_capacity(&history.workload(&[]))
}

fn divisors_among(number: u64, candidates: Candidates) -> Vec<u64> {
    let small = (1..=number.isqrt()).filter(|&divisor| number.is_multiple_of(divisor));
    let mut divisors: Vec<u64> = small.flat_map(|divisor| [divisor, number / divisor]).collect();
    divisors.retain(|&size| candidates.nearest(size) == size);
    divisors.sort_unstable();
    divisors.dedup();
    divisors
}

#[cfg(test)]
mod tests {
    use memfit_device::MIB;
    use memfit_trace::TieBreak;

    use super::*;

    fn search(multiple_of: u64, effective: Option<u64>, budget: u64) -> Option<InProcessSearch> {
        InProcessSearch::new(Candidates::new(1, 1 << 20, multiple_of)?, effective, budget, Vec::new())
    }

    /// Runs a job that takes a byte for each sample.
    fn finish(search: &mut InProcessSearch, fits: impl Fn(u64) -> bool) -> Outcome {
        loop {
            match search.next_step() {
                Step::Try(batch) if fits(batch) => {
                    let peaks = Peaks {
                        peak_requested_bytes: batch,
                        peak_allocated_bytes: batch,
                        peak_reserved_bytes: batch,
                    };
                    search.record_run(batch, peaks, None);
                }
                Step::Try(batch) => search.record_failure(batch, None),
                Step::Done(outcome) => return outcome,
            }
        }
    }

    #[test]
    fn an_effective_batch_gets_its_largest_divisor_that_fits() {
        for (effective, multiple_of) in [(96, 1), (96, 8), (97, 1), (225, 1), (1, 1)] {
            for budget in 0..100 {
                let mut search = search(multiple_of, Some(effective), budget).unwrap();
                let allowed =
                    |size: &u64| effective.is_multiple_of(*size) && size.is_multiple_of(multiple_of);
                let found = match finish(&mut search, |batch| batch <= budget) {
                    Outcome::Largest(size) | Outcome::ReachedMax(size) => Some(size),
                    _ => None,
                };
                assert_eq!(found, (1..=budget).rfind(allowed), "{effective} in {budget}");
                assert!(search.trials().iter().all(|(size, _)| allowed(size)));
            }
        }
        assert!(search(8, Some(100), 50).is_none());
    }

    #[test]
    fn another_ranks_answer_is_tried_before_it_is_accepted() {
        let mut search = search(1, None, 50).unwrap();
        let fits = |batch| batch <= 50 && batch != 30;
        assert_eq!(finish(&mut search, fits), Outcome::Largest(50));
        search.settle_at_or_below(30);
        assert_eq!(finish(&mut search, fits), Outcome::Largest(29));
        assert!(search.trials().ends_with(&[(30, false), (29, true)]));
    }

    #[test]
    fn a_size_that_ran_only_because_the_cache_was_emptied_fails() {
        let allocate = |address, mib: u64| Event::Allocate { address, bytes: mib * MIB, stream: 0 };
        let history = History {
            segments: Vec::new(),
            events: vec![allocate(1, 10), allocate(2, 80)],
            expandable: false,
            tie_break: TieBreak::default(),
            was_full: false,
        };
        let blocks = vec![Block { address: 0, bytes: 60 * MIB, live: false }];
        let mut search = search(1, None, 100 * MIB).unwrap();
        assert!(search.record_run(2, Peaks::default(), Some(&history)));
        search.cached = vec![Segment { stream: 0, small: false, blocks }];
        assert!(!search.record_run(3, Peaks::default(), Some(&history)));
    }
}
