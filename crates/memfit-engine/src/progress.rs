//! What the engine tells the user who waits.

use memfit_protocol::Standing;

use crate::fit::Judged;
use crate::trial_row::TrialRow;

/// The answer as it stands while the rest of the run is checked.
#[derive(Clone, Debug, Default)]
pub struct SoFar {
    /// Its name, and the size. `None` if the job is run as it stands.
    pub size: Option<(String, u64)>,
    /// The smallest that has not fitted.
    pub bound: Option<u64>,
    pub peak_bytes: u64,
    /// `None` on a card with no limit.
    pub budget_bytes: Option<u64>,
}

/// Hears what the engine is doing. `context` is the card or the change that it is for, where there are several, and
/// those may speak at the same time.
pub trait Progress: Sync {
    /// What is under way, until the next call or the answer.
    fn step(&self, what: &str);

    /// How far the whole trial of the latest step has come.
    fn standing(&self, context: &str, standing: Standing);

    fn trial_ended(&self, context: &str, trial: &TrialRow);

    /// It may be said again and again.
    fn so_far(&self, context: &str, answer: &SoFar);

    /// The answer itself, before further runs that only add to it, or the other rows of its table.
    fn answered(&self, context: &str, answer: &Judged);

    /// What the user should know now, and not only with the answer.
    fn note(&self, message: &str);

    fn warn(&self, message: &str) {
        self.note(&format!("warning: {message}"));
    }
}
