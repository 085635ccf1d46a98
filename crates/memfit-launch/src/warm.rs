//! The launcher's side of a warm parent, from which trials are forked. The probe's `warm.py` is the other.

use std::fs::File;
use std::io::{self, Write};
use std::os::unix::process::ExitStatusExt;
use std::process::ExitStatus;

use memfit_protocol::{Order, Record, Settings, file, variable};
use memfit_sandbox::Job;

use crate::folder::RunFolder;
use crate::session::{POLL, Session};
use crate::{Error, Values};

pub struct WarmParent {
    job: Job,
    folder: RunFolder,
    orders: File,
}

/// How a forked trial ended.
pub struct Forked {
    /// `None` if the probe stopped it.
    pub status: Option<ExitStatus>,
    /// The parent and its view of the files are as they were before the trial.
    pub parent_is_reusable: bool,
}

impl WarmParent {
    /// Starts a parent that imports whatever the cold trial in `scout` imports.
    pub fn start(session: &mut Session, scout: &RunFolder) -> Result<Self, Error> {
        let command = &session.command;
        let names = command.values(Some(0)).into_keys();
        let placeholders = names.map(|name| (name.clone(), command.uses_in_words(&name))).collect();
        let folder = session.new_run(Settings {
            null_gpu: true,
            scout_records: Some(scout.path.join(file::RECORDS)),
            placeholders,
            ..Settings::default()
        })?;
        let orders = File::create(folder.path.join(file::ORDERS))?;
        let mut environment = session.environment(&folder, true);
        environment.set(variable::PROBE_ROLE, variable::PARENT);
        let job = session.spawn_captured(&Values::new(), &folder, environment)?;
        Ok(Self { job, folder, orders })
    }

    /// Called once the scout has ended. False if this job cannot be forked.
    pub fn become_ready(&mut self, session: &mut Session) -> Result<bool, Error> {
        self.order(&Order::ScoutEnded)?;
        loop {
            let ended = self.job.wait(Some(POLL))?.is_some();
            self.folder.read_new_records()?;
            if ended || self.folder.records.iter().any(|record| matches!(record, Record::Retired { .. })) {
                return Ok(false);
            }
            if self.folder.records.iter().any(|record| matches!(record, Record::Ready {})) {
                return Ok(self.job.mark_files().is_ok());
            }
            session.check_still_wanted()?;
        }
    }

    /// `None` if the parent died.
    pub fn fork_trial(
        &mut self,
        session: &mut Session,
        values: Values,
        trial: &mut RunFolder,
    ) -> Result<Option<Forked>, Error> {
        self.folder.records.clear();
        let replacements = session.replacements(&values, trial)?;
        self.order(&Order::Trial { values, replacements, folder: trial.path.clone() })?;
        let mut told_to_stop = false;
        while self.job.wait(Some(POLL))?.is_none() {
            self.folder.read_new_records()?;
            trial.read_new_records()?;
            if let Some(&Record::Ended { wait_status, reusable }) = self.folder.records.last() {
                return Ok(Some(Forked {
                    status: (!trial.was_stopped()).then(|| ExitStatus::from_raw(wait_status)),
                    parent_is_reusable: reusable && self.job.restore_files().unwrap_or(false),
                }));
            }
            if trial.was_stopped() && !told_to_stop {
                told_to_stop = true;
                self.order(&Order::Stop)?;
            }
            session.check_still_wanted().map_err(|error| session.give_up(trial, error))?;
        }
        Ok(None)
    }

    fn order(&mut self, order: &Order) -> io::Result<()> {
        self.orders.write_all((serde_json::to_string(order)? + "\n").as_bytes())
    }
}
