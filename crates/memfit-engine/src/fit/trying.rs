//! Runs one trial after another on a card, and keeps their list. It is the search's runner.

use std::time::Instant;

use memfit_analysis::search::{self, Runner, Seen};
use memfit_device::Budget;
use memfit_launch::{Ending, Run, Trial, Trials};
use memfit_protocol::{OutOfMemory, Reach, Standing};
use memfit_trace::Request;

use super::question::Question;
use super::strays::Strays;
use crate::card::ChosenCard;
use crate::failure::Failure;
use crate::off_card::{HOST_RAM, OffCardUse};
use crate::progress::SoFar;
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
    /// That of each row, without its workload.
    pub runs: Vec<Run>,
    /// The trial that is under way.
    pub awaited: Option<Trial>,
    /// Some size has run with no launch refused.
    has_launched_all: bool,
    /// A size that is likely to fit, and to be near the answer.
    pub hint: Option<u64>,
    /// It is the user's own question, and not one with a change.
    pub is_main: bool,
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
            runs: Vec::new(),
            awaited: None,
            has_launched_all: false,
            hint: None,
            is_main: true,
            context,
        })
    }

    /// What the run's allocator had, beside NCCL.
    pub fn budget_of(&self, run: &Run) -> Budget {
        self.budget.with_more_overhead(run.nccl_bytes)
    }

    pub fn set_budget_for(&mut self, size: Option<u64>) -> Result<(), Failure> {
        if let Some(strays) = &mut self.strays {
            self.budget = strays.budget_at(size, self.trials, self.card)?;
        }
        Ok(())
    }

    pub fn say(&self, what: &str) {
        self.question.progress.step(&format!("{}{what}", self.context));
    }

    /// The row of the smallest size above `size` that has not fitted.
    pub fn bound_above(&self, size: Option<u64>) -> Option<usize> {
        let failed = self.rows.iter().enumerate().filter(|(_, row)| !row.fits && row.batch_size >= size);
        failed.min_by_key(|(_, row)| row.batch_size).map(|(place, _)| place)
    }

    pub fn so_far(&self, size: Option<u64>, peak_bytes: u64) -> SoFar {
        SoFar {
            size: size.map(|size| (self.question.searched.clone(), size)),
            bound: self.bound_above(size).and_then(|place| self.rows[place].batch_size),
            peak_bytes,
            budget_bytes: Some(self.budget.bytes()),
        }
    }

    /// It is no row of a table.
    pub fn is_alone(&self) -> bool {
        self.context.is_empty()
    }

    /// Before the runs that tell by how much.
    pub fn tell_of_failure(&self, size: Option<u64>) {
        let subject =
            size.map_or("the job".to_owned(), |size| format!("even {} {size}", self.question.searched));
        self.question.progress.note(&format!("{}so far: {subject} is over the budget", self.context));
    }

    pub fn with_no_limit(&self, size: Option<u64>, reach: Reach) -> Trial {
        Trial::new(size, reach, self.card.unlimited(self.budget))
    }

    pub fn trial(&mut self, size: Option<u64>, reach: Reach) -> Result<Run, Failure> {
        self.trial_beside(size, reach, &[])
    }

    fn trial_beside(
        &mut self,
        size: Option<u64>,
        reach: Reach,
        ahead: &[search::Trial],
    ) -> Result<Run, Failure> {
        let fitted = largest_fit(&self.rows).and_then(|row| row.batch_size);
        self.say(&match (size, fitted) {
            (Some(size), _) if reach == Reach::Whole => format!("following {size} to the end of the run"),
            (Some(size), Some(fitted)) => format!("{fitted} fits; trying {size}"),
            (Some(size), None) => format!("trying {size}"),
            (None, _) => "running the job".to_owned(),
        });
        let started = Instant::now();
        self.set_budget_for(size)?;
        let on_card = |size, reach| Trial::new(size, reach, self.card.null_card(self.budget));
        let trial = on_card(size, reach);
        let ahead: Vec<_> = ahead.iter().map(|next| on_card(Some(next.size), next.reach)).collect();

        let (progress, context, so_far) = (self.question.progress, self.context, self.so_far(size, 0));
        let is_told = self.is_main && reach == Reach::Whole;
        if let Some(short) =
            self.runs.iter().zip(&self.rows).find(|(_, row)| is_told && row.fits && row.batch_size == size)
        {
            progress
                .so_far(context, &SoFar { peak_bytes: short.0.peaks.peak_allocated_bytes, ..so_far.clone() });
        }
        let watch = |standing: Standing| {
            if reach == Reach::Whole {
                progress.standing(context, standing);
            }
            if is_told && standing.has_settled {
                progress.so_far(context, &SoFar { peak_bytes: standing.peak_bytes, ..so_far.clone() });
            }
        };
        self.awaited = Some(trial.clone());
        let mut run = self.trials.run_watched(&trial, &ahead, &watch)?;
        self.awaited = None;
        self.hold_to_other_limits(&mut run, size);
        self.add_row(&mut run, size, started);
        Ok(run)
    }

    fn hold_to_other_limits(&mut self, run: &mut Run, size: Option<u64>) {
        if run.fitted() && OffCardUse::of(run, self.card, self.budget).host_excess().is_some() {
            run.ending = Ending::OutOfMemory(OutOfMemory {
                phase: Some(HOST_RAM.to_owned()),
                ..OutOfMemory::default()
            });
        }
        // Where every size has a launch refused, its caveat decides. Otherwise the answer lies below this size.
        match run.passed_limit.clone() {
            Some(limit) if self.has_launched_all && size.is_some() => {
                let (how, output) = ("a launch that the card refuses".to_owned(), String::new());
                run.ending =
                    Ending::Failed(memfit_launch::Failure { how, output, cause: None, limit: Some(limit) });
            }
            Some(_) => {}
            None => self.has_launched_all |= run.fitted(),
        }
    }

    fn add_row(&mut self, run: &mut Run, size: Option<u64>, started: Instant) {
        let (fits, failed_in) = match &run.ending {
            Ending::Fitted => (true, None),
            Ending::OutOfMemory(details) => (false, details.phase.clone()),
            Ending::Failed(failure) if failure.limit.is_some() => (false, None),
            Ending::Failed(_) => return,
        };
        let row = TrialRow {
            batch_size: size,
            searched: self.question.searched.clone(),
            rank: self.trials.rank,
            fits,
            short: !run.is_final,
            failed_in,
            launch_limit: run.size_limit().map(|limit| limit.name.clone()),
            seconds: started.elapsed().as_millis() as f64 / 1000.0,
        };
        self.question.progress.trial_ended(self.context, &row);
        self.rows.push(row);
        let workload = run.workload.take();
        self.runs.push(run.clone());
        run.workload = workload;
    }

    /// What the search makes of a run. It takes the workload.
    pub fn seen(&self, run: &mut Run, size: u64) -> Seen {
        let mut workload = run.workload.take();
        let ending = match &run.ending {
            Ending::Fitted => search::Ending::Fitted,
            Ending::OutOfMemory(_) if is_over_host_memory(run) => search::Ending::PastLimit { share: None },
            Ending::OutOfMemory(OutOfMemory { requested_bytes, .. }) => {
                let bytes = requested_bytes.unwrap_or(0);
                if let Some(workload) = &mut workload {
                    workload.requests.push(Request::Allocate { bytes, stream: 0 });
                }
                search::Ending::OutOfMemory { needed_bytes: run.peaks.peak_allocated_bytes + bytes }
            }
            Ending::Failed(failure) => match &failure.limit {
                Some(limit) if largest_fit(&self.rows).is_some() => {
                    search::Ending::PastLimit { share: limit.share }
                }
                Some(_) => search::Ending::Failed { may_be_the_size: false },
                None => search::Ending::Failed {
                    may_be_the_size: failure.may_be_for_its_size() && run.coverage.optimizer_steps == 0,
                },
            },
        };
        let server = run.serving.filter(|server| server.context_tokens == size);
        Seen {
            workload: workload.filter(|_| !matches!(ending, search::Ending::PastLimit { .. })),
            ending,
            peaks: run.peaks,
            is_final: run.is_final,
            events: run.events,
            is_partial: run.followed && !run.coverage.completed,
            can_be_measured: run.followed,
            budget_bytes: Some(self.budget_of(run).bytes()),
            training_data: run.training_data,
            sample: run.peak_at.as_ref().and_then(|at| at.sample.clone()),
            own_limit: server.and_then(|it| it.longest_context_tokens.or(run.fitted().then_some(size))),
        }
    }
}

impl Runner for Trying<'_> {
    type Run = Run;
    type Error = Failure;

    fn run(&mut self, trial: search::Trial, ahead: &[search::Trial]) -> Result<(Seen, Run), Failure> {
        let search::Trial { size, reach, is_unlimited } = trial;
        let mut run = if is_unlimited {
            self.say(&format!("measuring what {size} needs"));
            let (progress, context) = (self.question.progress, self.context);
            let trial = self.with_no_limit(Some(size), reach);
            self.trials.run_watched(&trial, &[], &|standing| progress.standing(context, standing))?
        } else {
            self.trial_beside(Some(size), reach, if self.strays.is_some() { &[] } else { ahead })?
        };
        Ok((self.seen(&mut run, size), run))
    }
}
