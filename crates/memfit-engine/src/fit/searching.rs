//! Runs the trials that the search asks for. Short ones find a size, and one of the whole run has to agree.

use memfit_analysis::search::{Candidates, Outcome, Sample, Search, Step};
use memfit_device::Budget;
use memfit_launch::{Ending, Reach, Run, Trials};

use super::question::Question;
use super::report::{FitReport, Limit, WithoutOutliers};
use super::trying::{Trying, is_over_host_memory};
use crate::card::ChosenCard;
use crate::failure::{Failure, Fault};
use crate::trial_row::largest_fit;

/// Tried when the first size fails: `{batch}` may be an image's side, which cannot be 2.
const SECOND_START: u64 = 128;
/// By what share a size is likely to be too large when its whole run failed: by fragmentation alone, and otherwise.
const EXCESSES: (f64, f64) = (0.01, 0.1);
/// A short trial and a whole one agree if each needs at least this share of what the other does.
const AS_MUCH: f64 = 0.98;

pub struct Searching {
    search: Search,
    pub best: Option<Run>,
    /// The smallest size that is known not to fit, with its run.
    pub refused: Option<(u64, Run)>,
    /// Until then, a trial that could end the search follows the whole run at once.
    has_tried_whole: bool,
    budget: Budget,
    /// Sizes to try before any that the search would choose, last first.
    hints: Vec<u64>,
}

impl Searching {
    pub fn new(trying: &Trying, candidates: Candidates, refused: Option<(u64, Run)>) -> Self {
        let mut search = Search::new(candidates, trying.budget.bytes()).under(trying.question.allocator);
        search.bisects = trying.strays.is_some();
        if let Some((batch, _)) = refused {
            search.record_failure(batch);
        }
        let hints = trying.hint.into_iter().flat_map(|size| [candidates.above(size), size]).collect();
        Self { search, best: None, refused, has_tried_whole: false, budget: trying.budget, hints }
    }

    /// For trials that skip nothing: a search that skips is far quicker, and leaves them two sizes to prove.
    pub fn scout(&mut self, trying: &mut Trying) -> Result<(), Failure> {
        let mut scouting = Self::new(trying, self.search.candidates(), None);
        let Trying { trials, card, question, .. } = trying;
        let found = trials
            .while_skipping(|trials| scouting.run(&mut Trying::new(trials, card, question, "skipping: ")?));
        match (found, scouting.refused) {
            (Some(Ok(Outcome::Largest(batch))), Some((refused, _))) => {
                self.search = scouting.search.again(EXCESSES.0);
                self.hints = vec![refused, batch];
            }
            (Some(Err(failure)), _)
                if failure.fault != Fault::JobFailed && failure.fault != Fault::BadInput =>
            {
                return Err(failure);
            }
            // The trials that follow meet the same end, or the same failure, and report it.
            _ => {}
        }
        Ok(())
    }

    pub fn max(&self) -> u64 {
        self.search.candidates().max()
    }

    pub fn run(&mut self, trying: &mut Trying) -> Result<Outcome, Failure> {
        loop {
            let outcome = self.narrow(trying)?;
            let (Outcome::Largest(batch) | Outcome::ReachedMax(batch) | Outcome::StoppedGrowing(batch)) =
                outcome
            else {
                return Ok(outcome);
            };
            if self.fails_further_down(trying)? {
                continue;
            }
            if self.best.as_ref().is_none_or(|best| best.is_final) {
                return Ok(outcome);
            }
            let run = trying.trial(Some(batch), Reach::Whole)?;
            if run.size_limit().is_none()
                && let Ending::Failed(failure) = run.ending
            {
                let circumstance = format!(" late in its run at {} {batch}", trying.question.searched);
                return Err(Failure::of_job(failure, &circumstance, ""));
            }
            if !run.fitted() || self.were_too_dark(&run) {
                self.begin_again(trying, batch, run);
            } else {
                self.best = Some(run);
                return Ok(outcome);
            }
        }
    }

