//! The one loop of every search: which trial comes next, and whether it was enough.

use memfit_protocol::Reach;

use super::bracket::{Bracket, Measured, Step};
use super::{Allocator, Candidates, Ending, Outcome, Runner, Seen, Trial};

/// Tried in turn while the job has taken no size. Between them they are multiples of most counts of ranks, and large
/// enough for an image's side.
const OTHER_STARTS: [u64; 2] = [128, 120];
/// Enough to find that sizes must be multiples of 128.
const MOST_REFUSALS: usize = 10;
/// By what share a size is likely to be too large when its whole run failed: by fragmentation alone, and otherwise.
const EXCESSES: (f64, f64) = (0.01, 0.1);
/// A short trial and a whole one agree if each needs at least this share of what the other does.
const AS_MUCH: f64 = 0.98;
/// Trials that must go past this many events take seconds each.
const LONG_TRIAL_EVENTS: u64 = 4000;
/// A job's own limit moves with the size that it was started at. A smaller gain is not worth another start.
const WORTH_RAISING: f64 = 1.01;

pub struct Tried<Run> {
    pub size: u64,
    pub seen: Seen,
    pub run: Run,
}

pub struct Driver<Run> {
    bracket: Bracket,
    /// The largest size that has fitted, and the smallest that has not.
    pub best: Option<Tried<Run>>,
    pub bound: Option<Tried<Run>>,
    /// The trials in which the job failed by itself, and the sizes at which it did not.
    pub refused: Vec<Tried<Run>>,
    taken: Vec<u64>,
    /// That of the trials which propose. It grows when a whole trial shows that they were wrong.
    proposing: Reach,
    /// Sizes to try before any that the bracket would choose, last first.
    hints: Vec<u64>,
    own_limit: Option<u64>,
    /// The answer is only an estimate, and short trials will do.
    pub only_proposes: bool,
}

impl<Run> Driver<Run> {
    pub fn new(candidates: Candidates, budget_bytes: u64, allocator: Allocator) -> Self {
        Self {
            bracket: Bracket::new(candidates, budget_bytes, allocator),
            best: None,
            bound: None,
            refused: Vec::new(),
            taken: Vec::new(),
            proposing: Reach::Short,
            hints: Vec::new(),
            own_limit: None,
            only_proposes: false,
        }
    }

    pub fn candidates(&self) -> Candidates {
        self.bracket.candidates
    }

    pub fn refused_sizes(&self) -> Vec<u64> {
        self.refused.iter().map(|tried| tried.size).collect()
    }

    /// Has those sizes tried first, in that order.
    pub fn begin_with(&mut self, sizes: &[u64]) {
        self.hints.extend(sizes.iter().rev());
    }

    /// For a job whose budget moves with its size.
    pub fn bisect(&mut self) {
        self.bracket.bisects = true;
    }

    /// Makes the next search prove `size` and its bound, with trials that see what those so far did not.
    pub fn begin_again_at(&mut self, size: u64) {
        self.bracket.begin_again(EXCESSES.0);
        self.best = None;
        self.hints = [size].into_iter().chain(self.bound.take().map(|bound| bound.size)).collect();
    }

    /// Rules out sizes above `size`, and has it tried. A size below one that fitted can still fail.
    pub fn settle_at_or_below(&mut self, size: u64) {
        if self.best.as_ref().is_some_and(|best| best.size > size) {
            self.bracket.begin_again(EXCESSES.0);
            (self.best, self.bound) = (None, None);
        }
        self.bracket.candidates = self.bracket.candidates.up_to(size);
        self.hints = vec![self.bracket.candidates.max()];
    }

    /// If the runner fails, `best` and `bound` are what is known so far.
    pub fn search<R: Runner<Run = Run>>(&mut self, runner: &mut R) -> Result<Outcome, R::Error> {
        loop {
            let trial = match self.next() {
                Ok(trial) => trial,
                Err(outcome) => return Ok(outcome),
            };
            let (seen, run) = runner.run(trial, self.ahead_of(trial).as_slice())?;
            if trial.is_unlimited {
                let need = Measured { size: trial.size, peaks: seen.peaks, workload: seen.workload };
                self.bracket.record_need((seen.ending == Ending::Fitted).then_some(need));
            } else if !self.record(Tried { size: trial.size, seen, run }, trial.reach) {
                return Ok(Outcome::Failed);
            }
        }
    }

