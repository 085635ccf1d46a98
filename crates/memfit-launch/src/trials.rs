//! Runs of one job, each in a fresh process with a fresh allocator and untouched files.

use std::ffi::OsString;
use std::process::ExitStatus;

use memfit_null_card::{CardSpec, Observations};
use memfit_protocol::{Change, Settings, variable};

use crate::folder::RunFolder;
use crate::reach::{Extent, Plan, Reach, Steps};
use crate::session::{POLL, Session};
use crate::warm::WarmParent;
use crate::{Ending, Error, Run, Values};

/// A forked trial counts as the same as a cold one if their peaks are within one part in this many.
const AGREEMENT: u64 = 1000;

/// Of a trial that was surprised. Running one stretch can uncover another, or get further.
const MOST_REPEATS: u32 = 3;

enum Forking {
    /// The next trial starts cold, and a parent warms up beside it.
    Wanted,
    /// The parent has followed this cold trial, and is not yet known to give the same result.
    Unchecked {
        parent: WarmParent,
        values: Values,
        card: Box<CardSpec>,
        changes: Vec<Change>,
        peak_bytes: u64,
        plan: Box<Plan>,
    },
    Ready(WarmParent),
    Off,
}

pub struct Trials {
    /// Before the session, so that the parent ends before its scratch folder goes.
    forking: Forking,
    plan: Plan,
    extent: Extent,
    explain: bool,
    changes: Vec<Change>,
    /// The rank that the warm parent was started as.
    parents_rank: Option<u32>,
    forked_runs: u32,
    session: Session,
}

impl Trials {
    /// A warm parent pays only if `are_many`.
    pub fn new(session: Session, extent: Extent, are_many: bool) -> Self {
        let can_fork = are_many
            && session.command.can_be_forked()
            && std::env::var_os(variable::NO_FORK).is_none_or(|value| value.is_empty());
        Self {
            forking: if can_fork { Forking::Wanted } else { Forking::Off },
            plan: Plan::new(extent, !session.on_pool),
            extent,
            explain: false,
            changes: Vec::new(),
            parents_rank: session.rank,
            forked_runs: 0,
            session,
        }
    }

    /// Has the probe make these changes to the job in later runs.
    pub fn set_changes(&mut self, changes: Vec<Change>) {
        self.changes = changes;
    }

    /// Later runs have these values, and are taken for those of another job. Only the warm parent stays.
    pub fn begin_variant(&mut self, values: Values) -> Result<(), Error> {
        self.check_parent()?;
        self.session.command.variant = values;
        self.plan = Plan::new(self.extent, !self.session.on_pool);
        self.session.forget_earlier_runs()
    }

    pub fn set_reach(&mut self, reach: Reach) {
        self.plan.reach = reach;
    }

    /// Runs `action` with trials that follow the run and skip, as by default. `None` if they cannot.
    pub fn while_skipping<T>(&mut self, action: impl FnOnce(&mut Self) -> T) -> Option<T> {
        if self.session.on_pool {
            return None;
        }
        let own =
            std::mem::replace(&mut self.plan, Plan::new(Extent { steps: Steps::Auto, effort: 1.0 }, true));
        let result = action(self);
        self.plan = own;
        Some(result)
    }

    /// For when short trials have been wrong about this job. They now run as whole ones do, until they are well
    /// past `failure`: the event at which a whole one failed, and its batch.
    pub fn always_run_whole(&mut self, failure: Option<(u64, u64)>) {
        self.plan.failure = failure.filter(|_| self.plan.failure.is_some() || !self.plan.is_always_whole);
        self.plan.is_always_whole = true;
    }

    /// Later runs leave out the few samples that are far larger than the rest, and are short.
    pub fn leave_out_outliers(&mut self, is_on: bool) {
        self.plan.leave_out_outliers(is_on);
    }

    /// Has later runs of a distributed job stand for this rank.
    pub fn stand_for(&mut self, rank: u32) {
        self.session.stand_for(rank);
    }

    pub fn rank(&self) -> Option<u32> {
        self.session.rank
    }

    /// One run that records what `explain` needs. It starts cold, since the recorder hooks imports.
    pub fn run_recorded(&mut self, batch: Option<u64>, card: &CardSpec) -> Result<Run, Error> {
        let was_recording = std::mem::replace(&mut self.explain, true);
        let run = self.without_forking(|trials| trials.run(batch, card));
        self.explain = was_recording;
        run
    }

    /// One run of the command as the arguments of another, such as `memfit run`.
    pub fn run_under(&mut self, wrapper: Vec<OsString>, card: &CardSpec) -> Result<Run, Error> {
        let command = self.session.command.under(wrapper);
        let own = std::mem::replace(&mut self.session.command, command);
        let run = self.without_forking(|trials| trials.run_once(None, card));
        self.session.command = own;
        run
    }

    fn without_forking<T>(&mut self, action: impl FnOnce(&mut Self) -> T) -> T {
        let forking = std::mem::replace(&mut self.forking, Forking::Off);
        let result = action(self);
        self.forking = forking;
        result
    }

    /// How many runs so far were forked from a warm parent.
    pub fn forked_runs(&self) -> u32 {
        self.forked_runs
    }

