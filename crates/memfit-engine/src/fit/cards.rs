//! The same question put to each card of a list.

use memfit_launch::Trials;
use memfit_protocol::{Caveat, Judgement, Verdict, caveat, judge};

use super::fitting::{Answer, Fitting};
use super::question::Question;
use super::report::{CardRow, CardsReport, Overall};
use crate::card::ChosenCard;
use crate::failure::{Failure, Fault};
use crate::job::Attempt;

pub fn compare(
    attempt: &Attempt,
    question: &Question,
    trials: &mut Trials,
    cards: &[ChosenCard],
) -> Result<CardsReport, Failure> {
    let mut table = Table::default();
    for card in cards {
        let context = format!("{}: ", card.card.name);
        table.add(attempt, card, Fitting::new(trials, card, question, &context)?.answer_question())?;
    }
    let mut report = table.finish()?;
    for own in report.overall.caveats.iter_mut().filter(|own| own.code == caveat::OVERHEAD_ESTIMATED) {
        *own = caveat::overhead_of_each_card();
    }
    Ok(report)
}

/// Answers to one question. A job that fails in one row does not take the others with it.
#[derive(Default)]
pub struct Table {
    pub rows: Vec<CardRow>,
    first_failure: Option<Failure>,
}

impl Table {
    pub fn add(
        &mut self,
        attempt: &Attempt,
        card: &ChosenCard,
        result: Result<Answer, Failure>,
    ) -> Result<(), Failure> {
        match result {
            Ok(answer) => self.rows.push(CardRow::Answered(Box::new(answer.finish(attempt)))),
            Err(failure) if failure.fault == Fault::JobFailed => {
                let failure = attempt.with_caveats(failure);
                self.rows.push(CardRow::Failed {
                    gpu: card.card.name.clone(),
                    judgement: judge(Verdict::CannotRun, None, &failure.caveats),
                    batch_size: None,
                    error: (*failure.error).clone(),
                    caveats: failure.caveats.clone(),
                });
                self.first_failure.get_or_insert(failure);
            }
            Err(failure) => return Err(failure),
        }
        Ok(())
    }

    pub fn finish(self) -> Result<CardsReport, Failure> {
        let answers = self.rows.iter().filter_map(|row| match row {
            CardRow::Answered(answer) => Some(answer),
            CardRow::Failed { .. } => None,
        });
        let saw_less = answers.clone().find(|it| it.judgement.fits && !it.report.coverage.whole_run);
        let coverage = match (saw_less.or(answers.clone().next()), self.first_failure) {
            (None, Some(failure)) => return Err(failure),
            (answer, _) => answer.map(|it| it.report.coverage).unwrap_or_default(),
        };
        let judgement = Judgement::of_best(answers.clone().map(|it| &it.judgement));
        let caveats: Vec<Caveat> = caveat::merge(answers.flat_map(|it| it.report.caveats.clone()));
        Ok(CardsReport { overall: Overall { judgement, coverage, caveats }, cards: self.rows })
    }
}
