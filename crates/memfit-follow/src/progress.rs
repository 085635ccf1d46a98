//! Counts what the job has done, and says when a pass through a loader has had its share of steps.
//!
//! The job's *cycle* is some optimizer steps, an evaluation, and the first steps after it.

use foldhash::HashSet;
use memfit_protocol::Cuts;

pub const STEPS_AFTER_EVALUATION: u64 = 2;
/// Optimizer state appears in step 2, and step 3 is the first to start from a settled cache.
pub const FEWEST_STEPS: u64 = 3;
/// With heavy gradient accumulation a pass settles for `FEWEST_STEPS` after this many batches per step wanted.
const BATCHES_PER_STEP: f64 = 10.0;
/// A pass that neither trains nor evaluates in a way that can be seen is cut this late.
const BATCHES_PER_STEP_UNSEEN: u64 = 400;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Phase {
    #[default]
    SetUp,
    Forward,
    Backward,
    Update,
    Evaluation,
    Inference,
}

impl Phase {
    pub fn words(self) -> &'static str {
        match self {
            Self::SetUp => "set-up",
            Self::Forward => "the forward pass",
            Self::Backward => "the backward pass",
            Self::Update => "the optimizer step",
            Self::Evaluation => "evaluation",
            Self::Inference => "inference",
        }
    }

    pub fn trains(self) -> bool {
        matches!(self, Self::Forward | Self::Backward | Self::Update)
    }
}

/// One trip through a data loader, with the job's counts as it began.
#[derive(Clone, Copy, Debug)]
pub struct Pass {
    number: u64,
    pub batches: u64,
    pub length: Option<u64>,
    is_epoch: bool,
    steps: u64,
    inferences: u64,
    backwards: u64,
}

#[derive(Debug, Default)]
pub struct Progress {
    /// In each pass. `None` cuts none.
    pub steps_wanted: Option<u64>,
    /// Those that may be made now.
    pub cuts: Cuts,
    pub phase: Phase,
    pub calls: u64,
    pub backwards: u64,
    pub optimizer_steps: u64,
    pub skipped_steps: u64,
    pub has_optimizer: bool,
    pub was_cut: bool,
    pub step_of_evaluation: Option<u64>,
    evaluated_untrained: bool,
    inferences: u64,
    pub epochs: u64,
    trained_models: HashSet<u64>,
    /// Those that are open, oldest first.
    passes: Vec<Pass>,
    passes_begun: u64,
}

impl Progress {
    pub fn new(steps_wanted: Option<u64>, cuts: Cuts) -> Self {
        Self { steps_wanted, cuts, ..Self::default() }
    }

    /// Training steps, also of a job that updates its weights by hand.
    pub fn steps(&self) -> u64 {
        if self.has_optimizer { self.optimizer_steps } else { self.backwards }
    }

    /// Counted from 1. An evaluation belongs to the step before it.
    pub fn step_under_way(&self) -> u64 {
        self.steps() + u64::from(self.phase.trains() && (self.has_optimizer || self.phase == Phase::Forward))
    }

    pub fn trains(&self) -> bool {
        self.has_optimizer || self.backwards > 0
    }

    pub fn saw_evaluation(&self) -> bool {
        if self.backwards == 0 {
            self.calls > 0
        } else {
            self.step_of_evaluation.is_some() || self.evaluated_untrained
        }
    }

    /// `is_training` is the module's mode, and `has_graph` the grad mode.
    pub fn on_call(&mut self, model: u64, is_training: bool, has_graph: bool) {
        self.calls += 1;
        self.inferences += u64::from(!(is_training && has_graph && self.has_optimizer));
        if is_training && has_graph {
            self.trained_models.insert(model);
            self.phase = Phase::Forward;
        } else if !is_training && self.trained_models.contains(&model) {
            // A frozen teacher is never trained, and a target network keeps its training mode.
            self.on_evaluation();
        } else if self.phase == Phase::SetUp {
            self.phase = Phase::Inference;
        }
    }

    fn on_evaluation(&mut self) {
        self.phase = if self.trains() { Phase::Evaluation } else { Phase::Inference };
        if self.steps() == 0 {
            // A sanity check, before the optimizer's state exists. The real one is still to come.
            self.evaluated_untrained = true;
        } else if self.step_of_evaluation.is_none_or(|step| step < STEPS_AFTER_EVALUATION) {
            self.step_of_evaluation = Some(self.steps());
        }
    }