    fn next(&mut self) -> Result<Trial, Outcome> {
        self.hints.retain(|size| self.bracket.is_open(*size));
        if let Some(size) = self.hints.pop() {
            return Ok(self.trial_of(size, &self.bracket));
        }
        let bound = self.bound.as_ref().filter(|bound| bound.seen.can_be_measured);
        if let Some(Tried { size, .. }) = bound.filter(|_| self.bracket.wants_need()) {
            // One that saw only as far as the failure could miss a still later peak.
            let reach = if self.proposing == Reach::Short { Reach::Short } else { Reach::Whole };
            return Ok(Trial { size: *size, reach, is_unlimited: true });
        }
        match self.by_own_limit().unwrap_or_else(|| self.bracket.next_step()) {
            Step::Try(size) => Ok(self.trial_of(size, &self.bracket)),
            Step::Done(
                outcome
                @ (Outcome::Largest(size) | Outcome::ReachedMax(size) | Outcome::StoppedGrowing(size)),
            ) => {
                let is_accepted =
                    self.only_proposes || self.best.as_ref().is_none_or(|best| best.seen.is_final);
                if is_accepted {
                    self.doubt().ok_or(outcome)
                } else {
                    Ok(Trial { size, reach: Reach::Whole, is_unlimited: false })
                }
            }
            Step::Done(outcome) => Err(outcome),
        }
    }

    fn doubt(&self) -> Option<Trial> {
        Some(Trial { size: self.bracket.doubtful_size()?, reach: self.proposing, is_unlimited: false })
    }

    /// A size that would end the search is followed through the whole run at once.
    fn trial_of(&self, size: u64, bracket: &Bracket) -> Trial {
        let would_end = bracket.has_trials() && bracket.would_end_at(size) && !self.only_proposes;
        Trial { size, reach: if would_end { Reach::Whole } else { self.proposing }, is_unlimited: false }
    }

    /// The trial that follows if this one goes as forecast, where that can be told beforehand.
    fn ahead_of(&self, trial: Trial) -> Option<Trial> {
        if let Some(size) = self.hints.last() {
            return Some(self.trial_of(*size, &self.bracket));
        }
        if self.best.as_ref().is_some_and(|best| best.size == trial.size) {
            return self.doubt();
        }
        if trial.is_unlimited || !self.bracket.is_open(trial.size) {
            return None;
        }
        if !self.bracket.expects_failure(trial.size) {
            let next = Some(self.candidates().above(trial.size))
                .filter(|_| !self.bracket.would_end_at(trial.size))?;
            return self.bracket.expects_failure(next).then(|| self.trial_of(next, &self.bracket));
        }
        let mut after = self.bracket.clone();
        after.record_failure(trial.size, None);
        match after.next_step() {
            Step::Try(size) => Some(self.trial_of(size, &after)),
            Step::Done(Outcome::Largest(size)) if self.best.as_ref().is_some_and(|it| !it.seen.is_final) => {
                Some(self.trial_of(size, &after))
            }
            Step::Done(_) => None,
        }
    }

    fn by_own_limit(&self) -> Option<Step> {
        let candidates = self.bracket.candidates;
        let failure = self.bound.as_ref().map_or(u64::MAX, |bound| bound.size);
        let wanted = candidates.nearest(self.own_limit.filter(|limit| *limit < failure)?);
        Some(match &self.best {
            Some(best) if best.size == candidates.max() => Step::Done(Outcome::ReachedMax(best.size)),
            Some(best) if wanted as f64 <= best.size as f64 * WORTH_RAISING => {
                Step::Done(Outcome::Largest(best.size))
            }
            _ if wanted >= failure => Step::Done(Outcome::NothingFits),
            _ => Step::Try(wanted),
        })
    }

    /// Takes in a trial, which may also be one that was run before the search. False if the search cannot go on.
    pub fn record(&mut self, mut tried: Tried<Run>, reach: Reach) -> bool {
        let (size, ending) = (tried.size, tried.seen.ending);
        if let Ending::Failed { may_be_the_size } = ending {
            self.refused.push(tried);
            return self.get_round(size, may_be_the_size);
        }
        self.taken.push(size);
        if self.taken.len() == 1 && !self.refused.is_empty() {
            self.hints.clear();
            self.narrow_to_what_is_taken();
        }
        self.own_limit = tried.seen.own_limit;
        self.overrule(&tried, reach);
        let workload = tried.seen.workload.take();
        let measured = Measured { size, peaks: tried.seen.peaks, workload };
        if ending == Ending::Fitted {
            self.record_fit(tried, measured);
            return true;
        }
        self.bracket.record_failure(size, Some(measured).filter(|it| it.workload.is_some()));
        if let Ending::PastLimit { share } = ending {
            self.bracket.bisects = true;
            // What a kernel asks for is mostly in proportion to the batch.
            let (within, sizes) = (share.map(|share| (size as f64 * share + 1e-6) as u64), self.candidates());
            self.hints.extend(within.into_iter().flat_map(|it| [sizes.nearest(it), sizes.above(it)]));
        }
        self.bound = Some(tried);
        true
    }

