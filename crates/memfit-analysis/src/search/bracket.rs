//! The sizes that have fitted and failed, and which one between them tells most.

use std::collections::BTreeSet;
use std::sync::Arc;

use memfit_trace::{Peaks, Workload};

use super::forecast::Forecast;
use super::{Allocator, Candidates, LARGEST_BATCH, Outcome};

/// Batch normalisation fails on a single sample.
const FIRST_BATCH: u64 = 2;
/// How far to leap when two trials show no growth to extrapolate.
const LEAP: u64 = 64;
/// Fragmentation lets a size fit just above one that does not, so a forecast looks this far on.
const LOOK_PAST_FAILURE: u64 = 3;
/// With no size known to fit, each miss steps back this many times further.
const STEP_BACK: f64 = 6.0;
/// From so many trials on, a size that fails within one part in so many ends the search.
pub const CLOSE_ENOUGH: [(u32, u64); 3] = [(5, 100), (7, 50), (10, 33)];
/// Of the answer. Sizes nearer to it fail and fit by turns for many jobs.
const DOUBTFUL_THOUSANDTHS: std::ops::Range<u64> = 850..950;
/// After so many sizes have failed against the forecast, it is no longer believed.
const MOST_MISSES: u32 = 3;
/// A size that is likely to be too large by less has only met fragmentation, which no measure of its need shows.
const MEASURABLE_EXCESS: f64 = 0.05;

/// What a size took, as far as its trial went.
#[derive(Debug)]
pub struct Measured {
    pub size: u64,
    pub peaks: Peaks,
    pub workload: Option<Workload>,
}

impl Measured {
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
pub enum Step {
    Try(u64),
    Done(Outcome),
}

#[derive(Clone)]
#[allow(clippy::struct_excessive_bools, reason = "they are independent facts")]
pub struct Bracket {
    pub candidates: Candidates,
    /// What forecasts must stay within.
    pub budget_bytes: u64,
    allocator: Allocator,
    /// In rising order.
    fitted: Vec<Arc<Measured>>,
    /// Those of trials that saw less. They still tell which allocations follow the batch.
    earlier: Vec<Arc<Measured>>,
    /// From the latest trial that ran to its end, and from the latest failure if that explains itself.
    forecast: Option<Arc<Forecast>>,
    forecast_of_failure: Option<Arc<Forecast>>,
    has_measured_need: bool,
    smallest_failure: Option<u64>,
    /// Sizes that have failed against the forecast: since a need was measured, and since the last fit.
    misses: u32,
    misses_in_a_row: u32,
    /// Fits in a row that showed the forecast to be too low, and the first size that fitted against it.
    creeps_in_a_row: u32,
    first_surprise: Option<u64>,
    trials: u32,
    /// When a size is known to fail: by what share it is likely to be too large.
    excess: Option<f64>,
    /// Trials differ in which steps they run, so their allocations are harder to pair.
    pub runs_differ: bool,
    /// Sizes fail for something other than memory, of which a forecast knows nothing.
    pub bisects: bool,
    pub refuses_sizes: bool,
    /// A size that fits has yet to be followed through the whole run.
    pub needs_whole_trial: bool,
    pub trials_are_long: bool,
}

impl Bracket {
    pub fn new(candidates: Candidates, budget_bytes: u64, allocator: Allocator) -> Self {
        Self {
            candidates,
            budget_bytes,
            allocator,
            fitted: Vec::new(),
            earlier: Vec::new(),
            forecast: None,
            forecast_of_failure: None,
            has_measured_need: false,
            smallest_failure: None,
            misses: 0,
            misses_in_a_row: 0,
            creeps_in_a_row: 0,
            first_surprise: None,
            trials: 0,
            excess: None,
            runs_differ: false,
            bisects: false,
            refuses_sizes: false,
            needs_whole_trial: false,
            trials_are_long: false,
        }
    }

    /// For trials that see more than those so far, whose answer was too large by about `excess`.
    pub fn begin_again(&mut self, excess: f64) {
        *self = Self {
            excess: Some(excess),
            trials: self.trials,
            earlier: [&self.earlier[..], &self.fitted].concat(),
            refuses_sizes: self.refuses_sizes,
            needs_whole_trial: self.needs_whole_trial,
            trials_are_long: self.trials_are_long,
            ..Self::new(self.candidates, self.budget_bytes, self.allocator)
        };
    }

