//! What the driver asks for, and what it is told.

use memfit_protocol::{Peaks, Reach, Sample, TrainingData};
use memfit_trace::Workload;

/// Runs trials: in the launcher's processes, in the user's own, or in a test's imagination.
pub trait Runner {
    /// Its own account of a trial, which the driver keeps for the answer.
    type Run;
    type Error;

    /// `ahead` is likely to be asked for next, and may be started beside it.
    fn run(&mut self, trial: Trial, ahead: &[Trial]) -> Result<(Seen, Self::Run), Self::Error>;
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Trial {
    pub size: u64,
    pub reach: Reach,
    /// It only measures what the size needs, on a card with no limit.
    pub is_unlimited: bool,
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum Ending {
    #[default]
    Fitted,
    /// `needed_bytes` is what was in use with the request that failed.
    OutOfMemory { needed_bytes: u64 },
    /// Too large for something that no forecast knows, such as the host's RAM. `share` of the size may be within it.
    PastLimit { share: Option<f64> },
    /// The job failed for a reason of its own, which may be that it does not take this size.
    Failed { may_be_the_size: bool },
}

#[derive(Clone, Debug, Default)]
pub struct Seen {
    pub ending: Ending,
    pub peaks: Peaks,
    /// Of a trial that ran out, it ends with the request that failed.
    pub workload: Option<Workload>,
    /// A trial of the whole run would see no more.
    pub is_final: bool,
    /// Its calls of models and backward passes.
    pub events: u64,
    /// It skipped steps or stopped, so that another trial's allocations are harder to pair with its own.
    pub is_partial: bool,
    /// The same trial can be run with no limit. A real one could fill the machine.
    pub can_be_measured: bool,
    /// What the allocator had, if that may be less than was thought.
    pub budget_bytes: Option<u64>,
    pub training_data: Option<TrainingData>,
    /// The largest of a data set, if it was there at the peak or the failure.
    pub sample: Option<Sample>,
    /// The largest size that the job itself says it can take, as a server does of its context.
    pub own_limit: Option<u64>,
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
    /// The job fails for a reason of its own, which no other size gets round.
    Failed,
}
