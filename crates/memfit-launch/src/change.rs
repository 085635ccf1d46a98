//! One change that the probe makes to an unmodified job, for `fit --advise`.

use std::io;

use serde::{Deserialize, Serialize};

use crate::{Error, Run};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum ChangeKind {
    /// Changes nothing, and lists the changes that the script does not have yet.
    Survey,
    ExpandableSegments,
    FusedOptimizer,
    Bf16Autocast,
    ActivationCheckpointing,
    Release,
    NoGrad,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Change {
    pub kind: ChangeKind,
    /// What the user would add, and the line of their script that it concerns.
    pub code: String,
    pub file: Option<String>,
    pub line: Option<u32>,
    /// What the survey noted for the probe's own use.
    #[serde(flatten)]
    details: serde_json::Map<String, serde_json::Value>,
}

impl Change {
    pub fn new(kind: ChangeKind, code: String, file: Option<String>, line: Option<u32>) -> Self {
        Self { kind, code, file, line, details: serde_json::Map::new() }
    }

    pub fn survey() -> Self {
        Self::new(ChangeKind::Survey, String::new(), None, None)
    }

    /// What a run with [`Change::survey`] found. Nothing, if it had no PyTorch.
    pub fn found_in(run: &Run) -> Result<Vec<Self>, Error> {
        match std::fs::read(run.folder.join("changes.json")) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(Vec::new()),
            bytes => Ok(serde_json::from_slice(&bytes?).map_err(io::Error::from)?),
        }
    }
}
