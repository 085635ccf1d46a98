//! What the launcher tells the probe, in a run folder's `settings.json`.

use std::path::PathBuf;

use serde::{Deserialize, Serialize};

use crate::Change;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Steps {
    /// A few steps, and more if that is what it takes to reach an evaluation.
    #[default]
    Auto,
    Count(u64),
    All,
}

const AUTO_STEPS: u64 = 5;

/// Which passes through a data loader are ended early.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum Cuts {
    All,
    Training,
    None,
}

/// How far the first trial found that the others must go.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Horizon {
    steps: u64,
    forwards: u64,
}

#[derive(Clone, Copy, Debug, Serialize)]
pub struct TrialSettings {
    steps: Option<u64>,
    explore: bool,
    pub cuts: Cuts,
    pub horizon: Option<Horizon>,
}

impl TrialSettings {
    pub fn new(steps: Steps) -> Self {
        let count = match steps {
            Steps::Auto => Some(AUTO_STEPS),
            Steps::Count(count) => Some(count),
            Steps::All => None,
        };
        let cuts = if count.is_some() { Cuts::All } else { Cuts::None };
        Self { steps: count, explore: steps == Steps::Auto, cuts, horizon: None }
    }
}

#[derive(Clone, Debug, Default, Serialize)]
pub struct Settings {
    pub null_gpu: bool,
    /// The job runs for real on the host pool, and that is the memory to measure.
    pub host_pool: bool,
    pub host_limit_bytes: u64,
    /// `None` lets the job run undisturbed, out-of-memory errors included.
    pub trial: Option<TrialSettings>,
    /// Has the probe record everything that `explain` needs into the run's folder.
    pub explain: bool,
    pub change: Option<Change>,
    pub bytecode_folder: PathBuf,
    /// For a warm parent: the records of the cold trial whose imports it follows.
    pub scout_records: Option<PathBuf>,
    /// For a warm parent: how many times `{batch}` must occur in the script's arguments.
    pub placeholders: usize,
}