    pub fn has_trials(&self) -> bool {
        self.trials > 0
    }

    pub fn fitted_sizes(&self) -> Vec<u64> {
        self.earlier.iter().chain(&self.fitted).map(|it| it.size).collect()
    }

    fn largest_fit(&self) -> Option<u64> {
        self.fitted.last().map(|it| it.size)
    }

    pub fn is_open(&self, size: u64) -> bool {
        self.largest_fit() < Some(size)
            && self.smallest_failure.is_none_or(|failure| size < failure)
            && self.candidates.nearest(size) == size
    }

    /// Whether the search would be over if `size` fitted in the next trial.
    pub fn would_end_at(&self, size: u64) -> bool {
        self.ends_at(size, self.trials + 1)
    }

    fn ends_at(&self, size: u64, trials: u32) -> bool {
        let near = self.candidates.above(size).max(size + self.tolerance(size, trials));
        size >= self.candidates.max() || self.smallest_failure.is_some_and(|failure| failure <= near)
    }

    /// How far above `size` a failure may be and end the search, after that many trials.
    fn tolerance(&self, size: u64, trials: u32) -> u64 {
        let reached = CLOSE_ENOUGH.iter().rfind(|(from, _)| trials >= *from || self.trials_are_long);
        reached.map_or(0, |(_, parts)| size / parts)
    }

    pub fn expects_failure(&self, size: u64) -> bool {
        let forecasts = [&self.forecast, &self.forecast_of_failure];
        forecasts.into_iter().flatten().any(|forecast| !forecast.fits(size, self.budget_bytes))
    }

    pub fn record_fit(&mut self, measured: Measured) {
        let (size, measured) = (measured.size, Arc::new(measured));
        self.trials += 1;
        if self.largest_fit() > Some(size) {
            return self.fitted.insert(self.fitted.partition_point(|it| it.size < size), measured);
        }
        let is_surprise = self.expects_failure(size);
        let next = self.candidates.above(size);
        let was_the_limit = self.expects_failure(next);
        self.first_surprise = self.first_surprise.or(is_surprise.then_some(size));
        self.forecast_of_failure.take_if(|_| is_surprise);
        (self.misses_in_a_row, self.has_measured_need) = (0, false);
        self.forecast = self.forecast_from(&measured);
        let creeps = is_surprise || (was_the_limit && !self.expects_failure(next));
        self.creeps_in_a_row = if creeps { self.creeps_in_a_row + 1 } else { 0 };
        self.fitted.retain(|it| it.size < size);
        self.fitted.push(measured);
    }

    /// Some kernels take scratch space only at large sizes, which no small trial shows but a failed one does.
    pub fn record_failure(&mut self, size: u64, so_far: Option<Measured>) {
        let low = self.largest_fit().unwrap_or(0);
        let mut is_miss = !self.expects_failure(size);
        let forecast =
            so_far.filter(|_| self.forecast.is_some()).and_then(|it| self.forecast_from(&Arc::new(it)));
        if let Some(forecast) = forecast.filter(|it| !it.fits(size, self.budget_bytes)) {
            // It shows only the least that the size needs, so a search that believed each would creep down.
            let hoped = self.predicted(low, size);
            is_miss |= hoped > low && !forecast.fits(hoped, self.budget_bytes);
            self.forecast_of_failure = Some(forecast);
        }
        self.smallest_failure = Some(size);
        self.misses += u32::from(is_miss);
        self.misses_in_a_row += u32::from(is_miss);
        self.creeps_in_a_row = 0;
        self.trials += 1;
    }

    /// Whether the last failure is so far from the forecast that it pays to run that size with no limit.
    pub fn wants_need(&self) -> bool {
        let has_smaller = !(self.earlier.is_empty() && self.fitted.is_empty());
        let is_far = self.fitted.is_empty() && self.excess > Some(MEASURABLE_EXCESS);
        let is_due = self.misses_in_a_row == if is_far { 1 } else { 2 };
        has_smaller && is_due && !self.has_measured_need && self.misses <= MOST_MISSES && !self.bisects
    }

