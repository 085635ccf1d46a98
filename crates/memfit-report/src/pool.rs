//! What memfit's pool says at the end of `memfit run`.

use std::fmt;

use memfit_device::Size;
use serde::Serialize;

use crate::text;

/// The text names this many labels, and the JSON more.
const LABELS_SHOWN: usize = 5;

/// The `host` part of the report. With several PyTorch processes, each figure is the largest one's.
#[derive(Clone, Debug, Default, Serialize)]
pub struct HostReport {
    #[serde(flatten)]
    pub pool: PoolReport,
    /// PyTorch processes that ran on the pool, without forked workers.
    pub processes: usize,
    /// Under `--allocator memfit`.
    pub cuda_pools: Vec<CudaPoolReport>,
}

#[derive(Clone, Debug, Serialize)]
pub struct CudaPoolReport {
    pub device: usize,
    #[serde(flatten)]
    pub pool: PoolReport,
}

#[derive(Clone, Debug, Default, Serialize)]
pub struct PoolReport {
    pub limit_bytes: Option<u64>,
    pub peak_live_bytes: u64,
    pub peak_held_bytes: u64,
    /// As the script ended, before Python tore it down. A model that lived to the end counts.
    pub live_at_exit_bytes: u64,
    pub refusals: u64,
    /// What was live at exit, largest first.
    pub labels: Vec<LiveGroup>,
    pub leaked_bytes: u64,
    pub leaks: Vec<Leak>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct LiveGroup {
    /// A part of the model's state, or the phase, module and line that made the blocks.
    pub label: String,
    /// The variable through which Python could reach them.
    pub holder: Option<String>,
    pub bytes: u64,
    pub blocks: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum LeakKind {
    /// Kept from step after step, all through the job.
    Growth,
    /// Out of Python's reach, and still live after the interpreter had shut down.
    NeverFreed,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct Leak {
    pub kind: LeakKind,
    #[serde(flatten)]
    pub group: LiveGroup,
}

impl HostReport {
    pub fn leaked_bytes(&self) -> u64 {
        self.pool.leaked_bytes + self.cuda_pools.iter().map(|cuda| cuda.pool.leaked_bytes).sum::<u64>()
    }
}

impl fmt::Display for LiveGroup {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, "{} in {}: {}", Size(self.bytes), text::counted(self.blocks, "block"), self.label)?;
        self.holder.as_ref().map_or(Ok(()), |holder| write!(out, ", held by `{holder}`"))
    }
}

impl PoolReport {
    fn write(&self, out: &mut fmt::Formatter<'_>, title: &str) -> fmt::Result {
        let mut peak = format!("{} live, {} held", Size(self.peak_live_bytes), Size(self.peak_held_bytes));
        if let Some(limit) = self.limit_bytes {
            peak = format!("{peak}, of {} allowed", Size(limit));
        }
        let mut rows = vec![("Peak", peak)];
        if self.refusals > 0 {
            rows.push(("Refused", text::counted(self.refusals, "allocation")));
        }
        let leaked = match self.leaked_bytes {
            0 => "no leak found".to_owned(),
            bytes => format!("{} leaked", Size(bytes)),
        };
        rows.push(("At exit", format!("{} live, {leaked}", Size(self.live_at_exit_bytes))));
        rows.extend(self.labels.iter().take(LABELS_SHOWN).map(|group| ("", group.to_string())));
        rows.extend(self.leaks.iter().take(LABELS_SHOWN).map(|leak| {
            let why = match leak.kind {
                LeakKind::Growth => "it grew all through the job",
                LeakKind::NeverFreed => "nothing could reach it, and it was never freed",
            };
            ("Leak", format!("{}; {why}", leak.group))
        }));
        write!(out, "{title}\n{}", text::labelled(&rows))
    }
}

/// Empty for a job without PyTorch.
impl fmt::Display for HostReport {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.processes {
            0 => return Ok(()),
            1 => self.pool.write(out, "Host tensors")?,
            count => self.pool.write(out, &format!("Host tensors, in the largest of {count} processes"))?,
        }
        self.cuda_pools
            .iter()
            .try_for_each(|cuda| cuda.pool.write(out, &format!("Tensors on cuda:{}", cuda.device)))
    }
}
