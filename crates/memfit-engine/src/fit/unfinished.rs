//! The answer so far, when the user or the clock ends the wait.

use std::fmt::Write;

use memfit_protocol::caveat;

use super::fitting::{Answer, Fitting, failed_in, lower_bound};
use super::report::{FitReport, Limit, Report, Verdict};
use crate::failure::{Failure, Known};
use crate::job::Attempt;
use crate::trial_row::{TrialRow, largest_fit};

impl Failure {
    pub(super) fn with_report(self, report: FitReport) -> Self {
        self.knowing(Known::Fit(Report::Card(Box::new(report.into()))))
    }

    pub(super) fn take_report(&mut self) -> Option<FitReport> {
        match *self.known.take()? {
            Known::Fit(Report::Card(answer)) => Some(answer.report),
            _ => None,
        }
    }

    /// As [`Answer::finish`] does.
    pub(super) fn finish(mut self, attempt: &Attempt) -> Self {
        match self.take_report() {
            Some(report) => {
                self.with_report(FitReport { caveats: attempt.conclude(report.caveats), ..report })
            }
            None => self,
        }
    }
}

impl Fitting<'_> {
    pub(super) fn with_what_is_known(&self, mut failure: Failure) -> Failure {
        if !failure.is_giving_up() || failure.trials.is_some() {
            return failure;
        }
        let answer = self.answer_so_far(&mut failure);
        let is_the_answer =
            |row: &&TrialRow| answer.as_ref().is_some_and(|it| it.report.size == row.batch_size);
        if let Some(TrialRow { batch_size: Some(size), short, .. }) =
            largest_fit(&self.0.rows).filter(is_the_answer)
        {
            let (name, how) = (&self.0.question.searched, if *short { " in a short trial" } else { "" });
            let next = self.0.awaited.as_ref().and_then(|trial| trial.size).filter(|next| next != size);
            let next = next.map_or(String::new(), |next| format!(", and {next} was next"));
            let _ = write!(failure.error.message, ". A {name} of {size} had fitted{how}{next}");
        }
        failure.trials = Some(self.0.rows.clone().into());
        let Some(Answer { mut report, .. }) = answer else { return failure };
        report.caveats =
            caveat::merge([vec![caveat::cut_short()], report.caveats, self.0.card.caveats.clone()].concat());
        report.is_unfinished = true;
        failure.with_report(report)
    }

    fn answer_so_far(&self, failure: &mut Failure) -> Option<Answer> {
        let (rows, runs) = (&self.0.rows, &self.0.runs);
        let under_way = self.0.awaited.as_ref().map(|trial| trial.size).zip(failure.unfinished.take());
        let under_way = under_way.filter(|(size, run)| run.fitted() && (size.is_none() || run.has_settled));
        let ended = largest_fit(rows)
            .and_then(|best| runs.iter().zip(rows).rfind(|(_, row)| row.batch_size == best.batch_size));
        let ended = ended.map(|(run, row)| (row.batch_size, run.clone()));
        let fits = ended.into_iter().chain(under_way.map(|(size, run)| (size, *run)));
        let Some((size, run)) = fits.max_by_key(|(size, run)| (*size, run.events)) else {
            let place = self.0.bound_above(None)?;
            let smallest = self.0.question.candidates.map(|sizes| sizes.min());
            let refused = (rows[place].batch_size, failed_in(&runs[place]));
            let (run, needed) = lower_bound(runs[place].clone());
            let mut answer = self.answer(Verdict::TooLarge, None, run);
            answer.report.shortfall_bytes = Some(answer.report.short_of(needed));
            answer.report.refused = refused;
            return (rows[place].batch_size == smallest).then_some(answer);
        };
        let mut answer = self.answer(Verdict::Fits, size, run);
        if let Some(place) = self.0.bound_above(size) {
            answer.report.refused = (rows[place].batch_size, failed_in(&runs[place]));
            answer.report.limited_by = Some(Limit::Memory);
        }
        Some(answer)
    }
}
