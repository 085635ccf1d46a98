//! The search for the largest batch: which size to try next, and when the answer is proved.
//!
//! Forecasts only choose the trials. The answer is always a size that was run and fitted, with the
//! next size run and refused. After several trials a refusal within 1% will do, and after many, within 3%.

mod align;
mod allocator;
mod forecast;
pub mod in_process;
pub mod plan;

use std::collections::BTreeSet;

use memfit_trace::{Peaks, Workload};

pub use allocator::Allocator;
use forecast::Forecast;

/// Batch normalisation fails on a single sample.
const FIRST_BATCH: u64 = 2;
/// The largest size tried when the user gives no maximum.
pub const LARGEST_BATCH: u64 = 1 << 26;
/// How far to leap when two trials show no growth to extrapolate.
const LEAP: u64 = 64;
/// Fragmentation lets a size fit just above one that does not, so a forecast looks this far on.
const LOOK_PAST_FAILURE: u64 = 3;
/// With no size known to fit, each miss steps back this many times further.
const STEP_BACK: f64 = 6.0;

/// From so many trials on, a size that fails within one part in so many ends the search.
const CLOSE_ENOUGH: [(u32, u64); 2] = [(5, 100), (12, 33)];
/// Of the answer. Sizes nearer to it fail and fit by turns for many jobs.
const DOUBTFUL_THOUSANDTHS: std::ops::Range<u64> = 850..950;
/// After so many sizes have failed against the forecast, it is no longer believed.
const MOST_MISSES: u32 = 3;

/// The sizes that may be tried: the multiples of `step` from `min` to `max`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Candidates {
    min: u64,
    max: u64,
    step: u64,
}

impl Candidates {
    /// `None` if there is no such size.
    pub fn new(min: u64, max: u64, multiple_of: u64) -> Option<Self> {
        let min = min.max(1).checked_next_multiple_of(multiple_of)?;
        let max = max - max % multiple_of;
        (min <= max).then_some(Self { min, max, step: multiple_of })
    }

    pub fn min(&self) -> u64 {
        self.min
    }

    pub fn max(&self) -> u64 {
        self.max
    }

    /// The candidate at or below `batch`, or the smallest.
    pub fn nearest(&self, batch: u64) -> u64 {
        (batch - batch % self.step).clamp(self.min, self.max)
    }

    /// The next candidate up, or the largest.
    pub fn above(&self, batch: u64) -> u64 {
        self.nearest(batch.saturating_add(self.step))
    }
}

/// A trial that fitted.
#[derive(Clone, Debug)]
pub struct Sample {
    pub batch: u64,
    pub peaks: Peaks,
    pub workload: Option<Workload>,
}

impl Sample {
    /// Grows with the batch even while the peak is the optimizer's, and not with the count of steps.
    fn distinct_bytes(&self) -> u64 {
        self.workload.iter().flat_map(Workload::sizes).collect::<BTreeSet<_>>().iter().sum()
    }

