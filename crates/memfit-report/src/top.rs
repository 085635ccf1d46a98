//! Each card, the jobs that share it, and what is used outside memfit.

use std::fmt::{self, Write};
use std::time::SystemTime;

use memfit_device::{LocalCard, Size};
use memfit_ledger::{Job, State};
use serde::Serialize;

use crate::text::printable;

const BAR_WIDTH: u64 = 40;

#[derive(Debug, Default, Serialize)]
pub struct TopReport {
    devices: Vec<CardUse>,
}

#[derive(Debug, Serialize)]
struct CardUse {
    device: u32,
    name: String,
    uuid: String,
    total_bytes: u64,
    used_bytes: u64,
    /// The limits of the running jobs.
    promised_bytes: u64,
    /// What NVML says is used, less what the jobs account for.
    outside_bytes: u64,
    jobs: Vec<JobRow>,
    waiting: Vec<JobRow>,
}

/// The figures of use are `None` for a job that waits, or whose folder is in another container.
#[derive(Debug, Serialize)]
struct JobRow {
    pid: Option<u32>,
    user: String,
    command: String,
    limit_bytes: Option<u64>,
    used_bytes: Option<u64>,
    peak_bytes: Option<u64>,
    refusals: Option<u64>,
    processes: Option<u64>,
    age_seconds: u64,
    #[serde(skip)]
    is_running: bool,
}

impl JobRow {
    fn new(job: &Job, card: &str) -> Option<Self> {
        let (share, usage) = job.on(card).filter(|_| job.state != State::Idle)?;
        let now = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs();
        Some(Self {
            pid: job.record.process_id(),
            user: job.user_name(),
            command: job.record.command.clone(),
            limit_bytes: share.limit_bytes,
            used_bytes: usage.map(|usage| usage.used_bytes),
            peak_bytes: usage.map(|usage| usage.peak_bytes),
            refusals: usage.map(|usage| usage.refusals),
            processes: usage.map(|usage| usage.processes),
            age_seconds: now.saturating_sub(job.record.started_milliseconds / 1000),
            is_running: job.state == State::Running,
        })
    }

    fn cells(&self) -> [String; 8] {
        let size = |bytes: Option<u64>| or_dash(bytes.map(Size));
        let in_use = if self.is_running { size(self.used_bytes) } else { "waiting".to_owned() };
        let age = match self.age_seconds {
            seconds @ ..120 => format!("{seconds} s"),
            seconds @ ..7200 => format!("{} min", seconds / 60),
            seconds => format!("{} h", seconds / 3600),
        };
        let (user, command) = (one_line(&self.user), one_line(&self.command));
        [
            or_dash(self.pid),
            user,
            size(self.limit_bytes),
            in_use,
            size(self.peak_bytes),
            or_dash(self.refusals),
            age,
            command,
        ]
    }
}

fn or_dash(value: Option<impl fmt::Display>) -> String {
    value.map_or_else(|| "-".to_owned(), |value| value.to_string())
}

fn one_line(text: &str) -> String {
    printable(text).replace(['\n', '\t'], " ")
}

fn table<'a>(rows: impl Iterator<Item = &'a JobRow>) -> String {
    let heading = ["PID", "User", "Limit", "Used", "Peak", "Refusals", "Age", "Command"].map(str::to_owned);
    let lines = std::iter::once(heading).chain(rows.map(JobRow::cells));
    lines.fold(String::new(), |mut table, [pid, user, limit, in_use, peak, refusals, age, command]| {
        let _ = writeln!(
            table,
            "{pid:>9}  {user:10}{limit:>11}{in_use:>11}{peak:>11}{refusals:>10}{age:>9}  {command}"
        );
        table
    })
}

/// Who holds what of one card.
pub fn holders(jobs: &[Job], card: &str) -> String {
    table(jobs.iter().filter_map(|job| JobRow::new(job, card)).collect::<Vec<_>>().iter())
}

impl TopReport {
    pub fn new(cards: &[LocalCard], jobs: &[Job]) -> Self {
        let card_use = |card: &LocalCard| {
            let total_bytes = card.card.total_bytes;
            let rows = jobs.iter().filter_map(|job| JobRow::new(job, &card.uuid));
            let (jobs, waiting): (Vec<_>, Vec<_>) =
                rows.filter(|row| row.limit_bytes <= Some(total_bytes)).partition(|row| row.is_running);
            let sum = |figure: fn(&JobRow) -> Option<u64>| {
                jobs.iter().filter_map(figure).fold(0, u64::saturating_add)
            };
            let used_bytes = total_bytes.saturating_sub(card.free_bytes);
            CardUse {
                device: card.index,
                name: card.card.name.clone(),
                uuid: card.uuid.clone(),
                total_bytes,
                used_bytes,
                promised_bytes: sum(|row| row.limit_bytes),
                outside_bytes: used_bytes.saturating_sub(sum(|row| row.used_bytes)),
                jobs,
                waiting,
            }
        };
        Self { devices: cards.iter().map(card_use).collect() }
    }

    pub fn has_unseen_use(&self) -> bool {
        self.devices.iter().flat_map(|card| &card.jobs).any(|job| job.used_bytes.is_none())
    }
}

impl CardUse {
    /// `#` is in use, `+` is promised and not yet used, and `.` is neither.
    fn bar(&self) -> String {
        let unused = |job: &JobRow| job.limit_bytes.unwrap_or(0).saturating_sub(job.used_bytes.unwrap_or(0));
        let claimed = self.jobs.iter().map(unused).fold(self.used_bytes, u64::saturating_add);
        let cells =
            |bytes: u64| (bytes.saturating_mul(BAR_WIDTH).div_ceil(self.total_bytes.max(1))).min(BAR_WIDTH);
        let (used, claimed) = (cells(self.used_bytes), cells(claimed));
        [("#", used), ("+", claimed - used), (".", BAR_WIDTH - claimed)]
            .map(|(mark, count)| mark.repeat(count as usize))
            .concat()
    }
}

impl fmt::Display for TopReport {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.devices.is_empty() {
            writeln!(out, "There is no card to show.")?;
        }
        for (place, card) in self.devices.iter().enumerate() {
            let gap = if place == 0 { "" } else { "\n" };
            writeln!(
                out,
                "{gap}Card {}  {}  {}  [{}]",
                card.device,
                one_line(&card.name),
                Size(card.total_bytes),
                card.bar()
            )?;
            writeln!(
                out,
                "  {} used, {} of it outside memfit; {} promised, {} left to promise",
                Size(card.used_bytes),
                Size(card.outside_bytes),
                Size(card.promised_bytes),
                Size(card.total_bytes.saturating_sub(card.promised_bytes))
            )?;
            if card.jobs.is_empty() && card.waiting.is_empty() {
                writeln!(out, "  No jobs. Start one with: memfit run --limit 1GiB -- COMMAND")?;
            } else {
                write!(out, "{}", table(card.jobs.iter().chain(&card.waiting)))?;
            }
        }
        Ok(())
    }
}
