//! The same question put to each card of a list.

use memfit_launch::Trials;
use memfit_report::cards::{CardRow, CardsReport};
use memfit_trace::Caveat;

use super::question::Question;
use crate::card::ChosenCard;
use crate::failure::{Exit, Failure};

pub fn compare(
    question: &Question,
    trials: &mut Trials,
    cards: &[ChosenCard],
) -> Result<(CardsReport, Vec<Caveat>), Failure> {
    let (mut rows, mut caveats): (_, Vec<Caveat>) = (Vec::new(), Vec::new());
    let (mut coverage, mut first_failure, mut fits) = (None, None, false);
    for card in cards {
        match question.ask(trials, card, &format!("{}: ", card.card.name)) {
            Ok(answer) => {
                for mut caveat in answer.run.caveats {
                    if caveat.code == "overhead-estimated" {
                        "Each budget leaves an estimate for the CUDA context and libraries. --overhead sets another."
                            .clone_into(&mut caveat.message);
                    }
                    if caveats.iter().all(|known| known.code != caveat.code) {
                        caveats.push(caveat);
                    }
                }
                fits |= answer.report.fits;
                coverage.get_or_insert(answer.report.coverage);
                rows.push(CardRow::Answered(Box::new(answer.report)));
            }
            Err(failure) if failure.exit == Exit::JobFailed => {
                let (gpu, error) = (card.card.name.clone(), failure.error.clone());
                rows.push(CardRow::Failed { gpu, fits: false, batch_size: None, error });
                first_failure.get_or_insert(failure);
            }
            Err(failure) => return Err(failure),
        }
    }
    match (coverage, first_failure) {
        (None, Some(failure)) => Err(failure),
        (coverage, _) => {
            Ok((CardsReport { fits, coverage: coverage.unwrap_or_default(), cards: rows }, caveats))
        }
    }
}
