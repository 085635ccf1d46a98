//! When no set of changes fits: what stands in the way, and what the job would fit on.

use memfit_protocol::Change;

use super::Advising;
use crate::failure::Failure;
use crate::fit::report::{FitReport, Obstacle};

const MOST_CARDS_TRIED: usize = 3;
const CARDS_IN_A_NODE: u64 = 8;

impl Advising<'_> {
    /// `least` is the answer with `changes`, which come closest.
    pub(super) fn obstacle(
        &self,
        state_bytes: u64,
        baseline: &FitReport,
        changes: &[Change],
        least: &FitReport,
    ) -> Result<Obstacle, Failure> {
        let needed = least.budget_bytes.saturating_add(least.shortfall_bytes.unwrap_or(0));
        // NCCL's buffers come along to another card.
        let beside = least.budget.overhead_bytes.saturating_sub(self.card.card.overhead_bytes);
        let size = least.trials.iter().filter_map(|trial| trial.batch_size).min();
        let cards = self.card.larger_ones(self.question.fraction, needed + beside);
        let mut smallest_gpu = None;
        for card in cards.iter().take(MOST_CARDS_TRIED) {
            let elsewhere = Advising { card, ..*self };
            if elsewhere.with(changes, |fitting| fitting.fits_at(size))?.unwrap_or(false) {
                smallest_gpu = Some(card.card.name.clone());
                break;
            }
        }
        // What is not state stays on each card.
        let rest = baseline.peaks.peak_allocated_bytes.saturating_sub(state_bytes).min(needed);
        let gpu_count =
            baseline.budget_bytes.checked_sub(rest).filter(|room| *room > 0 && state_bytes > 0).map(|room| {
                let count = state_bytes.div_ceil(room).max(2) * u64::from(self.card.world_size);
                if count < CARDS_IN_A_NODE {
                    count.next_power_of_two()
                } else {
                    count.next_multiple_of(CARDS_IN_A_NODE)
                }
            });
        Ok(Obstacle { state_bytes, needed_bytes: needed, smallest_gpu, gpu_count })
    }
}
