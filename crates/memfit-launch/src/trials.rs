//! Runs of one job, each in a fresh process with a fresh allocator and untouched files.

use std::ffi::OsString;
use std::path::PathBuf;
use std::sync::{Arc, Mutex, PoisonError};

use memfit_null_card::CardSpec;
use memfit_protocol::{Caveat, Change, Reach, Settings, Standing, caveat};

use crate::lane::Description;
use crate::lanes::Lanes;
use crate::reach::{Extent, Plan, Steps};
use crate::session::Session;
use crate::{Ending, Error, JobCommand, Run, Values};

/// Of a trial that was surprised. Running one stretch can uncover another, or get further.
const MOST_REPEATS: u32 = 3;

#[derive(Clone, Debug)]
pub struct Trial {
    pub size: Option<u64>,
    pub reach: Reach,
    pub card: CardSpec,
    /// It records what `explain` needs.
    pub is_recorded: bool,
}

impl Trial {
    pub fn new(size: Option<u64>, reach: Reach, card: CardSpec) -> Self {
        Self { size, reach, card, is_recorded: false }
    }

    #[must_use]
    pub fn recorded(self) -> Self {
        Self { is_recorded: true, ..self }
    }
}

/// One series of trials, each of which learns from those before. Several can go on at once, in threads.
pub struct Trials {
    lanes: Arc<Lanes>,
    owner: u64,
    command: JobCommand,
    plan: Plan,
    extent: Extent,
    notes_folder: PathBuf,
    /// What the probe changes in the job.
    pub changes: Vec<Change>,
    /// The rank of a distributed job that runs stand for.
    pub rank: Option<u32>,
    /// One that will be asked for each whole trial that fits.
    pub next_rank: Option<u32>,
    /// Those of the latest run, however it ended. They outlive the trials, for the report of a failure.
    pub latest_caveats: Arc<Mutex<Vec<Caveat>>>,
}

impl Trials {
    /// At most `jobs` runs go on at once. A warm parent pays only if they `are_many`.
    pub fn new(session: Session, extent: Extent, jobs: usize, are_many: bool) -> Self {
        let lanes = Lanes::new(session, jobs, are_many);
        Self {
            owner: lanes.new_owner(),
            command: lanes.session.command.clone(),
            plan: Plan::new(extent, !lanes.session.on_pool),
            extent,
            notes_folder: lanes.session.notes_folder(),
            changes: Vec::new(),
            rank: lanes.session.rank,
            next_rank: None,
            latest_caveats: Arc::default(),
            lanes: Arc::new(lanes),
        }
    }

    /// Another series, which begins with what this one has learnt.
    #[must_use]
    pub fn branch(&self) -> Self {
        Self {
            lanes: Arc::clone(&self.lanes),
            owner: self.lanes.new_owner(),
            command: self.command.clone(),
            plan: self.plan.clone(),
            notes_folder: self.notes_folder.clone(),
            changes: self.changes.clone(),
            latest_caveats: Arc::default(),
            ..*self
        }
    }

    /// With these values, its runs are taken for those of another job. Only the warm parents are shared.
    pub fn variant(&self, values: Values) -> Result<Self, Error> {
        let mut variant = self.branch();
        variant.command.variant = values;
        variant.plan = Plan::new(self.extent, !self.lanes.session.on_pool);
        variant.notes_folder = self.lanes.session.new_notes_folder()?;
        Ok(variant)
    }

    /// Its trials follow the run and skip, as by default. `None` if they cannot.
    pub fn skipping(&self) -> Option<Self> {
        let mut skipping = self.branch();
        skipping.plan = Plan::new(Extent { steps: Steps::Auto, effort: 1.0 }, true);
        (!self.lanes.session.on_pool).then_some(skipping)
    }

    /// Its trials leave out the few samples that are far larger than the rest, and are short.
    #[must_use]
    pub fn without_outliers(&self) -> Self {
        let mut trimmed = self.branch();
        trimmed.plan.leave_out_outliers();
        trimmed
    }

    /// How many series are worth having at once.
    pub fn lanes(&self) -> usize {
        self.lanes.count
    }

    /// How many runs so far were forked from a warm parent.
    pub fn forked_runs(&self) -> u32 {
        self.lanes.forked_runs()
    }

    /// One run of the command as the arguments of another, such as `memfit run`.
    pub fn run_under(&self, wrapper: Vec<OsString>, trial: &Trial) -> Result<Run, Error> {
        let run = Description { command: self.command.under(wrapper), ..self.describe(&self.plan, trial) };
        self.run_first(&[run], &|_| {})
    }

