//! The `memfit run --limit` for a job, and how many copies a card holds.

use memfit_device::MIB;
use memfit_launch::{CardSpec, Error, Run, Trial, Trials};
use memfit_protocol::{Reach, caveat};

use super::fitting::Answer;
use super::question::Question;
use crate::card::ChosenCard;
use crate::failure::Failure;

/// Without a workload to replay, limits are tried at these multiples of the peak, plus the room that
/// TensorFlow and JAX are left for their libraries.
const MULTIPLES: [f64; 3] = [1.1, 1.5, 2.5];
const ROOM_FOR_LIBRARIES: u64 = 64 * MIB;

/// As for TensorFlow and JAX, whose pools take what there is.
pub fn needs_runs(run: &Run) -> bool {
    !run.has_own_allocator
}

pub fn count(
    trials: &Trials,
    card: &ChosenCard,
    question: &Question,
    answer: &mut Answer,
) -> Result<(), Failure> {
    let (overhead, peaks) = (answer.report.budget.overhead_bytes, answer.run.peaks);
    let is_proved = !needs_runs(&answer.run);
    let limits: Vec<u64> = if is_proved {
        // The trial itself ran within its reserved peak.
        let (budget, reserved) = (answer.report.budget_bytes, peaks.peak_reserved_bytes);
        let replay =
            |requests| question.allocator.proved_need(&requests, budget, reserved, question.fraction);
        let need = answer.run.all_requests().and_then(replay);
        vec![need.map_or(reserved, |need| need.max(peaks.peak_allocated_bytes).min(reserved))]
    } else {
        question.progress.step("finding its smallest limit");
        let limit =
            |multiple: &f64| (peaks.peak_allocated_bytes as f64 * multiple) as u64 + ROOM_FOR_LIBRARIES;
        MULTIPLES.iter().map(limit).collect()
    };
    let room = card.room();
    for usable in limits {
        let limit = (usable.max(2 * MIB) + overhead).next_multiple_of(MIB);
        if limit <= room && (is_proved || runs_within(trials, card, limit)?) {
            // A limit is hard, so it gets the margin that the card does.
            let limit =
                ((limit as f64 / question.fraction) as u64).next_multiple_of(MIB).min(room / MIB * MIB);
            let used = answer.report.off_card;
            let in_ram =
                used.host_memory_bytes.zip(used.host_peak_bytes).and_then(|(all, one)| all.checked_div(one));
            answer.report.smallest_limit_bytes = Some(limit);
            answer.report.copies = Some((room / limit).min(in_ram.unwrap_or(u64::MAX)));
            return Ok(());
        }
    }
    answer.report.caveats.push(caveat::no_smallest_limit());
    Ok(())
}

/// Runs the job as its user would, under `memfit run`.
fn runs_within(trials: &Trials, card: &ChosenCard, limit: u64) -> Result<bool, Failure> {
    let mut wrapper = vec![std::env::current_exe().map_err(Error::from)?.into()];
    let flags = format!("run --limit {limit}B --overhead {}B --", card.card.overhead_bytes);
    wrapper.extend(flags.split(' ').map(Into::into));
    let whole_card = CardSpec { held_bytes: 0, ..card.null_card(card.budget(1.0)?) };
    Ok(trials.run_under(wrapper, &Trial::new(None, Reach::Whole, whole_card))?.fitted())
}
