//! For a task that does not fit: the smallest card, or else the fewest cards, on which it has run.

use serde::Serialize;

use super::{Asking, Task};
use crate::card::CardChoice;
use crate::failure::{Failure, Fault};
use crate::fit::{CardRow, Judged};

const MOST_TRIED: usize = 3;
const MOST_CARDS: u32 = 512;
/// A model that is spread by its layers stays in one machine.
const MOST_CARDS_TO_GENERATE: u32 = 16;

/// Field names are keys of the JSON contract.
#[derive(Clone, Debug, Serialize)]
pub struct Elsewhere {
    pub gpu: String,
    pub gpu_count: u32,
    pub host_peak_bytes: Option<u64>,
}

impl Asking<'_> {
    pub(super) fn elsewhere(&self, task: Task, answer: &Judged) -> Result<Option<Elsewhere>, Failure> {
        let (report, count) = (&answer.report, self.card.devices);
        let needed =
            report.budget_bytes + report.shortfall_bytes.unwrap_or(0) + report.off_card.offloaded_bytes();
        let larger = self.card.larger_ones(report.budget.fraction, needed);
        let others = larger.into_iter().take(MOST_TRIED).map(|it| (it.card.name, count));
        // FSDP trains weights in fp32, with twice the bytes of one card's bf16.
        let shares = if task == Task::Full && count == 1 { 2 } else { u64::from(count) };
        let fewest = needed.saturating_mul(shares).div_ceil(report.budget_bytes).next_power_of_two();
        let most = if task == Task::Generate { MOST_CARDS_TO_GENERATE } else { MOST_CARDS };
        let counts = (0..MOST_TRIED).filter_map(|doublings| u32::try_from(fewest << doublings).ok());
        let more = counts.filter(|it| *it <= most).map(|count| (report.gpu.clone(), count));
        let mut tried = others.chain(more).map(|(gpu, count)| self.fits_on(task, gpu, count));
        tried.find_map(Result::transpose).transpose()
    }

    fn fits_on(&self, task: Task, gpu: String, gpu_count: u32) -> Result<Option<Elsewhere>, Failure> {
        self.progress.note(&format!("trying {} on {gpu_count} x {gpu}", task.name()));
        let own = self.job.card.clone();
        let card = if gpu == self.card.card.name {
            own
        } else {
            CardChoice { gpu: vec![gpu.clone()], memory: None, overhead: None, ..own }
        };
        match self.fit(&[task], &card, gpu_count, "1") {
            Ok(rows) => {
                let fitted = rows.iter().filter_map(CardRow::answered).find(|it| it.judgement.fits);
                Ok(fitted.map(|it| Elsewhere {
                    gpu,
                    gpu_count,
                    host_peak_bytes: it.report.off_card.host_peak_bytes,
                }))
            }
            Err(failure) if failure.fault == Fault::JobFailed => Ok(None),
            Err(failure) => Err(Failure { known: None, ..failure }),
        }
    }
}