    /// Of a size that failed, when it ran with no limit. A failure alone says little of how far off it was.
    pub fn record_need(&mut self, need: Option<Measured>) {
        self.has_measured_need = true;
        let Some(need) = need.map(Arc::new) else { return };
        if let Some(forecast) = self.forecast_from(&need).filter(|it| !it.fits(need.size, self.budget_bytes))
        {
            (self.forecast, self.misses, self.misses_in_a_row) = (Some(forecast), 0, 0);
        }
    }

    /// With the nearest trial that is far enough below for rounding not to set the slope. One that is much further
    /// would make a search creep where memory grows ever more slowly.
    fn forecast_from(&self, larger: &Arc<Measured>) -> Option<Arc<Forecast>> {
        let smaller = || self.earlier.iter().chain(&self.fitted).filter(|it| it.size < larger.size);
        let apart = smaller().filter(|it| it.size <= larger.size - larger.size.div_ceil(8));
        let partner = apart.max_by_key(|it| it.size).or_else(|| smaller().next())?;
        Some(Arc::new(Forecast::new(partner, Arc::clone(larger), self.allocator)))
    }

    /// A size below the answer that fragmentation could make fail all the same: the one that people would round it
    /// down to, or the middle of those well below it that the forecast refuses.
    pub fn doubtful_size(&self) -> Option<u64> {
        let answer = self.smallest_failure.and(self.largest_fit())?;
        let is_refused = |size| self.forecast.as_ref().is_some_and(|it| !it.fits(size, self.budget_bytes));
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
            self.candidates.nearest(*size) == *size && self.fitted.iter().all(|it| it.size != *size)
        };
        below.filter(is_untried).or(round.filter(is_untried))
    }

    pub fn next_step(&self) -> Step {
        let sizes = self.candidates;
        let high = self.smallest_failure.map_or(sizes.max(), |failure| sizes.below(failure));
        let Some(low) = self.largest_fit() else {
            return match self.smallest_failure {
                None => Step::Try(sizes.above(FIRST_BATCH - 1)),
                Some(failure) if failure <= sizes.min() => Step::Done(Outcome::NothingFits),
                Some(failure) => Step::Try(sizes.nearest(self.step_back(failure, high).min(high))),
            };
        };
        if self.smallest_failure.is_none()
            && let Some(outcome) = self.flat_outcome(low == sizes.max())
        {
            return Step::Done(outcome);
        }
        if self.ends_at(low, self.trials) {
            let proved = self.smallest_failure.is_some();
            return Step::Done(if proved { Outcome::Largest(low) } else { Outcome::ReachedMax(low) });
        }
        Step::Try(sizes.nearest(self.guess(low, high)).clamp(sizes.above(low), high))
    }

    /// While no size is known to fit.
    fn step_back(&self, failure: u64, high: u64) -> u64 {
        match self.excess {
            _ if self.misses == 0 && self.forecast.is_some() => self.aim(0, self.predicted(0, high), high),
            Some(excess) => {
                let missed = self.misses_in_a_row.saturating_sub(1);
                (failure as f64 / (1.0 + excess * STEP_BACK.powf(missed.into()))).ceil() as u64
            }
            None if self.refuses_sizes => {
                let likely = self.candidates.up_to(high).divisors_of(failure);
                likely.get(likely.len() / 2).copied().unwrap_or(self.candidates.min().midpoint(failure))
            }
            None => self.candidates.min(),
        }
    }

    fn flat_outcome(&self, at_max: bool) -> Option<Outcome> {
        let (first, last) = (self.fitted.first()?, self.fitted.last()?);
        if let Some(smaller) = self.fitted.iter().rfind(|it| it.size.saturating_mul(LEAP) <= last.size) {
            // Random shapes move the peak a little whatever the batch is.
            let hardly_grew = last.peaks.peak_requested_bytes < first.peaks.peak_requested_bytes / 4 * 5;
            if !last.outgrows(first) || (hardly_grew && last.size >= LARGEST_BATCH / 2) {
                return Some(Outcome::Ignored(last.size));
            }
            return (!last.outgrows(smaller)).then_some(Outcome::StoppedGrowing(last.size));
        }
        (at_max && last.size >= 2 * first.size && !last.outgrows(first))
            .then_some(Outcome::Ignored(last.size))
    }

