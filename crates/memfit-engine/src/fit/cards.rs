//! The same question put to each card of a list.

use memfit_launch::Trials;
use memfit_protocol::{Caveat, Judgement, Verdict, caveat, judge};

use super::fitting::{Answer, Fitting};
use super::question::Question;
use super::report::{CardRow, CardsReport, Overall, Report};
use super::side_by_side::side_by_side;
use crate::card::ChosenCard;
use crate::failure::{Failure, Fault, Known};
use crate::job::Attempt;

pub fn compare(
    attempt: &Attempt,
    question: &Question,
    trials: &Trials,
    cards: &[ChosenCard],
) -> Result<Report, Failure> {
    let results = side_by_side(cards.iter().map(|card| (trials.branch(), card)).collect(), |trials, card| {
        Fitting::new(trials, card, question, &format!("{}: ", card.card.name))?.answer_question()
    });
    let mut table = Table::default();
    for (card, result) in cards.iter().zip(results) {
        table.add(attempt, card, result)?;
    }
    table.finish(|mut report| {
        for own in report.overall.caveats.iter_mut().filter(|own| own.code == caveat::OVERHEAD_ESTIMATED) {
            *own = caveat::overhead_of_each_card();
        }
        Report::Cards(report)
    })
}

/// Answers to one question. A job that fails in one row does not take the others with it.
#[derive(Default)]
pub struct Table {
    rows: Vec<CardRow>,
    first_failure: Option<Failure>,
    /// What has ended the wait.
    pub ended_by: Option<Failure>,
}

impl Table {
    /// False if the wait was ended before anything was known of that row, which is then left out.
    pub fn add(
        &mut self,
        attempt: &Attempt,
        card: &ChosenCard,
        result: Result<Answer, Failure>,
    ) -> Result<bool, Failure> {
        match result {
            Ok(answer) => self.rows.push(CardRow::Answered(Box::new(answer.finish(attempt)))),
            Err(failure) if failure.fault == Fault::JobFailed => {
                let failure = attempt.with_caveats(failure);
                self.rows.push(CardRow::failed(card, &failure));
                self.first_failure.get_or_insert(failure);
            }
            Err(failure) if failure.is_giving_up() => {
                let mut failure = failure.finish(attempt);
                let row = failure.take_report().map(|report| CardRow::Answered(Box::new(report.into())));
                self.ended_by.get_or_insert(failure);
                return Ok(row.map(|row| self.rows.push(row)).is_some());
            }
            Err(failure) => return Err(failure),
        }
        Ok(true)
    }

    pub fn finish(mut self, report: impl FnOnce(CardsReport) -> Report) -> Result<Report, Failure> {
        match self.ended_by.take() {
            None => self.sum_up(None).map(report),
            Some(failure) if self.rows.is_empty() => Err(failure),
            Some(failure) => match self.sum_up(Some(caveat::cut_short())) {
                Ok(rows) => Err(failure.knowing(Known::Fit(report(rows)))),
                Err(_) => Err(failure),
            },
        }
    }

    /// `doubt` is of the table as a whole.
    fn sum_up(self, doubt: Option<Caveat>) -> Result<CardsReport, Failure> {
        let answers = self.rows.iter().filter_map(CardRow::answered);
        let saw_less = answers.clone().find(|it| it.judgement.fits && !it.report.coverage.whole_run);
        let coverage = match (saw_less.or(answers.clone().next()), self.first_failure) {
            (None, Some(failure)) => return Err(failure),
            (answer, _) => answer.map(|it| it.report.coverage).unwrap_or_default(),
        };
        let judgement = Judgement::of_best(answers.clone().map(|it| &it.judgement));
        let judgement = judgement.with_doubts_of(&judge(Verdict::Fits, None, doubt.as_slice()));
        let caveats: Vec<Caveat> =
            caveat::merge(answers.flat_map(|it| it.report.caveats.clone()).chain(doubt));
        Ok(CardsReport { overall: Overall { judgement, coverage, caveats }, cards: self.rows })
    }
}
