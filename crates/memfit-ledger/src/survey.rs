//! Reading the ledger, in which anything may lie, and clearing away what this user's dead jobs left.

use std::collections::BTreeMap;
use std::fs::{self, Metadata};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use crate::accounts::{self, Usage};
use crate::record::{COMMAND_FILE, COPY_FILE, LONGEST_COMMAND};
use crate::{Ledger, Record, Share, State, files, holder};

/// A job with at least one living process.
#[derive(Clone, Debug)]
pub struct Job {
    pub id: u64,
    pub user: u32,
    pub state: State,
    pub record: Record,
    /// For each share. `None` if the job's folder is out of sight, as in another container.
    usage: Option<Vec<Usage>>,
}

impl Job {
    pub fn user_name(&self) -> String {
        files::user_name(self.user)
    }

    /// The job's share of a card that it booked or has used, with its use if that can be seen.
    pub fn on(&self, card: &str) -> Option<(&Share, Option<Usage>)> {
        let index = self.record.shares.iter().position(|share| share.card == card)?;
        let usage = self.usage.as_ref().and_then(|usage| usage.get(index)).copied();
        let share = &self.record.shares[index];
        (share.is_booked || usage.is_some_and(|usage| usage.peak_bytes > 0)).then_some((share, usage))
    }

    /// What the job has or wants of a card.
    pub fn limit_on(&self, card: &str) -> u64 {
        self.on(card).and_then(|(share, _)| share.limit_bytes).unwrap_or(0)
    }
}

/// The files of one job of one user.
#[derive(Default)]
struct Traces {
    entries: Vec<PathBuf>,
    is_being_made: bool,
}

fn listed(folder: &Path, job_of: impl Fn(&str) -> Option<u64>) -> Vec<(u64, PathBuf, Metadata)> {
    let entries = fs::read_dir(folder).into_iter().flatten().flatten();
    entries
        .filter_map(|entry| {
            Some((job_of(entry.file_name().to_str()?)?, entry.path(), entry.metadata().ok()?))
        })
        .collect()
}

impl Ledger {
    /// The living jobs of all users, oldest first. It neither fails nor waits.
    pub fn jobs(&self) -> Vec<Job> {
        let mut found = BTreeMap::<(u64, u32), Traces>::new();
        let entries = listed(self.folder(), Self::job_of_entry).into_iter().filter(|(.., it)| it.is_file());
        let folders = listed(self.jobs_folder(), |name| self.job_of_folder(name));
        for (id, path, metadata) in entries.chain(folders.into_iter().filter(|(.., it)| it.is_dir())) {
            let traces = found.entry((id, metadata.uid())).or_default();
            traces.is_being_made |= files::is_being_made(&metadata);
            traces.entries.extend(metadata.is_file().then_some(path));
        }
        let mut jobs: Vec<Job> =
            found.into_iter().filter_map(|((id, user), traces)| self.examine(id, user, &traces)).collect();
        jobs.sort_by_key(|job| (job.record.started_milliseconds, job.id));
        jobs
    }

    /// For a job of our own, without a look at the others.
    pub(crate) fn remove_if_dead(&self, id: u64) {
        let entries = listed(self.folder(), |name| Self::job_of_entry(name).filter(|&job| job == id));
        let entries =
            entries.into_iter().filter(|(.., it)| it.uid() == files::own_user()).map(|(_, path, _)| path);
        self.examine(id, files::own_user(), &Traces { entries: entries.collect(), is_being_made: false });
    }

    fn examine(&self, id: u64, user: u32, traces: &Traces) -> Option<Job> {
        let is_users =
            |folder: &PathBuf| folder.symlink_metadata().is_ok_and(|it| it.is_dir() && it.uid() == user);
        let folder = Some(self.job_folder(id)).filter(is_users);
        let is_alive = traces.entries.iter().any(|entry| files::is_locked(entry))
            || folder.as_deref().is_some_and(holder::any_alive);
        if !is_alive {
            if user == files::own_user() && !traces.is_being_made {
                traces.entries.iter().for_each(|entry| drop(fs::remove_file(entry)));
                let _ = folder.map(fs::remove_dir_all);
            }
            return None;
        }
        let copy = folder.as_ref().map(|folder| folder.join(COPY_FILE));
        let (mut record, state) =
            copy.iter().chain(&traces.entries).find_map(|path| Record::read(path, user))?;
        if let Some((command, _)) =
            folder.as_ref().and_then(|it| files::read_owned(&it.join(COMMAND_FILE), user, LONGEST_COMMAND))
        {
            record.command = String::from_utf8_lossy(&command).into_owned();
        }
        let usage =
            folder.filter(|_| state == State::Running).and_then(|folder| accounts::read(&folder, user));
        Some(Job { id, user, state, record, usage })
    }

    /// What running jobs may still take of a card: it looks free, and is not.
    pub fn promised_unused_bytes(&self, card: &str) -> u64 {
        let unused = |job: &Job| {
            let used = job.on(card).and_then(|(_, usage)| usage).map_or(0, |usage| usage.used_bytes);
            job.limit_on(card).saturating_sub(used)
        };
        self.jobs().iter().filter(|job| job.state == State::Running).map(unused).fold(0, u64::saturating_add)
    }
}