    fn guess(&self, low: u64, high: u64) -> u64 {
        let middle = low.midpoint(high + self.candidates.step());
        let Some(forecast) = self.forecast.as_ref().filter(|_| !self.bisects) else {
            // A second size that fits gives a forecast.
            return match (self.smallest_failure, self.excess) {
                (None, _) => low.saturating_mul(self.second_factor()),
                (Some(_), Some(_)) if !self.bisects => middle.min(low + low / 8),
                (Some(_), _) => middle,
            };
        };
        let predicted = self.predicted(low, high);
        if self.smallest_failure.is_none() && predicted == high && high > low.saturating_mul(LEAP) {
            // The job's data for such a batch could fill the host, so first see memory grow.
            let grows = !forecast.fits(LARGEST_BATCH, self.budget_bytes);
            return if grows { high } else { low.saturating_mul(LEAP) };
        }
        // Forecasts that keep missing must not make the search slower than bisection.
        let is_late_turn = self.trials >= 10 && self.trials.is_multiple_of(2) && self.misses > 1;
        if self.smallest_failure.is_some()
            && (is_late_turn || (self.misses >= MOST_MISSES && self.misses_in_a_row > 0))
        {
            return middle;
        }
        let aim = self.aim(low, predicted, high);
        if self.misses_in_a_row > 0 && predicted == high { aim.max(low.midpoint(high)) } else { aim }
    }

    /// The forecast's own size, and one near enough above it to end the search. Where the former needs a whole trial,
    /// the latter comes first, since a failure is quick. Each miss widens the step.
    fn aim(&self, low: u64, predicted: u64, high: u64) -> u64 {
        let sizes = self.candidates;
        let widened = |gap: u64, misses: u32| {
            gap.max(sizes.step()).saturating_mul(1 << (2 * misses.saturating_sub(1)).min(32))
        };
        let gap = if predicted > low {
            self.tolerance(predicted, self.trials + 2) / 2
        } else {
            self.tolerance(low, self.trials + 1)
        };
        let above = sizes.above(predicted).max(predicted.saturating_add(widened(gap, self.creeps_in_a_row)));
        let is_in_doubt = self.creeps_in_a_row > 0 || (self.misses_in_a_row > 0 && predicted == high);
        match self.smallest_failure {
            _ if predicted > low && !(self.needs_whole_trial || is_in_doubt) => predicted,
            None => above,
            Some(_) if predicted == low => above.min(low.midpoint(high + 1)).max(low + gap.min(high - low)),
            Some(_) if above <= high && self.misses_in_a_row == 0 && !self.would_end_at(predicted) => above,
            Some(_) if self.misses == 0 && !self.trials_are_long => predicted,
            Some(failure) => {
                let gap = self.tolerance(failure - self.tolerance(failure, self.trials + 1), self.trials + 1);
                predicted.min(failure.saturating_sub(widened(gap, self.misses_in_a_row)))
            }
        }
    }

    /// Layers come in sizes of twos and threes, so another factor shows best which allocations follow the batch.
    fn second_factor(&self) -> u64 {
        let peak = self.fitted.last().map_or(0, |it| it.peaks.peak_reserved_bytes);
        let fits = |factor: &u64| self.runs_differ && peak.saturating_mul(*factor) <= self.budget_bytes;
        [7, 5].into_iter().find(fits).unwrap_or(2)
    }

    /// The largest size from `low` to `high` that the forecasts allow.
    fn predicted(&self, low: u64, high: u64) -> u64 {
        let step = self.candidates.step();
        let fits = |index: u64| !self.expects_failure(index * step);
        let (mut fitting, last) = (low / step, high / step);
        let mut failing = last + 1;
        while failing - fitting > 1 {
            let middle = fitting.midpoint(failing).min(fitting.max(1).saturating_mul(8));
            if fits(middle) { fitting = middle } else { failing = middle }
        }
        while let Some(next) =
            (fitting + 2..=last.min(fitting + 1 + LOOK_PAST_FAILURE)).rev().find(|&index| fits(index))
        {
            fitting = next;
        }
        self.candidates.nearest(fitting * step)
    }
}
