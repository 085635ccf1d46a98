//! `memfit fit --advise`: the same question again with one change at a time, and then with the best set of them.

mod obstacle;
mod offers;
mod plan;
mod words;

use std::cmp::Reverse;

use memfit_device::Size;
use memfit_launch::Trials;
use memfit_protocol::{Change, ChangeKind, caveat};

use super::fitting::{Answer, Fitting};
use super::question::Question;
use super::report::{Advice, FitReport, Limit, Outcome, Untried};
use crate::card::ChosenCard;
use crate::failure::{Failure, Fault};

/// On a machine whose RAM is not known, changes may take the job's to this many times its own.
const MORE_RAM: u64 = 2;

/// What the trials of changes share.
struct Advising<'a> {
    question: &'a Question<'a>,
    trials: &'a mut Trials,
    card: &'a ChosenCard,
    /// The RAM of the job as it is.
    own_host_bytes: u64,
}

impl Advising<'_> {
    /// Also gives the job's own error, if the changes make it fail.
    fn with<T>(
        &mut self,
        changes: &[Change],
        ask: impl FnOnce(Fitting) -> Result<T, Failure>,
    ) -> Result<Result<T, String>, Failure> {
        self.trials.set_changes(changes.to_vec());
        let titles: Vec<&str> = changes.iter().map(words::title).collect();
        let context = titles.join(" + ") + ": ";
        let result =
            ask(Fitting::new(self.trials, self.card, self.question, &context)?.without_tight_verdict());
        self.trials.set_changes(Vec::new());
        match result {
            Err(failure) if failure.fault == Fault::JobFailed => {
                Ok(Err(failure.error.last_words().to_owned()))
            }
            other => other.map(Ok),
        }
    }

    fn answer(&mut self, changes: &[Change]) -> Result<Result<FitReport, String>, Failure> {
        self.answer_from(changes, None)
    }

    /// `size` is likely to be near the answer.
    fn answer_from(
        &mut self,
        changes: &[Change],
        size: Option<u64>,
    ) -> Result<Result<FitReport, String>, Failure> {
        let answer = self.with(changes, |fitting| fitting.starting_at(size).answer_question())?;
        Ok(answer.map(|Answer { mut report, .. }| {
            let needed = report.off_card.host_peak_bytes.unwrap_or(0);
            let offloads = changes.iter().any(|change| change.kind == ChangeKind::OffloadActivations);
            if self.card.host_memory.is_none() && (offloads || self.moves_much(changes, needed)) {
                report.caveats.push(caveat::ram_unknown(Size(needed)));
            }
            report
        }))
    }

    fn moves_much(&self, changes: &[Change], host_bytes: u64) -> bool {
        changes.iter().any(|change| change.kind == ChangeKind::ResultsToCpu)
            && host_bytes > self.own_host_bytes * MORE_RAM
    }
}

pub fn advise(
    question: &Question,
    trials: &mut Trials,
    card: &ChosenCard,
    baseline: &mut Answer,
) -> Result<(), Failure> {
    question.progress.step("looking for changes to try");
    let survey = offers::gather(question, trials, card, baseline)?;
    let own_host_bytes = baseline.report.off_card.host_peak_bytes.unwrap_or(0);
    let mut advising = Advising { question, trials, card, own_host_bytes };
    let (mut rows, mut alone, mut untried) = (Vec::new(), Vec::new(), Vec::new());
    for change in survey.changes {
        if let Some(package) = change.needs.clone() {
            untried.push(Untried { kind: change.kind, title: words::title(&change), package });
            continue;
        }
        let answer = advising.answer(std::slice::from_ref(&change))?;
        let outcome = answer.as_ref().map_or_else(|_| Outcome::of_failure(), Outcome::of);
        rows.push(Advice {
            change: words::describe(&change),
            outcome,
            error: answer.as_ref().err().cloned(),
        });
        alone.extend(answer.ok().map(|report| (change, report)));
    }
    rows.sort_by_key(|Advice { outcome, error, .. }| {
        (error.is_some(), !outcome.has_room, Reverse(outcome.size), outcome.peaks.peak_allocated_bytes)
    });
    let best = advising.best_set(alone, &baseline.report)?;
    let report = &mut baseline.report;
    // A larger card does nothing for the host's RAM.
    if !report.has_room()
        && report.limited_by != Some(Limit::HostMemory)
        && !best.as_ref().is_some_and(|(_, best)| best.has_room())
    {
        let (changes, least) = best.as_ref().map_or((&[][..], &*report), |(changes, best)| (changes, best));
        report.obstacle = Some(advising.obstacle(survey.state_bytes, report, changes, least)?);
    }
    let plan = best.map(|(changes, best)| super::report::Plan {
        changes: changes
            .iter()
            .map(|it| Advice { change: words::describe(it), outcome: Outcome::of(&best), error: None })
            .collect(),
        outcome: Outcome::of(&best),
    });
    (report.advice, report.untried, report.plan) = (Some(rows), Some(untried), Some(plan));
    Ok(())
}
