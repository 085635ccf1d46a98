//! For a task that does not fit: the smallest card, or else the fewest cards, on which it has run.

use serde::Serialize;

use super::{Asking, Task};
use crate::card::CardChoice;
use crate::failure::{Failure, Fault};
use crate::fit::Judged;

const MOST_TRIED: usize = 3;
const MOST_CARDS: u32 = 512;
/// A model that is spread by its layers stays in one machine.
const MOST_CARDS_TO_GENERATE: u32 = 16;

/// Field names are keys of the JSON contract.
#[derive(Clone, Debug, Serialize)]
pub struct Elsewhere {
    pub gpu: String,
    pub gpu_count: u32,
}

impl Asking<'_> {
    pub(super) fn elsewhere(&self, task: Task, answer: &Judged) -> Result<Option<Elsewhere>, Failure> {
        let (report, count) = (&answer.report, self.card.devices);
        let needed =
            report.budget_bytes + report.shortfall_bytes.unwrap_or(0) + report.off_card.offloaded_bytes();
        let larger = self.card.larger_ones(report.budget.fraction, needed);
        let others =
            larger.into_iter().take(MOST_TRIED).map(|it| Elsewhere { gpu: it.card.name, gpu_count: count });
        // FSDP trains weights in fp32, with twice the bytes of one card's bf16.
        let shares = if task == Task::Full && count == 1 { 2 } else { u64::from(count) };
        let fewest = needed.saturating_mul(shares).div_ceil(report.budget_bytes).next_power_of_two();
        let most = if task == Task::Generate { MOST_CARDS_TO_GENERATE } else { MOST_CARDS };
        let counts = (0..MOST_TRIED).filter_map(|doublings| u32::try_from(fewest << doublings).ok());
        let more =
            counts.filter(|it| *it <= most).map(|gpu_count| Elsewhere { gpu: report.gpu.clone(), gpu_count });
        for place in others.chain(more) {
            if self.fits_on(task, &place)? {
                return Ok(Some(place));
            }
        }
        Ok(None)
    }

    fn fits_on(&self, task: Task, place: &Elsewhere) -> Result<bool, Failure> {
        self.progress.note(&format!("trying {} on {} x {}", task.name(), place.gpu_count, place.gpu));
        let own = self.job.card.clone();
        let card = if place.gpu == self.card.card.name {
            own
        } else {
            CardChoice { gpu: vec![place.gpu.clone()], memory: None, overhead: None, ..own }
        };
        match self.fit(&[task], &card, place.gpu_count, "1") {
            Ok(rows) => Ok(rows.iter().any(|row| row.answered().is_some_and(|it| it.judgement.fits))),
            Err(failure) if failure.fault == Fault::JobFailed => Ok(false),
            Err(failure) => Err(Failure { known: None, ..failure }),
        }
    }
}
