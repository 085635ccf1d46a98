//! Runs one trial after another on a card, and keeps their list.

use std::fmt::Write;
use std::time::Instant;

use memfit_device::Budget;
use memfit_launch::{Ending, Reach, Run, Trials};
use memfit_protocol::OutOfMemory;

use super::question::Question;
use super::strays::Strays;
use crate::card::ChosenCard;
use crate::failure::Failure;
use crate::off_card::{HOST_RAM, OffCardUse};
use crate::trial_row::{TrialRow, largest_fit};

pub fn is_over_host_memory(run: &Run) -> bool {
    matches!(&run.ending, Ending::OutOfMemory(details) if details.phase.as_deref() == Some(HOST_RAM))
}

pub struct Trying<'a> {
    pub trials: &'a mut Trials,
    pub card: &'a ChosenCard,
    pub question: &'a Question<'a>,
    pub budget: Budget,
    /// If other ranks use this card too. They move the budget.
    pub strays: Option<Strays>,
    pub rows: Vec<TrialRow>,
    latest_batch: Option<u64>,
    /// Some size has run with no launch refused.
    has_launched_all: bool,
    /// A size that is likely to fit, and to be near the answer.
    pub hint: Option<u64>,
    /// Whether a job that does not fit is also tried without the margin.
    pub tells_tight: bool,
    /// Leads each line of progress.
    context: &'a str,
}

impl<'a> Trying<'a> {
    pub fn new(
        trials: &'a mut Trials,
        card: &'a ChosenCard,
        question: &'a Question,
        context: &'a str,
    ) -> Result<Self, Failure> {
        let budget = card.budget(question.fraction)?;
        Ok(Self {
            trials,
            card,
            question,
            budget,
            strays: None,
            rows: Vec::new(),
            latest_batch: None,
            has_launched_all: false,
            hint: None,
            tells_tight: true,
            context,
        })
    }

    /// What the run's allocator had, beside NCCL.
    pub fn budget_of(&self, run: &Run) -> Budget {
        self.budget.with_more_overhead(run.nccl_bytes)
    }

    pub fn set_budget_for(&mut self, batch: Option<u64>) -> Result<(), Failure> {
        if let Some(strays) = &mut self.strays {
            self.budget = strays.budget_at(batch, self.trials, self.card)?;
        }
        Ok(())
    }

    pub fn say(&self, what: &str) {
        self.question.progress.step(&format!("{}{what}", self.context));
    }

    pub fn trial(&mut self, batch: Option<u64>, reach: Reach) -> Result<Run, Failure> {
        self.say(&match (batch, largest_fit(&self.rows).and_then(|row| row.batch_size)) {
            (Some(batch), Some(fitted)) if batch == fitted => {
                format!("following {batch} to the end of the run")
            }
            (Some(batch), Some(fitted)) => format!("{fitted} fits; trying {batch}"),
            (Some(batch), None) => format!("trying {batch}"),
            (None, _) => "running the job".to_owned(),
        });
        self.latest_batch = batch;
        let started = Instant::now();
        self.set_budget_for(batch)?;
        self.trials.set_reach(reach);
        let mut run = self.trials.run(batch, &self.card.null_card(self.budget))?;
        if run.fitted() && OffCardUse::of(&run, self.card, self.budget).host_excess().is_some() {
            run.ending = Ending::OutOfMemory(OutOfMemory {
                phase: Some(HOST_RAM.to_owned()),
                ..OutOfMemory::default()
            });
        }
        // Where every size has a launch refused, its caveat decides. Otherwise the answer lies below this size.
        match run.passed_limit.clone() {
            Some(limit) if self.has_launched_all && batch.is_some() => {
                let (how, output) = ("a launch that the card refuses".to_owned(), String::new());
                run.ending =
                    Ending::Failed(memfit_launch::Failure { how, output, hint: None, limit: Some(limit) });
            }
            Some(_) => {}
            None => self.has_launched_all |= run.fitted(),
        }
        let (fits, failed_in) = match &run.ending {
            Ending::Fitted => (true, None),
            Ending::OutOfMemory(details) => (false, details.phase.clone()),
            Ending::Failed(failure) if failure.limit.is_some() => (false, None),
            Ending::Failed(_) => return Ok(run),
        };
        let seconds = started.elapsed().as_millis() as f64 / 1000.0;
        let row = TrialRow {
            batch_size: batch,
            searched: self.question.searched.clone(),
            rank: self.trials.rank(),
            fits,
            short: !run.is_final,
            failed_in,
            launch_limit: run.size_limit().map(|limit| limit.name.clone()),
            seconds,
        };
        self.question.progress.trial_ended(self.context, &row);
        self.rows.push(row);
        Ok(run)
    }

    /// A short trial on a card with no limit.
    pub fn without_limit(&mut self, batch: u64) -> Result<Run, Failure> {
        self.say(&format!("measuring what {batch} needs"));
        self.trials.set_reach(Reach::Short);
        Ok(self.trials.run(Some(batch), &self.card.unlimited(self.budget))?)
    }

    /// Adds what is known to a failure that only ends the wait.
    pub fn with_trials(&self, mut failure: Failure) -> Failure {
        if failure.is_giving_up() {
            if let Some(TrialRow { batch_size: Some(batch), short, .. }) = largest_fit(&self.rows) {
                let how = if *short { " in a short trial" } else { "" };
                let next = self.latest_batch.filter(|next| next != batch);
                let next = next.map_or(String::new(), |next| format!(", and {next} was next"));
                let _ = write!(
                    failure.error.message,
                    ". A {} of {batch} had fitted{how}{next}",
                    self.question.searched
                );
            }
            failure.trials = Some(self.rows.clone());
        }
        failure
    }
}
