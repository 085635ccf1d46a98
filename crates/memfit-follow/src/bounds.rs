//! How much work a trial may do. Work is counted and not timed, so that a busy machine gives the same answer.
//!
//! A unit is about 10 microseconds of one core, in the jobs of `docs/compatibility.md`.

/// About 100,000 skipped steps of a plain loop, or 1,000 steps of ResNet-50 that run.
const MOST: f64 = 7_000_000.0;

/// Of the work of steps that run, what may go into steps that only show how the allocator's blocks move.
const ALLOWANCE: f64 = 480_000.0;

// The rest are shares of the bound.
/// From here on passes are cut short, so as to reach later epochs.
const PATIENCE: f64 = 0.7;
/// What cut passes may take to reach the last epoch.
const AFTER_A_CUT: f64 = 0.3;
const BETWEEN_CHECKPOINTS: f64 = 0.03;
/// The first steps that run meet each kind of input, and say nothing of what later ones cost.
const GETTING_TO_KNOW: f64 = 0.2;
/// A short trial goes this far, and further if it has yet to see the job's cycle.
pub const SHORT: f64 = 0.015;
const IN_SEARCH_OF_A_CYCLE: f64 = 0.07;
/// Heavy accumulation may use up the bound before the optimizer's state has been seen.
const OVERTIME: f64 = 10.0;

pub struct Bounds {
    effort: f64,
    /// As shares of the bound: all the work so far, and that of steps which ran.
    pub spent: f64,
    pub spent_running: f64,
    allowance: f64,
    patience: f64,
    end: f64,
    /// What had been spent at the last checkpoint, and the share of the run that was done.
    checkpoint: (f64, Option<f64>),
    has_cut: bool,
}

impl Bounds {
    pub fn new(effort: f64) -> Self {
        Self {
            effort,
            spent: 0.0,
            spent_running: 0.0,
            allowance: ALLOWANCE * effort,
            patience: PATIENCE,
            end: 1.0,
            checkpoint: (0.0, None),
            has_cut: false,
        }
    }

    pub fn charge(&mut self, work: f64, has_run: bool) {
        let share = work / (self.effort * MOST);
        self.spent += share;
        self.spent_running += if has_run { share } else { 0.0 };
    }

    pub fn spend_allowance(&mut self, work: f64) {
        self.allowance -= work;
    }

    pub fn has_allowance(&self) -> bool {
        self.allowance > 0.0
    }

    pub fn wants_checkpoint(&self) -> bool {
        (self.has_cut || !self.is_impatient()) && self.lasting() >= self.checkpoint.0 + BETWEEN_CHECKPOINTS
    }

    /// The work that tells what the rest of the run will cost.
    fn lasting(&self) -> f64 {
        self.spent - self.spent_running.min(GETTING_TO_KNOW)
    }

    /// Gives up early where the run's end is known to be out of reach, and on a loop that only serves. Passes are then
    /// cut, and the same is asked again of the shorter run.
    pub fn checkpoint(&mut self, done: Option<f64>, trains: bool) {
        let lasting = self.lasting();
        let (spent_before, done_before) = std::mem::replace(&mut self.checkpoint, (lasting, done));
        let is_hopeless = match done.zip(done_before) {
            Some((done, before)) => {
                done > before
                    && (lasting - spent_before) * (1.0 - done) > (self.end - self.spent) * (done - before)
            }
            None => done.is_none() && (!trains || self.has_cut) && spent_before > 0.0,
        };
        if is_hopeless {
            self.patience = self.patience.min(self.spent);
            self.end = self.spent + if self.has_cut { 0.0 } else { SHORT };
        }
    }

    pub fn note_cut(&mut self) {
        if !std::mem::replace(&mut self.has_cut, true) {
            self.end = (self.spent + AFTER_A_CUT).min(1.0).max(self.spent + SHORT);
            self.checkpoint = (self.lasting(), None);
        }
    }

    pub fn is_impatient(&self) -> bool {
        self.spent >= self.patience
    }

    pub fn share_spent(&self) -> f64 {
        self.spent / self.end
    }

    pub fn ends_whole_trial(&self) -> bool {
        self.spent >= self.end
    }

    pub fn ends_short_trial(&self, has_seen_cycle: bool) -> bool {
        self.spent >= if has_seen_cycle { SHORT } else { IN_SEARCH_OF_A_CYCLE }
    }

    pub fn is_past_overtime(&self) -> bool {
        self.spent > OVERTIME
    }
}
