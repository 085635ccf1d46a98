//! What the probe tells the launcher.

use std::collections::BTreeMap;
use std::path::PathBuf;

use serde::{Deserialize, Serialize};

use crate::Package;

/// The codes of [`Record::Refusal`] that are not for wrong input: the job's failure, and the Hub's.
pub const JOB_SWALLOWS_ERRORS: &str = "job-swallows-errors";
pub const HUB_FAILED: &str = "hub-failed";

/// A variant without fields has braces, since only then are unknown ones refused.
#[derive(Clone, Debug, Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
#[serde(tag = "kind", rename_all = "kebab-case", deny_unknown_fields)]
pub enum Record {
    /// The details fill the holes of the [caveat](crate::caveat)'s words.
    Caveat {
        code: String,
        details: BTreeMap<String, String>,
    },
    Summary(Box<Summary>),
    Requests {
        file: PathBuf,
        oldest_segment_first: bool,
    },
    TrainingData(TrainingData),
    /// A pass through a loader was ended early: the one for `training`, or another.
    Cut {
        loader: String,
    },
    /// The trial has begun to use this. If the job then fails, it is tried without.
    Shortcut {
        what: Shortcut,
    },
    /// The job's own lines did something new in a skipped step. A repeat of the trial runs from the first of these
    /// events to the last.
    Surprise {
        events: [u64; 2],
    },
    /// The answer to [`file::WHERE`](crate::file::WHERE).
    Stood(Line),
    Standing(Standing),
    /// The job compares its losses or scores with earlier ones, and so may act when they stop improving.
    Compares(Line),
    /// The job has looked for this, and not found it.
    Lacks {
        package: Package,
    },
    Crash(Crash),
    /// A device map has put weights off the card.
    Offloaded {
        ram_bytes: u64,
        disk_bytes: u64,
    },
    Opening(Opening),
    Ranks(Ranks),
    Rank(Rank),
    Host(HostUse),
    WorkerCopies(WorkerCopies),
    /// The job starts a server that sizes its own cache, and the card [has a margin](crate::Settings::keeps_margin).
    Server {},
    Serving(Serving),
    /// The server is ready, which is the end of its run.
    Served {},
    SeenEnough {},
    OutOfMemory(OutOfMemory),
    Refusal {
        code: String,
        message: String,
    },
    /// From a scout to a warm parent: libraries, with the script's changes of variables and its path by then.
    Import {
        modules: Vec<String>,
        /// Those whose import starts CUDA.
        left_out: Vec<String>,
        environment: BTreeMap<String, Option<String>>,
        path: Vec<String>,
    },
    /// From a warm parent: it can fork trials, it cannot, or a trial has ended.
    Ready {},
    Retired {
        reason: String,
    },
    Ended {
        wait_status: i32,
        reusable: bool,
    },
}

impl Record {
    /// The process that sent this now waits for the launcher to end the job.
    pub fn stops_run(&self) -> bool {
        matches!(
            self,
            Self::SeenEnough {}
                | Self::Ranks(_)
                | Self::Server {}
                | Self::Served {}
                | Self::OutOfMemory(_)
                | Self::Refusal { .. }
        )
    }
}

/// The exception that ended a process.
#[derive(Clone, Debug, Default, Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
#[serde(deny_unknown_fields)]
pub struct Crash {
    /// The line that raised it, and its type and message.
    pub error: String,
    /// Where the job read a guessed value that the failing line depends on.
    pub guess_at: Option<String>,
    /// One of its variables was a data loader with no batch.
    pub has_empty_loader: bool,
}

/// One process's account of its use of CUDA.
#[derive(Clone, Debug, Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
#[serde(deny_unknown_fields)]
#[allow(clippy::struct_excessive_bools)] // Independent facts.
pub struct Summary {
    pub peaks: Peaks,
    pub coverage: Coverage,
    pub peak_at: Option<PeakAt>,
    /// Its calls of models and backward passes.
    pub events: u64,
    /// As in [`Standing`].
    pub has_settled: bool,
    /// The events of a [`Horizon`](crate::Horizon) for later trials.
    pub horizon: Option<u64>,
    /// It did as [`Follow`](crate::Follow) asks. TensorFlow and JAX do not.
    pub followed: bool,
    pub shapes_varied: bool,
    /// The allocator reports running out of memory even when the job catches the error.
    pub watches_out_of_memory: bool,
    /// It takes only what it is asked for, as PyTorch's does, and so needs no more than its reserved peak.
    pub has_own_allocator: bool,
}

