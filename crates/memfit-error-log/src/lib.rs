//! Finds the out-of-memory message in a log, and says what caused it.
//!
//! A log passes through `lines` (encodings and escapes), `prefix` (ranks and timestamps), `scan`
//! (one text for each rank, with no white space, so that wrapping cannot matter), `wordings` and `cause`.

mod cause;
mod figures;
mod lines;
mod prefix;
mod scan;
mod wordings;

use serde::Serialize;

use crate::lines::Encoding;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Framework {
    PyTorch,
    TensorFlow,
    Jax,
    Paddle,
}

impl Framework {
    pub fn name(self) -> &'static str {
        match self {
            Self::PyTorch => "PyTorch",
            Self::TensorFlow => "TensorFlow",
            Self::Jax => "JAX",
            Self::Paddle => "Paddle",
        }
    }
}

/// The memory that ran out.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Memory {
    Gpu,
    Xpu,
    Npu,
    Mps,
    Tpu,
    Host,
}

impl Memory {
    pub fn name(self) -> &'static str {
        match self {
            Self::Gpu => "GPU memory",
            Self::Xpu => "XPU memory",
            Self::Npu => "NPU memory",
            Self::Mps => "MPS memory",
            Self::Tpu => "TPU memory",
            Self::Host => "host RAM",
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum Cause {
    LiveTensors,
    Fragmentation,
    /// Memory held outside the framework's allocator: by another process, or by another library.
    OtherProcess,
    SingleAllocation,
    Capped,
    Unknown,
}

impl Cause {
    pub fn code(self) -> &'static str {
        match self {
            Self::LiveTensors => "live-tensors",
            Self::Fragmentation => "fragmentation",
            Self::OtherProcess => "other-process",
            Self::SingleAllocation => "single-allocation",
            Self::Capped => "capped",
            Self::Unknown => "unknown",
        }
    }
}

/// What a message says and what follows from it. None of its text is copied from the log.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct Diagnosis {
    pub framework: Framework,
    pub memory: Memory,
    pub device: Option<u64>,
    pub requested_bytes: Option<u64>,
    pub total_bytes: Option<u64>,
    /// Held by the framework's tensors.
    pub allocated_bytes: Option<u64>,
    /// Reserved by the framework and unused.
    pub cached_bytes: Option<u64>,
    /// In use outside the framework's allocator: contexts, libraries and other processes.
    pub outside_bytes: Option<u64>,
    pub free_bytes: Option<u64>,
    /// A cap below the total.
    pub limit_bytes: Option<u64>,
    pub cause: Cause,
    pub summary: String,
    pub arithmetic: Vec<String>,
    pub next_steps: Vec<String>,
    /// Where the message starts, from 1.
    pub line: u64,
    /// How many messages the log holds that say as much as this one, which is the last of them.
    pub messages: u64,
}

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum LogError {
    #[error("it is empty")]
    Empty,
    #[error("it is not text, and holds no out-of-memory message")]
    NotText,
    #[error(
        "it holds no out-of-memory message of PyTorch, TensorFlow, JAX or Paddle; \
         check that it includes standard error (2>&1)"
    )]
    NoMessage,
    #[error(
        "it holds no out-of-memory message of PyTorch, TensorFlow, JAX or Paddle, but says that a process \
         was killed or lacked host RAM; check `dmesg` and the RAM limit of the container or cluster job"
    )]
    HostMemory,
}

/// Diagnoses the last of the log's most informative messages, in time linear in its size.
pub fn diagnose(log: &[u8]) -> Result<Diagnosis, LogError> {
    let encoding = Encoding::of(log);
    let mut found = scan::scan(log, encoding);
    if found.best.is_none() && encoding != Encoding::Bytes {
        // PowerShell's `>>` appends UTF-16 to a file of any encoding.
        let as_bytes = scan::scan(log, Encoding::Bytes);
        if as_bytes.best.is_some() {
            found = as_bytes;
        }
    }
    match found.best {
        Some(message) => Ok(cause::diagnose(&message, found.count)),
        None if !encoding.is_text(log) => Err(LogError::NotText),
        None if found.lacked_host_memory => Err(LogError::HostMemory),
        None if log.trim_ascii().is_empty() => Err(LogError::Empty),
        None => Err(LogError::NoMessage),
    }
}
