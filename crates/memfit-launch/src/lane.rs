//! A place for one run at a time: a null card, and perhaps a warm parent with its own view of the files.

use std::process::ExitStatus;
use std::time::Duration;

use memfit_null_card::{CardSpec, NullCard, Observations};
use memfit_protocol::{Caveat, Order, Settings, variable};
use memfit_sandbox::Job;

use crate::folder::RunFolder;
use crate::session::Session;
use crate::warm::{News, WarmParent};
use crate::{Error, JobCommand, Run};

/// All that decides how a run goes. Two runs with one description give the same result.
#[derive(Clone, PartialEq)]
pub struct Description {
    pub command: JobCommand,
    pub size: Option<u64>,
    /// `None` for the machine's own.
    pub card: Option<CardSpec>,
    pub rank: Option<u32>,
    pub settings: Settings,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Start {
    Cold,
    /// Cold, listing its imports for warm parents.
    Scout,
    Forked,
}

pub struct Busy {
    pub task: u64,
    pub start: Start,
    pub folder: RunFolder,
    /// `None` for a forked run.
    job: Option<Job>,
    is_real: bool,
    is_told_to_stop: bool,
}

pub struct Ended {
    pub task: u64,
    pub start: Start,
    /// `None` if it was stopped for another's sake, or its parent died.
    pub result: Option<Result<Run, Error>>,
    pub caveats: Vec<Caveat>,
}

pub struct Lane {
    pub busy: Option<Busy>,
    pub parent: Option<WarmParent>,
    pub has_lost_parent: bool,
    pub card: NullCard,
}

impl Lane {
    pub fn new(session: &Session) -> Result<Self, Error> {
        Ok(Self { busy: None, parent: None, has_lost_parent: false, card: session.new_card()? })
    }

    pub fn can_start(&self, start: Start) -> bool {
        start != Start::Forked || self.parent.as_ref().is_some_and(|parent| parent.is_ready)
    }

    pub fn start(
        &mut self,
        session: &Session,
        task: u64,
        run: &Description,
        start: Start,
    ) -> Result<(), Error> {
        run.card.as_ref().map(|card| self.card.reset(card)).transpose()?;
        let (folder, values) =
            (session.new_run(run.settings.clone(), &self.card)?, run.command.values(run.size));
        let job = if let Some(parent) = self.parent.as_mut().filter(|_| start == Start::Forked) {
            let replacements = folder.replacements(&run.command, &values)?;
            parent.order(&Order::Trial { values, replacements, folder: folder.path.clone() })?;
            None
        } else {
            let mut environment =
                session.environment(&folder, run.card.as_ref().and(Some(&self.card)), run.rank);
            if start == Start::Scout {
                environment.set(variable::PROBE_ROLE, variable::SCOUT);
            }
            Some(session.spawn_captured(&run.command, &values, &folder, environment)?)
        };
        self.busy =
            Some(Busy { task, start, folder, job, is_real: run.card.is_none(), is_told_to_stop: false });
        Ok(())
    }

    /// Does not wait. With `is_unwanted`, its run is stopped.
    pub fn look(
        &mut self,
        session: &Session,
        has_scout_ended: bool,
        is_unwanted: bool,
    ) -> Result<Option<Ended>, Error> {
        let news = self.parent.as_mut().map(|parent| parent.look(has_scout_ended)).transpose()?.flatten();
        if matches!(news, Some(News::Gone | News::Ended { is_reusable: false, .. })) {
            (self.parent, self.has_lost_parent) = (None, true);
        }
        let Some(busy) = &mut self.busy else { return Ok(None) };
        let status = match (&mut busy.job, &news) {
            (Some(job), _) => job.wait(Some(Duration::ZERO))?,
            (None, Some(News::Ended { status, .. })) => Some(*status),
            (None, _) => None,
        };
        busy.folder.read_new_records()?;
        let was_stopped = busy.folder.was_stopped();
        if busy.job.is_none()
            && status.is_none()
            && let Some(parent) = &mut self.parent
        {
            if (was_stopped || is_unwanted) && !std::mem::replace(&mut busy.is_told_to_stop, true) {
                parent.order(&Order::Stop)?;
            }
            return Ok(None);
        }
        let has_result = was_stopped || (status.is_some() && !busy.is_told_to_stop);
        if !(has_result || is_unwanted || busy.job.is_none()) {
            return Ok(None);
        }
        let (task, start) = (busy.task, busy.start);
        let caveats = busy.folder.caveats_so_far(&self.card);
        // Ending the job keeps its downloads.
        busy.job = None;
        let result = has_result.then(|| self.gather(session, status.filter(|_| !was_stopped))).flatten();
        self.busy = None;
        Ok(Some(Ended { task, start, result, caveats }))
    }

    pub fn gather(&self, session: &Session, status: Option<ExitStatus>) -> Option<Result<Run, Error>> {
        let busy = self.busy.as_ref()?;
        let on_card = if busy.is_real { Ok(Observations::default()) } else { self.card.observe() };
        Some(
            on_card
                .map_err(Error::from)
                .and_then(|on_card| Run::gather(session, &busy.folder, status, &on_card)),
        )
    }
}
