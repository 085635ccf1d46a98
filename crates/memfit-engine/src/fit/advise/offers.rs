//! The changes that are worth a trial: those that the script lacks, and the fixes of its findings.

use memfit_analysis::explain::{Explanation, explain};
use memfit_launch::{Ending, Trials};
use memfit_protocol::{Change, ChangeKind, Survey};
use memfit_trace::Category;

use crate::card::ChosenCard;
use crate::explain::fixes::fix_of;
use crate::explain::recording::trace_of;
use crate::failure::Failure;
use crate::fit::fitting::Answer;
use crate::fit::question::Question;

/// A change that could save less than this share of the budget is not tried, unless the shortfall is as small.
const NEGLIGIBLE: u64 = 100;

pub fn gather(
    question: &Question,
    trials: &Trials,
    card: &ChosenCard,
    baseline: &mut Answer,
) -> Result<Survey, Failure> {
    let mut surveying = trials.branch();
    surveying.changes = vec![Change::default()];
    let run = surveying.run(&baseline.to_record(card)?)?;
    let general = match &run.ending {
        Ending::Failed(failure) => Err(Failure::of_job(failure.clone(), " in the search for changes", "")),
        _ => run.survey().map_err(Failure::from),
    };
    let general = baseline.go_without("the general advice", general)?;
    let trace = baseline.go_without("the advice on findings", trace_of(&run, card))?;
    baseline.report.advice_is_partial = general.is_none() || trace.is_none();
    let explanation = trace.flatten().map(|trace| explain(&trace));

    let mut survey = general.unwrap_or_default();
    survey.changes.extend(explanation.iter().flat_map(|it| it.findings.iter().filter_map(fix_of)));
    let report = &baseline.report;
    let least =
        (report.budget_bytes / NEGLIGIBLE).min(report.shortfall_bytes.map_or(u64::MAX, |bytes| bytes / 2));
    let is_searched = question.candidates.is_some();
    survey.changes.retain(|change| match change.kind {
        // The user's batch is the micro-batch.
        ChangeKind::MicroBatch if is_searched && question.searched == memfit_protocol::SEARCHED => false,
        ChangeKind::ShorterLength => !is_searched || question.searched == memfit_protocol::SEARCHED,
        // What is small now may fill the card at a larger size.
        ChangeKind::ActivationCheckpointing | ChangeKind::OffloadActivations => {
            is_searched || explanation.as_ref().is_none_or(|it| most_activations(it) >= least)
        }
        _ => change.most_bytes.is_none_or(|bytes| bytes >= least),
    });
    baseline.report.explanation = explanation.filter(|_| !baseline.report.has_room());
    Ok(survey)
}

fn most_activations(explanation: &Explanation) -> u64 {
    let points = explanation.devices.iter().flat_map(|device| &device.timeline.points);
    points.map(|point| point.categories[Category::Activations]).max().unwrap_or(u64::MAX)
}
