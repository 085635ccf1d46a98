//! Does a job fit a card, and at what batch size?

mod advise;
mod cards;
mod copies;
mod fitting;
mod question;
mod report;
mod searching;
mod serving;
mod strays;
mod trying;
mod variants;

use memfit_analysis::explain::explain;
use memfit_device::{Budget, Size};
use memfit_launch::Trials;

use crate::card::ChosenCard;
use crate::explain::recording::trace_of;
use crate::failure::Failure;
use crate::job::{Attempt, Job, Progress};
use fitting::{Answer, Fitting};
use question::Question;
pub use question::Request;
pub use report::*;

pub fn fit(job: &Job, request: &Request, progress: &dyn Progress) -> Result<Report, Failure> {
    if !request.vary.is_empty() {
        return variants::compare(job, request, progress).map(Report::Variants);
    }
    job.attempt(progress, |attempt| {
        let question = Question::new(request, attempt)?;
        let list = job.card.each_of_list();
        let named = list.as_deref().unwrap_or(std::slice::from_ref(&job.card));
        let cards = named.iter().map(|card| attempt.choose(card)).collect::<Result<Vec<_>, _>>()?;
        let mut trials = trials(attempt, &question, &cards[0])?;
        if list.is_some() {
            return cards::compare(attempt, &question, &mut trials, &cards).map(Report::Cards);
        }
        let answer = answer_in_full(job, &question, &mut trials, &cards[0])?;
        Ok(Report::Card(Box::new(answer.finish(attempt))))
    })
}

fn trials(attempt: &mut Attempt, question: &Question, card: &ChosenCard) -> Result<Trials, Failure> {
    let (request, budget) = (question.request, card.budget(question.fraction)?);
    if attempt.job.on_cpu {
        check_ram_holds(budget)?;
    }
    let mut session = attempt.session(&card.null_card(budget))?;
    session.keeps_margin = !attempt.is_server;
    let are_many = question.candidates.is_some() || request.advise || !request.vary.is_empty();
    // A server's work is in processes that it starts itself.
    Ok(Trials::new(session, request.extent, are_many && !attempt.is_server))
}

/// The answer for one card, with all that is added to it.
fn answer_in_full(
    job: &Job,
    question: &Question,
    trials: &mut Trials,
    card: &ChosenCard,
) -> Result<Answer, Failure> {
    let request = question.request;
    let mut answer = Fitting::new(trials, card, question, "")?.answer_question()?;
    let can_share = !job.on_cpu && question.ranks.is_empty() && !question.is_server;
    if answer.report.judge().fits && question.candidates.is_none() && can_share {
        let counted = copies::count(trials, card, question, &mut answer);
        answer.go_without("the count of copies", counted)?;
    }
    let trimmed = searching::without_outliers(trials, card, question, &answer.report);
    answer.report.without_outliers =
        answer.go_without("the batch without the largest samples", trimmed)?.flatten();
    if request.advise {
        advise::advise(question, trials, card, &mut answer)?;
    }
    if request.confirm && answer.report.judge().fits {
        let confirmed = Fitting::new(trials, card, question, "")?.confirm(&mut answer.report);
        answer.go_without("the run on the local card", confirmed)?;
    }
    let is_explained = answer.report.explanation.is_some();
    if !answer.report.has_room()
        && request.explain
        && !is_explained
        && !job.on_cuda_pool
        && !question.is_server
    {
        question.progress.step("seeing where the memory goes");
        let explained = explain_the_peak(trials, card, &mut answer);
        answer.go_without("what the peak is made of", explained)?;
    }
    Ok(answer)
}

fn explain_the_peak(trials: &mut Trials, card: &ChosenCard, answer: &mut Answer) -> Result<(), Failure> {
    let run = trials
        .run_recorded(answer.size_run(), &card.unlimited(card.budget(answer.report.budget.fraction)?))?;
    answer.report.explanation = trace_of(&run, card)?.as_ref().map(explain);
    Ok(())
}

/// Trials on the CPU really fill the budget.
fn check_ram_holds(budget: Budget) -> Result<(), Failure> {
    match memfit_launch::pool::available_ram_bytes() {
        Some(available) if available < budget.bytes() => Err(Failure::bad_input(
            "not-enough-ram",
            format!(
                "trials on the CPU are real, and this machine has {} available for a budget of {}; lower --memory",
                Size(available),
                Size(budget.bytes())
            ),
        )),
        _ => Ok(()),
    }
}