    fn outgrows(&self, smaller: &Self) -> bool {
        self.peaks.peak_requested_bytes > smaller.peaks.peak_requested_bytes
            || self.distinct_bytes() > smaller.distinct_bytes()
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Outcome {
    /// This fits, and the next candidate does not.
    Largest(u64),
    /// The largest candidate fits.
    ReachedMax(u64),
    /// Memory grew with the batch at first, and is no higher at this size than at a far smaller one.
    StoppedGrowing(u64),
    /// Memory is no higher at this size than at the first.
    Ignored(u64),
    /// The smallest candidate does not fit.
    NothingFits,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Step {
    Try(u64),
    Done(Outcome),
}

#[derive(Debug)]
pub struct Search {
    candidates: Candidates,
    /// What forecasts must stay within. A trial may show that the allocator gets less than was thought.
    pub budget_bytes: u64,
    allocator: Allocator,
    /// In rising order, since every trial is above the largest that has fitted.
    fitted: Vec<Sample>,
    /// Those of trials that saw less. They still tell which allocations follow the batch.
    earlier: Vec<Sample>,
    /// What a size that failed needs, if that was measured after the last fit.
    need: Option<Sample>,
    /// Sizes that have failed since the search began or a need was measured.
    misses: u32,
    smallest_failure: Option<u64>,
    /// Trials in a row that failed, and that fitted although they were the next candidate up.
    failures_in_a_row: u32,
    creeps_in_a_row: u32,
    /// The first size that fitted although its forecast did not.
    first_surprise: Option<u64>,
    trials: u32,
    /// When a size is known to fail: by what share it is likely to be too large.
    excess: Option<f64>,
    /// Trials differ in which steps they run, so their allocations are harder to pair.
    pub runs_differ: bool,
    /// Sizes fail for something other than memory, of which a forecast knows nothing.
    pub bisects: bool,
}

impl Search {
    pub fn new(candidates: Candidates, budget_bytes: u64) -> Self {
        Self {
            candidates,
            budget_bytes,
            allocator: Allocator::default(),
            fitted: Vec::new(),
            earlier: Vec::new(),
            need: None,
            misses: 0,
            smallest_failure: None,
            failures_in_a_row: 0,
            creeps_in_a_row: 0,
            first_surprise: None,
            trials: 0,
            excess: None,
            runs_differ: false,
            bisects: false,
        }
    }

    /// Forecasts as for a job on `allocator`.
    #[must_use]
    pub fn under(self, allocator: Allocator) -> Self {
        Self { allocator, ..self }
    }

    /// Begins again with trials that see more than those so far, whose answer was too large by about `excess`.
    #[must_use]
    pub fn again(&self, excess: f64) -> Self {
        Self {
            excess: Some(excess),
            trials: self.trials,
            earlier: [&self.earlier[..], &self.fitted].concat(),
            ..Self::new(self.candidates, self.budget_bytes).under(self.allocator)
        }
    }

    pub fn is_open(&self, batch: u64) -> bool {
        self.largest_fit() < Some(batch) && self.smallest_failure.is_none_or(|failure| batch < failure)
    }

    /// Whether the search would be over if `batch` fitted.
    pub fn would_end_at(&self, batch: u64) -> bool {
        batch >= self.candidates.max
            || self.smallest_failure.is_some_and(|failure| self.is_close(batch, failure))
    }

    fn is_close(&self, fit: u64, failure: u64) -> bool {
        let gap = failure.saturating_sub(fit);
        gap <= self.candidates.step
            || CLOSE_ENOUGH.iter().any(|(trials, parts)| self.trials >= *trials && gap <= fit / parts)
    }

    pub fn candidates(&self) -> Candidates {
        self.candidates
    }

    /// Rules out sizes below `batch`, which the job cannot run for reasons other than memory.
    pub fn raise_min(&mut self, batch: u64) {
        self.candidates.min = self.candidates.nearest(batch);
    }

    /// Rules out sizes above `batch`, such as those larger than the data set.
    pub fn lower_max(&mut self, batch: u64) {
        self.candidates.max = self.candidates.nearest(batch.max(self.largest_fit().unwrap_or(0)));
    }

    pub fn largest_fit(&self) -> Option<u64> {
        self.fitted.last().map(|sample| sample.batch)
    }

    pub fn record_fit(&mut self, sample: Sample) {
        let expected_to_fail =
            self.forecast().is_some_and(|forecast| !forecast.fits(sample.batch, self.budget_bytes));
        self.creeps_in_a_row = if expected_to_fail { self.creeps_in_a_row + 1 } else { 0 };
        self.first_surprise = self.first_surprise.or(expected_to_fail.then_some(sample.batch));
        self.failures_in_a_row = 0;
        self.trials += 1;
        self.fitted.push(sample);
        self.need = None;
    }

    /// Whether the last failure is so far from the forecast that it pays to run that size with no limit.
    pub fn wants_need(&self) -> bool {
        let has_smaller = !(self.earlier.is_empty() && self.fitted.is_empty());
        let is_surprise = self.failures_in_a_row == if self.fitted.is_empty() { 1 } else { 2 };
        has_smaller && is_surprise && self.need.is_none() && self.misses < MOST_MISSES && !self.bisects
    }

    /// Of a size that failed, when it ran with no limit. A failure alone says nothing of how far off it was.
    pub fn record_need(&mut self, sample: Sample) {
        let batch = sample.batch;
        self.need = Some(sample);
        if self.forecast().is_some_and(|forecast| !forecast.fits(batch, self.budget_bytes)) {
            (self.misses, self.failures_in_a_row) = (0, 0);
        }
    }

    /// A size below the answer that fragmentation could make fail all the same: the one that people would round it
    /// down to, or the middle of those well below it that the forecast refuses.
    pub fn doubtful_size(&self) -> Option<u64> {
        let (answer, forecast) = (self.smallest_failure.and(self.largest_fit())?, self.forecast());
        let is_refused =
            |size| forecast.as_ref().is_some_and(|forecast| !forecast.fits(size, self.budget_bytes));
        let power = 1 << answer.ilog2();
        let round = if power + power / 2 <= answer { power + power / 2 } else { power };
        let round = Some(round)
            .filter(|round| self.first_surprise.is_some_and(|it| it < *round) || is_refused(*round));
        let refused: Vec<u64> = DOUBTFUL_THOUSANDTHS
            .step_by(4)
            .map(|share| answer * share / 1000)
            .filter(|size| is_refused(*size))
            .collect();
        let below = refused.get(refused.len().saturating_sub(1) / 2).copied();
        let is_untried = |size: &u64| {
            self.candidates.nearest(*size) == *size && self.fitted.iter().all(|it| it.batch != *size)
        };
        below.filter(is_untried).or(round.filter(is_untried))
    }

    pub fn record_failure(&mut self, batch: u64) {
        self.smallest_failure = Some(batch);
        self.failures_in_a_row += 1;
        self.misses += 1;
        self.creeps_in_a_row = 0;
        self.trials += 1;
    }

    pub fn next_step(&self) -> Step {
        let Candidates { min, max, step } = self.candidates;
        let Some(low) = self.largest_fit() else {
            return match self.smallest_failure {
                None => Step::Try(self.candidates.nearest(FIRST_BATCH)),
                Some(failure)
                    if failure > min
                        && self.misses == 0
                        && let Some(forecast) = self.forecast() =>
                {
                    Step::Try(self.largest_predicted(&forecast, min, failure - step))
                }
                Some(failure) if failure > min => Step::Try(self.excess.map_or(min, |excess| {
                    let missed = self.failures_in_a_row.saturating_sub(1);
                    let back =
                        (failure as f64 / (1.0 + excess * STEP_BACK.powf(missed.into()))).ceil() as u64;
                    self.candidates.nearest(back.min(failure - step))
                })),
                Some(_) => Step::Done(Outcome::NothingFits),
            };
        };
        let high = self.smallest_failure.map_or(max, |failure| failure - step);
        if self.smallest_failure.is_none()
            && let Some(outcome) = self.flat_outcome(low == max)
        {
            return Step::Done(outcome);
        }
        if self.would_end_at(low) {
            let proved = self.smallest_failure.is_some();
            return Step::Done(if proved { Outcome::Largest(low) } else { Outcome::ReachedMax(low) });
        }
        Step::Try(self.candidates.nearest(self.guess(low, high)).clamp(low + step, high))
    }

    fn flat_outcome(&self, at_max: bool) -> Option<Outcome> {
        let (first, last) = (self.fitted.first()?, self.fitted.last()?);
        let far_below = |sample: &&Sample| sample.batch.saturating_mul(LEAP) <= last.batch;
        if let Some(smaller) = self.fitted.iter().rev().find(far_below) {
            // Random shapes move the peak a little whatever the batch is.
            let hardly_grew = last.peaks.peak_requested_bytes < first.peaks.peak_requested_bytes / 4 * 5;
            if !last.outgrows(first) || (hardly_grew && last.batch >= LARGEST_BATCH / 2) {
                return Some(Outcome::Ignored(last.batch));
            }
            return (!last.outgrows(smaller)).then_some(Outcome::StoppedGrowing(last.batch));
        }
        (at_max && last.batch >= 2 * first.batch && !last.outgrows(first))
            .then_some(Outcome::Ignored(last.batch))
    }

    /// From the latest sample, and one far enough below it that rounding does not set the slope.
    fn forecast(&self) -> Option<Forecast<'_>> {
        let larger = self.need.as_ref().or(self.fitted.last())?;
        let mut smaller =
            self.earlier.iter().chain(&self.fitted).filter(|sample| sample.batch < larger.batch);
        let apart = smaller.clone().rfind(|sample| sample.batch <= larger.batch / 2);
        Some(Forecast::new(apart.or(smaller.next())?, larger, self.allocator))
    }

    fn guess(&self, low: u64, high: u64) -> u64 {
        let step = self.candidates.step;
        if self.bisects {
            return low.midpoint(high + step);
        }
        let Some(forecast) = self.forecast() else {
            // A second size that fits gives a forecast.
            return match (self.smallest_failure, self.excess) {
                (Some(_), Some(_)) => low.midpoint(high).min(low + low / 8 + step),
                (Some(_), None) => low.midpoint(high),
                (None, _) => low.saturating_mul(self.second_factor()),
            };
        };
        let predicted = self.largest_predicted(&forecast, low, high);
        if self.smallest_failure.is_none() && predicted == high && high > low.saturating_mul(LEAP) {
            // The job's data for such a batch could fill the host, so first see memory grow.
            let grows = !forecast.fits(LARGEST_BATCH, self.budget_bytes);
            return if grows { high } else { low.saturating_mul(LEAP) };
        }
        // Forecasts that keep missing must not make the search slower than bisection.
        let is_late_turn = self.trials >= 10 && self.trials.is_multiple_of(2) && self.misses > 1;
        if self.smallest_failure.is_some()
            && (is_late_turn || (self.misses >= MOST_MISSES && predicted == high))
        {
            return low.midpoint(high + step);
        }
        let stride =
            |misses: u32, from: u64| (from / 100).max(step).saturating_mul(1 << (2 * misses).min(32));
        match (self.failures_in_a_row, self.creeps_in_a_row) {
            // A failed trial teaches nothing but its size, so step back far enough to fit and refit.
            (failures @ 1.., _) if predicted == high => {
                (high + step).saturating_sub(stride(failures - 1, high)).max(low.midpoint(high))
            }
            (_, creeps @ 2..) => predicted.max(low.saturating_add(stride(creeps - 1, low))),
            _ => predicted,
        }
    }

    /// Layers come in sizes of twos and threes, so another factor shows best which allocations follow the batch.
    fn second_factor(&self) -> u64 {
        let peak = self.fitted.last().map_or(0, |sample| sample.peaks.peak_reserved_bytes);
        let fits = |factor: &u64| self.runs_differ && peak.saturating_mul(*factor) <= self.budget_bytes;
        [7, 5].into_iter().find(fits).unwrap_or(2)
    }

    fn largest_predicted(&self, forecast: &Forecast, low: u64, high: u64) -> u64 {
        let step = self.candidates.step;
        let fits = |index: u64| forecast.fits(index * step, self.budget_bytes);
        let (mut fitting, last) = (low / step, high / step);
        let mut failing = last + 1;
        while failing - fitting > 1 {
            let middle = fitting.midpoint(failing).min(fitting.saturating_mul(8));
            if fits(middle) { fitting = middle } else { failing = middle }
        }
        while let Some(next) =
            (fitting + 2..=last.min(fitting + 1 + LOOK_PAST_FAILURE)).rev().find(|&index| fits(index))
        {
            fitting = next;
        }
        fitting * step
    }
}

#[cfg(test)]
mod tests;