    /// An answer of 898 is a trap if 768 fails, so the search then goes on below 768.
    fn fails_further_down(&mut self, trying: &mut Trying) -> Result<bool, Failure> {
        let Some(round) = self.search.doubtful_size() else { return Ok(false) };
        let run = trying.trial(Some(round), Reach::Short)?;
        let fails = matches!(run.ending, Ending::OutOfMemory(_));
        if fails {
            (self.search, self.best) = (self.search.again(EXCESSES.0), None);
            self.record(round, run);
        }
        Ok(fails)
    }

    /// Whether short trials tried a large sample where the run never has it. With no such sample to
    /// blame, the whole run may only have won a race between threads, so their failures stand.
    fn were_too_dark(&self, whole: &Run) -> bool {
        let peak = |run: &Run| run.peaks.peak_requested_bytes as f64;
        let short = self.best.as_ref().filter(|best| !best.is_final && self.refused.is_some());
        let sample = |run: &Run| run.peak_at.as_ref().and_then(|at| at.sample.clone());
        short.is_some_and(|short| {
            sample(short).is_some_and(|tried| {
                let may_be_misplaced = tried.share.is_some() && !tried.is_shuffled;
                may_be_misplaced || sample(whole) != Some(tried)
            }) && peak(whole) < peak(short) * AS_MUCH
        })
    }

    fn begin_again(&mut self, trying: &mut Trying, batch: u64, whole: Run) {
        let (needed, events) = match &whole.ending {
            Ending::OutOfMemory(details) => {
                (whole.peaks.peak_allocated_bytes + details.requested_bytes.unwrap_or(0), details.events)
            }
            _ => (0, None),
        };
        trying.trials.always_run_whole(events.map(|events| (events, batch)));
        let was_as_needed = self.best.as_ref().is_some_and(|short| {
            whole.peaks.peak_requested_bytes as f64 * AS_MUCH <= short.peaks.peak_requested_bytes as f64
                && needed <= self.search.budget_bytes
        });
        self.search = self.search.again(if was_as_needed { EXCESSES.0 } else { EXCESSES.1 });
        (self.best, self.refused, self.has_tried_whole) = (None, None, false);
        self.record(batch, whole);
    }

    fn record(&mut self, batch: u64, mut run: Run) {
        if run.fitted() {
            self.search.budget_bytes = self.budget.with_more_overhead(run.nccl_bytes).bytes();
            self.search.runs_differ |= run.followed && !run.coverage.completed;
            self.search.record_fit(Sample { batch, peaks: run.peaks, workload: run.workload.take() });
            if let Some(samples) = self.best.as_ref().and_then(|smaller| fixed_data_set(smaller, &run, batch))
            {
                self.search.lower_max(samples.min(self.max()));
            }
            self.best = Some(run);
        } else {
            self.search.record_failure(batch);
            // The card's peaks forecast nothing of the host's.
            self.search.bisects |= is_over_host_memory(&run);
            if let Some(limit) = run.size_limit() {
                self.search.bisects = true;
                // What a kernel asks for is mostly in proportion to the batch.
                let within = limit.share.map(|share| (batch as f64 * share + 1e-6) as u64);
                let candidates = self.search.candidates();
                self.hints
                    .extend(within.into_iter().flat_map(|it| [candidates.above(it), candidates.nearest(it)]));
            }
            self.refused = Some((batch, run));
        }
    }

    fn measure_need(&mut self, trying: &mut Trying) -> Result<(), Failure> {
        let Some((batch, refused)) = &self.refused else { return Ok(()) };
        // With no limit, a real job on the host's pool could fill this machine.
        if self.search.wants_need()
            && self.hints.is_empty()
            && refused.followed
            && refused.size_limit().is_none()
        {
            let mut run = trying.without_limit(*batch)?;
            if run.fitted() {
                self.search.record_need(Sample {
                    batch: *batch,
                    peaks: run.peaks,
                    workload: run.workload.take(),
                });
            }
        }
        Ok(())
    }