    fn record_fit(&mut self, tried: Tried<Run>, measured: Measured) {
        self.bracket.budget_bytes = tried.seen.budget_bytes.unwrap_or(self.bracket.budget_bytes);
        self.bracket.needs_whole_trial |= !(tried.seen.is_final || self.only_proposes);
        self.bracket.runs_differ |= tried.seen.is_partial;
        self.bracket.record_fit(measured);
        if let Some(samples) = self.best.as_ref().and_then(|smaller| fixed_data_set(&smaller.seen, &tried)) {
            self.bracket.candidates = self.bracket.candidates.up_to(samples.max(tried.size));
        }
        if self.best.as_ref().is_none_or(|best| best.size <= tried.size) {
            self.best = Some(tried);
        }
    }

    /// Forgets the trials so far if this one shows them to be wrong.
    fn overrule(&mut self, tried: &Tried<Run>, reach: Reach) {
        let Tried { size, seen, .. } = tried;
        let best = self.best.as_ref();
        let is_late = reach == Reach::Whole
            && best.is_some_and(|best| {
                !best.seen.is_final && (best.seen.events < seen.events || best.size >= *size)
            });
        let excess = match seen.ending {
            Ending::Fitted if reach == Reach::Whole && self.short_trials_overstated(tried) => {
                self.proposing = Reach::Whole;
                EXCESSES.0
            }
            Ending::Fitted => return,
            Ending::OutOfMemory { needed_bytes } if is_late => {
                self.proposing = Reach::Past { events: seen.events, size: *size };
                self.bracket.trials_are_long |= seen.events > LONG_TRIAL_EVENTS;
                if needed_bytes <= self.bracket.budget_bytes { EXCESSES.0 } else { EXCESSES.1 }
            }
            _ if is_late => {
                self.proposing = Reach::Whole;
                EXCESSES.0
            }
            // An answer of 898 is a trap if 768 fails, so the search goes on below 768.
            _ if best.is_some_and(|best| best.size >= *size) => EXCESSES.0,
            _ => return,
        };
        self.bracket.begin_again(excess);
        (self.best, self.bound) = (None, None);
    }

    /// Whether they tried a large sample where the run never has it. With no such sample to blame, the whole run may
    /// only have won a race between threads, so their failures stand.
    fn short_trials_overstated(&self, whole: &Tried<Run>) -> bool {
        let Some(bound) = self.bound.as_ref().filter(|bound| !bound.seen.is_final) else { return false };
        let peak = |tried: &Tried<Run>| tried.seen.peaks.peak_requested_bytes as f64;
        [Some(bound), self.best.as_ref()].into_iter().flatten().any(|short| {
            let is_to_blame = short.seen.sample.as_ref().is_some_and(|sample| {
                (sample.share.is_some() && !sample.is_shuffled) || whole.seen.sample.as_ref() != Some(sample)
            });
            is_to_blame
                && peak(whole) < peak(short) * (whole.size as f64 / short.size as f64).min(1.0) * AS_MUCH
        })
    }

    /// False if no rule on sizes explains the job's failures.
    fn get_round(&mut self, size: u64, may_be_the_size: bool) -> bool {
        // A single sample breaks batch normalisation, in whichever step it comes.
        let is_below_all = self.taken.iter().min().is_some_and(|least| size < *least);
        if !(may_be_the_size || is_below_all) || self.refused.len() > MOST_REFUSALS {
            return false;
        }
        let (sizes, refused) = (self.candidates(), self.refused_sizes());
        if self.taken.is_empty() {
            let starts = OTHER_STARTS.into_iter().rev().map(|start| sizes.nearest(start));
            self.hints = starts.filter(|start| !refused.contains(start)).collect();
            return !self.hints.is_empty();
        }
        self.narrow_to_what_is_taken()
    }

    fn narrow_to_what_is_taken(&mut self) -> bool {
        let refused = self.refused_sizes();
        // A job may run out of memory before it comes to refuse its size.
        let fitted = self.bracket.fitted_sizes();
        let left = self.candidates().without(&refused, if fitted.is_empty() { &self.taken } else { &fitted });
        self.bracket.candidates = left.unwrap_or(self.bracket.candidates);
        self.bracket.refuses_sizes = true;
        left.is_some()
    }
}

/// The size of the training set, if the size is its loader's batch and the set does not grow with it.
fn fixed_data_set<Run>(smaller: &Seen, larger: &Tried<Run>) -> Option<u64> {
    let (before, now) = (smaller.training_data?, larger.seen.training_data?);
    (before.samples == now.samples && before.batch_size != larger.size && now.batch_size == larger.size)
        .then_some(now.samples)
}