    /// Runs the job on a null card. A job that ends well without using CUDA is an error.
    pub fn run(&mut self, batch: Option<u64>, card: &CardSpec) -> Result<Run, Error> {
        self.plan.batch = batch;
        let plan_before = self.plan.clone();
        let mut run = self.run_once(batch, card)?;
        while self.plan.give_up_a_shortcut(&run) {
            run = self.run_once(batch, card)?;
        }
        for _ in 0..MOST_REPEATS {
            if matches!(run.ending, Ending::Failed(_)) || !self.plan.foresee(&run) {
                break;
            }
            run = self.run_once(batch, card)?;
        }
        match run.ending {
            Ending::Failed(_) => self.plan = plan_before,
            Ending::Fitted if !run.used_cuda && self.session.on_host => return Err(Error::NoTorch),
            Ending::Fitted if !run.used_cuda => return Err(Error::NoCuda),
            _ => self.plan.conclude(&mut run),
        }
        Ok(run)
    }

    /// Runs the job on this machine's own card, with its files protected as in a dry run.
    pub fn run_for_real(&mut self, batch: Option<u64>) -> Result<Run, Error> {
        self.forking = Forking::Off;
        let mut folder = self.session.new_run(self.probe_settings(None))?;
        let environment = self.session.environment(&folder, false);
        let job = self.session.spawn_captured(&self.session.command.values(batch), &folder, environment)?;
        let status = self.follow(job, &mut folder)?;
        Run::gather(&self.session, &folder, status, &Observations::default())
    }

    fn run_once(&mut self, batch: Option<u64>, card: &CardSpec) -> Result<Run, Error> {
        // Libraries read their rank as they are imported, so a warm parent serves only its own.
        if self.session.rank != self.parents_rank {
            return self.without_forking(|trials| trials.run_cold(batch, card));
        }
        self.check_parent()?;
        if let Some(run) = self.run_forked(self.session.command.values(batch), card)? {
            return Ok(run);
        }
        self.run_cold(batch, card)
    }

    /// Repeats the cold trial in a fork. The parent imports libraries in one go, so a script that
    /// patches one before it imports the next could behave differently there.
    fn check_parent(&mut self) -> Result<(), Error> {
        match std::mem::replace(&mut self.forking, Forking::Off) {
            Forking::Unchecked { mut parent, values, card, changes, peak_bytes, plan } => {
                if parent.become_ready(&mut self.session)? {
                    self.forking = Forking::Ready(parent);
                    let changes = std::mem::replace(&mut self.changes, changes);
                    let plan = std::mem::replace(&mut self.plan, *plan);
                    let repeated = self.run_forked(values, &card);
                    self.plan = plan;
                    self.changes = changes;
                    let agrees = repeated?.is_some_and(|run| {
                        let peak = run.opening.map_or(run.peaks.peak_requested_bytes, |it| it.peak_bytes);
                        run.fitted() && peak.abs_diff(peak_bytes) <= peak_bytes / AGREEMENT
                    });
                    if !agrees {
                        self.forking = Forking::Off;
                    }
                }
            }
            other => self.forking = other,
        }
        Ok(())
    }

    fn run_forked(&mut self, values: Values, card: &CardSpec) -> Result<Option<Run>, Error> {
        let settings = self.probe_settings(Some(card));
        let Forking::Ready(parent) = &mut self.forking else { return Ok(None) };
        self.session.card.reset(card)?;
        let mut folder = self.session.new_run(settings)?;
        let forked = parent.fork_trial(&mut self.session, values, &mut folder)?;
        if !forked.as_ref().is_some_and(|forked| forked.parent_is_reusable) {
            self.forking = Forking::Off;
        }
        let Some(forked) = forked else { return Ok(None) };
        self.forked_runs += 1;
        Run::gather(&self.session, &folder, forked.status, &self.session.card.observe()?).map(Some)
    }

    fn run_cold(&mut self, batch: Option<u64>, card: &CardSpec) -> Result<Run, Error> {
        self.session.card.reset(card)?;
        let mut folder = self.session.new_run(self.probe_settings(Some(card)))?;
        let mut environment = self.session.environment(&folder, true);
        let mut parent = None;
        if matches!(self.forking, Forking::Wanted) {
            environment.set(variable::PROBE_ROLE, variable::SCOUT);
            parent = Some(WarmParent::start(&mut self.session, &folder)?);
        }
        let job = self.session.spawn_captured(&self.session.command.values(batch), &folder, environment)?;
        let status = self.follow(job, &mut folder)?;
        let run = Run::gather(&self.session, &folder, status, &self.session.card.observe()?)?;
        // Forks of this parent would download them again, so the next trial has a new one.
        let parent = parent.filter(|_| !self.session.sandbox.has_new_downloads());
        if let (Some(parent), Ending::Fitted) = (parent, &run.ending) {
            let (plan, peak_bytes) = self.plan.for_repeat(&run);
            self.forking = Forking::Unchecked {
                parent,
                values: self.session.command.values(batch),
                card: Box::new(card.clone()),
                changes: self.changes.clone(),
                peak_bytes,
                plan: Box::new(plan),
            };
        }
        Ok(run)
    }

    /// Waits until the job ends, or ends it when the probe has stopped it.
    fn follow(
        &mut self,
        mut job: memfit_sandbox::Job,
        folder: &mut RunFolder,
    ) -> Result<Option<ExitStatus>, Error> {
        loop {
            let status = job.wait(Some(POLL))?;
            // Before the status is believed: Ctrl-C reaches the job too, and is no failure of its own.
            self.session.check_still_wanted().map_err(|error| self.session.give_up(folder, error))?;
            folder.read_new_records()?;
            if folder.was_stopped() {
                return Ok(None);
            }
            if status.is_some() {
                return Ok(status);
            }
        }
    }

    fn probe_settings(&self, card: Option<&CardSpec>) -> Settings {
        Settings {
            null_gpu: card.is_some(),
            trial: Some(self.plan.settings(card)),
            foreseen: self.plan.foreseen.clone(),
            explain: self.explain,
            changes: self.changes.clone(),
            ..Settings::default()
        }
    }
}