    fn narrow(&mut self, trying: &mut Trying) -> Result<Outcome, Failure> {
        let mut first_failure = None;
        loop {
            self.measure_need(trying)?;
            let hint = self.hints.pop().filter(|batch| self.search.is_open(*batch));
            let batch = match hint.map_or_else(|| self.search.next_step(), Step::Try) {
                Step::Try(batch) => batch,
                Step::Done(outcome) => return Ok(outcome),
            };
            let needs_whole = self.best.as_ref().map_or(self.refused.is_some(), |best| !best.is_final);
            let goes_whole = needs_whole && !self.has_tried_whole && self.search.would_end_at(batch);
            self.has_tried_whole |= goes_whole;
            let run = trying.trial(Some(batch), if goes_whole { Reach::Whole } else { Reach::Short })?;
            if let Some(failure) = first_failure.take().filter(|_| !run.fitted()) {
                return Err(failure);
            }
            let steps = |run: &Run| run.coverage.optimizer_steps;
            let is_too_large = run.size_limit().is_some() && largest_fit(&trying.rows).is_some();
            match run.ending {
                Ending::Failed(_) if is_too_large && batch > self.search.candidates().min() => {
                    self.record(batch, run);
                }
                // A single sample breaks batch normalisation, so the size above it is the smallest.
                Ending::Failed(_) if batch == 1 && self.refused.is_some() => return Ok(Outcome::NothingFits),
                Ending::Failed(failure) => {
                    let failure =
                        failed_at(failure, &trying.question.searched, batch, self.search.largest_fit());
                    let second_start = self.search.candidates().nearest(SECOND_START);
                    let is_first = trying.rows.is_empty() && trying.question.request.min.is_none();
                    if !(is_first && run.used_cuda && second_start > batch) {
                        return Err(failure);
                    }
                    first_failure = Some(failure);
                    self.search.raise_min(second_start);
                }
                Ending::OutOfMemory(_)
                    if goes_whole && self.best.as_ref().is_some_and(|best| steps(best) < steps(&run)) =>
                {
                    self.begin_again(trying, batch, run);
                }
                Ending::Fitted if goes_whole && self.were_too_dark(&run) => {
                    self.begin_again(trying, batch, run);
                }
                _ => self.record(batch, run),
            }
        }
    }
}

/// `None` unless the peak is with one of a few samples that are far larger than the rest.
pub fn without_outliers(
    trials: &mut Trials,
    card: &ChosenCard,
    question: &Question,
    report: &FitReport,
) -> Result<Option<WithoutOutliers>, Failure> {
    let share = report.peak_at.as_ref().and_then(|at| at.sample.as_ref()?.share);
    let is_bounded = report.limited_by.is_none_or(|limit| limit == Limit::Memory);
    let Some((share, candidates)) = share.zip(question.candidates).filter(|_| is_bounded) else {
        return Ok(None);
    };
    trials.leave_out_outliers(true);
    let mut trying = Trying::new(trials, card, question, "without the largest samples: ")?;
    let outcome = Searching::new(&trying, candidates, None).narrow(&mut trying);
    trials.leave_out_outliers(false);
    Ok(match outcome? {
        Outcome::Largest(batch_size) | Outcome::ReachedMax(batch_size) if Some(batch_size) > report.size => {
            Some(WithoutOutliers { share, batch_size })
        }
        _ => None,
    })
}

/// The size of the training set, if `{batch}` is its loader's batch size and the set does not grow with it.
fn fixed_data_set(smaller: &Run, larger: &Run, batch: u64) -> Option<u64> {
    let (before, now) = (smaller.training_data?, larger.training_data?);
    (before.samples == now.samples && before.batch_size != batch && now.batch_size == batch)
        .then_some(now.samples)
}

fn failed_at(failure: memfit_launch::Failure, name: &str, batch: u64, largest_fit: Option<u64>) -> Failure {
    let advice = match largest_fit {
        Some(fitted) => format!("{fitted} ran, so if it takes only some sizes, set --max or --multiple-of"),
        None => "if that size is too small for it, set --min".to_owned(),
    };
    Failure::of_job(failure, &format!(" at {name} {batch}"), &advice)
}