    /// Runs the job on this machine's own card, with its files protected as in a dry run.
    pub fn run_for_real(&self, size: Option<u64>) -> Result<Run, Error> {
        let card = self.lanes.session.first_card.clone();
        let mut run = self.describe(&self.plan, &Trial::new(size, Reach::Short, card));
        (run.card, run.settings.null_gpu, run.settings.trial) =
            (None, false, Some(self.plan.for_a_real_card()));
        self.run_first(&[run], &|_| {})
    }

    pub fn run(&mut self, trial: &Trial) -> Result<Run, Error> {
        self.run_watched(trial, &[], &|_| {})
    }

    /// Runs the job on a null card. `ahead` may be started beside it. A job that ends well without using CUDA is an
    /// error.
    pub fn run_watched(
        &mut self,
        trial: &Trial,
        ahead: &[Trial],
        watch: &dyn Fn(Standing),
    ) -> Result<Run, Error> {
        let mut plan = self.plan.clone();
        let mut run = self.run_until_sound(&mut plan, trial, ahead, watch)?;
        match run.ending {
            Ending::Failed(_) => return Ok(run),
            Ending::Fitted if !run.used_cuda && self.lanes.session.on_host => return Err(Error::NoTorch),
            Ending::Fitted if !run.used_cuda => return Err(Error::NoCuda),
            _ => plan.conclude(trial, &mut run),
        }
        self.plan = plan;
        match self.plan.levelling_off().filter(|_| run.fitted() && run.is_final) {
            Some(plan) => self.add_plateau(plan, trial, run),
            None => Ok(run),
        }
    }

    /// A whole trial's losses keep falling. A second one shows what the job does once they do not.
    fn add_plateau(&mut self, mut plan: Plan, trial: &Trial, mut whole: Run) -> Result<Run, Error> {
        let mut levelled = self.run_until_sound(&mut plan, trial, &[], &|_| {})?;
        if let Ending::Failed(_) = levelled.ending {
            let place = self.plan.compares.as_ref().map(|line| format!("{}:{}", line.file, line.line));
            whole.caveats.extend(place.map(caveat::guess_steers));
        } else if !levelled.fitted() || Plan::needs_more(&levelled, &whole) {
            self.plan.needs_most_on_a_plateau = true;
            levelled.coverage = if levelled.fitted() { whole.coverage } else { levelled.coverage };
            (levelled.is_final, levelled.caveats) = (true, whole.caveats);
            return Ok(levelled);
        }
        Ok(whole)
    }

    /// Repeats a run that failed for a shortcut, or was surprised.
    fn run_until_sound(
        &self,
        plan: &mut Plan,
        trial: &Trial,
        ahead: &[Trial],
        watch: &dyn Fn(Standing),
    ) -> Result<Run, Error> {
        let mut repeats = 0..MOST_REPEATS;
        loop {
            let mut runs = vec![self.describe(plan, trial)];
            runs.extend(ahead.iter().map(|next| self.describe(plan, next)));
            runs.extend([trial].into_iter().chain(ahead).flat_map(|it| self.after_a_fit(plan, it)));
            let run = self.run_first(&runs, watch)?;
            let is_repeated = match run.ending {
                Ending::Failed(_) => plan.give_up_a_shortcut(&run),
                _ => repeats.next().is_some() && plan.foresee(&run),
            };
            if !is_repeated {
                return Ok(run);
            }
        }
    }

    fn after_a_fit(&self, plan: &Plan, trial: &Trial) -> Vec<Description> {
        let on_plateau = plan.levelling_off().map(|plan| self.describe(&plan, trial));
        let as_next =
            self.next_rank.map(|rank| Description { rank: Some(rank), ..self.describe(&self.plan, trial) });
        on_plateau.into_iter().chain(as_next).filter(|_| trial.reach == Reach::Whole).collect()
    }

    fn run_first(&self, runs: &[Description], watch: &dyn Fn(Standing)) -> Result<Run, Error> {
        let mut caveats = self.latest_caveats.lock().unwrap_or_else(PoisonError::into_inner);
        self.lanes.run(self.owner, runs, watch, &mut caveats)
    }

    fn describe(&self, plan: &Plan, trial: &Trial) -> Description {
        let settings = Settings {
            null_gpu: true,
            trial: Some(plan.settings(trial)),
            foreseen: plan.foreseen.clone(),
            explain: trial.is_recorded,
            changes: self.changes.clone(),
            notes_folder: self.notes_folder.clone(),
            ..Settings::default()
        };
        let (command, card) = (self.command.clone(), Some(trial.card.clone()));
        Description { command, size: trial.size, card, rank: self.rank, settings }
    }
}

impl Drop for Trials {
    fn drop(&mut self) {
        self.lanes.forget(self.owner);
    }
}
