//! What the probe tells the launcher: one JSON object a line, in a run folder's `records.jsonl`.

use std::fs::File;
use std::io::{self, Read};
use std::path::{Path, PathBuf};

use memfit_trace::{Caveat, Coverage, Peaks};
use serde::Deserialize;

use crate::ranks::{Rank, Ranks};
use crate::run::{OutOfMemory, TrainingData};
use crate::settings::{Horizon, Settings};

/// One process's account of its use of CUDA.
#[derive(Clone, Debug, Deserialize)]
pub struct Summary {
    pub peaks: Peaks,
    pub coverage: Coverage,
    pub horizon: Horizon,
    pub shapes_varied: bool,
    /// The allocator reports running out of memory even when the job catches the error.
    pub watches_out_of_memory: bool,
}

#[derive(Clone, Debug, Deserialize)]
#[serde(tag = "kind", rename_all = "kebab-case")]
pub enum Record {
    Caveat(Caveat),
    Summary(Summary),
    Requests {
        file: PathBuf,
        oldest_segment_first: bool,
    },
    TrainingData(TrainingData),
    Cut {
        loader: String,
    },
    Ranks(Ranks),
    Rank(Rank),
    SeenEnough,
    OutOfMemory(OutOfMemory),
    Refusal {
        code: String,
        message: String,
    },
    /// From a warm parent: it can fork trials, it cannot, or a trial has ended.
    Ready,
    Retired,
    Ended {
        wait_status: i32,
        reusable: bool,
    },
    /// Meant for a warm parent.
    #[serde(other)]
    Other,
}

impl Record {
    /// The process that sent this now waits for the launcher to end the job.
    pub fn stops_run(&self) -> bool {
        matches!(self, Self::SeenEnough | Self::Ranks(_) | Self::OutOfMemory(_) | Self::Refusal { .. })
    }
}

/// The folder of one run, and the records that have arrived in it so far.
pub struct RunFolder {
    path: PathBuf,
    file: File,
    partial_line: Vec<u8>,
    pub records: Vec<Record>,
}

impl RunFolder {
    pub fn create(path: PathBuf, settings: &Settings) -> io::Result<Self> {
        std::fs::create_dir(&path)?;
        std::fs::write(path.join("settings.json"), serde_json::to_vec(settings)?)?;
        File::create(path.join("output.log"))?;
        File::create(path.join("records.jsonl"))?;
        let file = File::open(path.join("records.jsonl"))?;
        Ok(Self { path, file, partial_line: Vec::new(), records: Vec::new() })
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    pub fn records_path(&self) -> PathBuf {
        self.path.join("records.jsonl")
    }

    pub fn output_path(&self) -> PathBuf {
        self.path.join("output.log")
    }

    pub fn read_new_records(&mut self) -> io::Result<()> {
        self.file.read_to_end(&mut self.partial_line)?;
        let whole = self.partial_line.iter().rposition(|byte| *byte == b'\n').map_or(0, |last| last + 1);
        for record in serde_json::Deserializer::from_slice(&self.partial_line[..whole]).into_iter() {
            self.records.push(record?);
        }
        self.partial_line.drain(..whole);
        Ok(())
    }

    pub fn was_stopped(&self) -> bool {
        self.records.iter().any(Record::stops_run)
    }
}
