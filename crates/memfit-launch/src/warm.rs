//! The launcher's side of a warm parent, from which trials are forked. The probe's `warm.py` is the other.

use std::fs::File;
use std::io::{self, Write};
use std::os::unix::process::ExitStatusExt;
use std::path::PathBuf;
use std::process::ExitStatus;
use std::time::Duration;

use memfit_null_card::NullCard;
use memfit_protocol::{Order, Record, Settings, file, variable};
use memfit_sandbox::Job;

use crate::folder::RunFolder;
use crate::session::Session;
use crate::{Error, JobCommand, Values};

/// The cold trial whose imports the parents follow.
pub struct Scout {
    pub command: JobCommand,
    pub folder: PathBuf,
    pub has_ended: bool,
}

pub struct WarmParent {
    job: Job,
    folder: RunFolder,
    orders: File,
    knows_scout_ended: bool,
    pub is_ready: bool,
}

pub enum News {
    /// A forked trial has ended. `is_reusable` if the parent and its view of the files are as they were before it.
    Ended { status: ExitStatus, is_reusable: bool },
    /// It has died, or found that this job cannot be forked.
    Gone,
}

impl WarmParent {
    pub fn start(session: &Session, scout: &Scout, card: &NullCard) -> Result<Self, Error> {
        let command = &scout.command;
        let names = command.values(Some(0)).into_keys();
        let placeholders = names.map(|name| (name.clone(), command.uses_in_words(&name))).collect();
        let scout_records = Some(scout.folder.join(file::RECORDS));
        let folder = session
            .new_run(Settings { null_gpu: true, scout_records, placeholders, ..Settings::default() }, card)?;
        let orders = File::create(folder.path.join(file::ORDERS))?;
        let mut environment = session.environment(&folder, Some(card), session.rank);
        environment.set(variable::PROBE_ROLE, variable::PARENT);
        let job = session.spawn_captured(command, &Values::new(), &folder, environment)?;
        Ok(Self { job, folder, orders, knows_scout_ended: false, is_ready: false })
    }

    /// Does not wait.
    pub fn look(&mut self, has_scout_ended: bool) -> Result<Option<News>, Error> {
        if has_scout_ended && !std::mem::replace(&mut self.knows_scout_ended, true) {
            self.order(&Order::ScoutEnded)?;
        }
        if self.job.wait(Some(Duration::ZERO))?.is_some() {
            return Ok(Some(News::Gone));
        }
        self.folder.read_new_records()?;
        for record in std::mem::take(&mut self.folder.records) {
            match record {
                Record::Ready {} if self.job.mark_files().is_ok() => self.is_ready = true,
                Record::Ready {} | Record::Retired { .. } => return Ok(Some(News::Gone)),
                Record::Ended { wait_status, reusable } => {
                    let is_reusable = reusable && self.job.restore_files().unwrap_or(false);
                    return Ok(Some(News::Ended { status: ExitStatus::from_raw(wait_status), is_reusable }));
                }
                _ => {}
            }
        }
        Ok(None)
    }

    pub fn order(&mut self, order: &Order) -> io::Result<()> {
        self.orders.write_all((serde_json::to_string(order)? + "\n").as_bytes())
    }
}