    pub fn on_backward(&mut self) {
        self.backwards += 1;
        self.phase = Phase::Backward;
    }

    /// The steps that a training pass gets, when each takes `accumulation` batches.
    pub fn steps_per_pass(&self, accumulation: f64) -> u64 {
        let wanted = self.steps_wanted.unwrap_or(0);
        wanted.min(FEWEST_STEPS.max((wanted as f64 * BATCHES_PER_STEP / accumulation).ceil() as u64))
    }

    /// Returns its number.
    pub fn begin_pass(&mut self, length: Option<u64>) -> u64 {
        self.passes_begun += 1;
        self.passes.push(Pass {
            number: self.passes_begun,
            batches: 0,
            length,
            is_epoch: false,
            steps: self.steps(),
            inferences: self.inferences,
            backwards: self.backwards,
        });
        self.passes_begun
    }

    /// Called before each batch, and at the pass's end. Returns whether it has just turned out to train.
    pub fn learn_purpose(&mut self, number: u64, is_at_end: bool) -> bool {
        let Some(place) = self.passes.iter().rposition(|pass| pass.number == number) else { return false };
        if self.evaluates(&self.passes[place], is_at_end) {
            self.on_evaluation();
        }
        let is_new_epoch = self.is_trained_on(&self.passes[place]) && !self.passes[place].is_epoch;
        self.passes[place].is_epoch |= is_new_epoch;
        self.epochs += u64::from(is_new_epoch);
        is_new_epoch
    }

    /// Whether to end the pass here, in the place of its next batch.
    pub fn cuts_pass(&self, number: u64) -> bool {
        let pass =
            self.passes.iter().rfind(|pass| pass.number == number && Some(pass.batches) != pass.length);
        let Some((pass, wanted)) = pass.zip(self.steps_wanted).filter(|_| self.cuts != Cuts::None) else {
            return false;
        };
        if self.is_trained_on(pass) {
            let steps = self.steps().saturating_sub(pass.steps);
            steps > 0 && steps >= self.steps_per_pass((pass.batches as f64 / steps as f64).max(1.0))
        } else if self.evaluates(pass, false) {
            self.cuts == Cuts::All && pass.batches.min(self.inferences - pass.inferences) >= wanted
        } else {
            self.cuts == Cuts::All && pass.batches >= wanted * BATCHES_PER_STEP_UNSEEN
        }
    }

    pub fn count_batch(&mut self, number: u64) {
        if let Some(pass) = self.passes.iter_mut().rfind(|pass| pass.number == number) {
            pass.batches += 1;
        }
    }

    pub fn end_pass(&mut self, number: u64) {
        self.passes.retain(|pass| pass.number != number);
    }

    /// The innermost one that has given a batch.
    pub fn open_pass(&self) -> Option<&Pass> {
        self.passes.iter().rfind(|pass| pass.batches > 0)
    }

    fn is_trained_on(&self, pass: &Pass) -> bool {
        self.backwards > pass.backwards
    }

    /// Before its end, a pass with few batches drawn may be a training pass that prefetches.
    fn evaluates(&self, pass: &Pass, is_at_end: bool) -> bool {
        !self.is_trained_on(pass) && self.inferences > pass.inferences && (is_at_end || pass.batches > 2)
    }

    /// In words, such as "epoch 4" and "evaluation batch 52".
    pub fn position(&self) -> Vec<String> {
        let pass = self.open_pass();
        let epoch = self.epochs + u64::from(self.phase.trains() && pass.is_some_and(|pass| !pass.is_epoch));
        let infers = matches!(self.phase, Phase::Evaluation | Phase::Inference);
        let batch = pass.filter(|pass| infers && pass.batches > 2 && !self.is_trained_on(pass));
        let count = memfit_protocol::thousands;
        let epoch = (epoch > 1).then(|| format!("epoch {}", count(epoch)));
        epoch
            .into_iter()
            .chain(batch.map(|pass| format!("{} batch {}", self.phase.words(), count(pass.batches))))
            .collect()
    }

    pub fn usual_reason(&self) -> &'static str {
        match self.phase {
            Phase::SetUp => "before any model runs",
            Phase::Inference => "an ordinary call",
            Phase::Evaluation if self.steps() == 0 => "evaluation before training",
            Phase::Evaluation => "evaluation needs most",
            _ => "an ordinary step",
        }
    }
}