/// Its fields are keys of the JSON contract.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
#[serde(deny_unknown_fields)]
pub struct Peaks {
    /// What tensors asked for.
    pub peak_requested_bytes: u64,
    /// The same, rounded as PyTorch counts it.
    pub peak_allocated_bytes: u64,
    /// What the allocator took from the card.
    pub peak_reserved_bytes: u64,
}

impl Peaks {
    /// For when only one figure is known.
    pub fn all(bytes: u64) -> Self {
        Self { peak_requested_bytes: bytes, peak_allocated_bytes: bytes, peak_reserved_bytes: bytes }
    }
}

/// How much of the job a run saw. Saved traces hold it too, so fields of a later version must pass.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
pub struct Coverage {
    pub optimizer_steps: u64,
    pub saw_evaluation: bool,
    /// The job ran to its end with nothing cut short or skipped.
    pub completed: bool,
    /// Of the optimizer steps.
    #[serde(default)]
    pub skipped_steps: u64,
    /// Every part of the run was reached, by running or by skipping.
    #[serde(default)]
    pub whole_run: bool,
    pub total_steps: Option<u64>,
    /// Of the data sets behind the job's loaders.
    pub samples_seen: Option<u64>,
    pub samples_total: Option<u64>,
}

/// A moment of the run. Its fields are keys of the JSON contract, and saved traces hold it.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
pub struct PeakAt {
    /// Counted from 1. An evaluation has that of the step before it.
    pub step: u64,
    pub phase: String,
    pub file: Option<String>,
    pub line: Option<u32>,
    pub why: String,
    #[serde(skip_serializing)]
    pub sample: Option<Sample>,
}

impl PeakAt {
    /// Takes the step under way and the phase as a trace names them.
    pub fn move_to(&mut self, step: Option<u64>, phase: Option<&str>) {
        let words = match phase {
            Some("forward") => "the forward pass",
            Some("backward") => "the backward pass",
            Some("optimizer") => "the optimizer step",
            Some("setup") => "set-up",
            Some(same @ ("evaluation" | "inference")) => same,
            _ => return,
        };
        words.clone_into(&mut self.phase);
        self.step = step.map_or(self.step, |step| step.saturating_sub(u64::from(words == "evaluation")));
    }
}

/// How far a trial has come. It is sent now and then, for the user who waits.
#[derive(Clone, Copy, Debug, Default, PartialEq, Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
#[serde(deny_unknown_fields)]
pub struct Standing {
    pub steps: u64,
    pub total_steps: Option<u64>,
    /// Of the run or of the bound on its work, whichever is nearer its end.
    pub share_done: f64,
    pub peak_bytes: u64,
    /// The optimizer has its state, or calls for inference have begun to repeat.
    pub has_settled: bool,
}

/// The peak after the first few events of a followed run, by which a repeat can be checked cheaply.
#[derive(Clone, Copy, Debug, Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
#[serde(deny_unknown_fields)]
pub struct Opening {
    pub events: u64,
    pub peak_bytes: u64,
}

/// The largest of a data set.
#[derive(Clone, Debug, PartialEq, Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
#[serde(deny_unknown_fields)]
pub struct Sample {
    pub index: u64,
    /// Such as "512 tokens".
    pub size: String,
    /// Of the samples, if so few are far larger than the rest.
    pub share: Option<f64>,
    /// If not, it comes at set steps, which a trial that cuts passes does not keep.
    pub is_shuffled: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
#[serde(rename_all = "kebab-case")]
pub enum Shortcut {
    Steering,
    Skips,
    StandIns,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
#[serde(deny_unknown_fields)]
pub struct Line {
    pub file: String,
    pub line: u32,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
#[serde(deny_unknown_fields)]
pub struct OutOfMemory {
    pub requested_bytes: Option<u64>,
    /// Such as "the backward pass" or "evaluation".
    pub phase: Option<String>,
    pub at: Option<PeakAt>,
    /// Memory had been piling up, so a larger card would fill later.
    #[serde(default)]
    pub grew: bool,
}

/// The RAM that one process and its loaders' workers would hold at their peak in a real run.
#[derive(Clone, Copy, Debug, Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
#[serde(deny_unknown_fields)]
pub struct HostUse {
    pub private_bytes: u64,
    /// The part of that in large CPU tensors.
    pub tensor_bytes: u64,
    pub worker_bytes: u64,
    /// The workers' batches, at that peak and at their own.
    pub shared_bytes: u64,
    pub most_shared_bytes: u64,
    /// What a real run would pin, beside what the null GPU saw pinned.
    pub pinned_bytes: u64,
    pub library_bytes: u64,
    /// Then each rank has such a process.
    pub uses_card: bool,
}

/// One machine's RAM at its peak, with all its ranks. Its fields are keys of the JSON contract, and saved traces hold it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct HostParts {
    /// The main processes: Python's objects, CPU tensors, and weights on their way to the card.
    pub process_bytes: u64,
    /// The code of libraries, which all processes share.
    pub library_bytes: u64,
    pub worker_bytes: u64,
    pub shared_bytes: u64,
    pub pinned_bytes: u64,
}

impl HostParts {
    pub fn total(self) -> u64 {
        let Self { process_bytes, library_bytes, worker_bytes, shared_bytes, pinned_bytes } = self;
        [library_bytes, worker_bytes, shared_bytes, pinned_bytes]
            .into_iter()
            .fold(process_bytes, u64::saturating_add)
    }
}

/// Python objects of a data set, whose pages each forked worker copies as it reads them.
#[derive(Clone, Debug, PartialEq, Eq, Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
#[serde(deny_unknown_fields)]
pub struct WorkerCopies {
    pub holder: String,
    pub workers: u64,
    pub each_bytes: u64,
    /// Where the pass begins.
    pub file: Option<String>,
    pub line: Option<u32>,
}

/// vLLM's own figures, for one card, as far as it came. Its fields are keys of the JSON contract.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
#[serde(deny_unknown_fields)]
pub struct Serving {
    pub weights_bytes: Option<u64>,
    pub activation_bytes: Option<u64>,
    pub cuda_graph_bytes: Option<u64>,
    pub kv_cache_bytes: Option<u64>,
    pub kv_cache_tokens: Option<u64>,
    /// Its `--max-model-len`, and the most that the model and the cache would let that be.
    pub context_tokens: u64,
    pub model_context_tokens: Option<u64>,
    pub longest_context_tokens: Option<u64>,
    pub requests_at_once: Option<f64>,
}

impl Serving {
    #[must_use]
    pub fn without_cache(self) -> Self {
        Self {
            kv_cache_bytes: None,
            kv_cache_tokens: None,
            longest_context_tokens: None,
            requests_at_once: None,
            ..self
        }
    }
}

/// The data loader that the job trains from.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
#[serde(deny_unknown_fields)]
pub struct TrainingData {
    pub samples: u64,
    pub batch_size: u64,
}

/// The shape of a distributed job, as its launcher gave it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
#[serde(deny_unknown_fields)]
pub struct Ranks {
    pub world_size: u32,
    pub ranks_per_node: u32,
}

/// The rank that a run stood for, and the device that is its own.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
#[serde(deny_unknown_fields)]
pub struct Rank {
    pub rank: u32,
    pub device: u32,
}

/// The pool of TensorFlow or JAX in one process, in [`file::FRAMEWORK_POOL`](crate::file::FRAMEWORK_POOL).
#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct FrameworkPool {
    pub framework: String,
    pub version: String,
    pub mode: PoolMode,
    /// With cuDNN's scratch.
    pub peak_used_bytes: u64,
    /// What it took from the driver, oldest first.
    pub regions: Vec<u64>,
}

impl FrameworkPool {
    pub fn bytes(&self) -> u64 {
        self.regions.iter().sum::<u64>().max(self.peak_used_bytes)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum PoolMode {
    Preallocated,
    Growing,
    Other,
}
