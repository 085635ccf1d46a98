//! What an entry says: one letter for the job's state, and then JSON that never changes.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::time::{Duration, SystemTime};

use serde::{Deserialize, Serialize};

use crate::files;

/// The copy of the entry in the job's folder.
pub const COPY_FILE: &str = "share";
/// Beside it: the job's whole command line, which only its user can read.
pub const COMMAND_FILE: &str = "command";
const LARGEST_BYTES: usize = 32 << 10;
pub const LONGEST_COMMAND: usize = 500;
/// A claim or a place in the queue lapses unless it is renewed, so a stopped process holds nobody up.
pub const LAPSE: Duration = Duration::from_secs(3);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u8)]
pub enum State {
    /// Asks for nothing at present.
    Idle = b'i',
    Waiting = b'w',
    /// Is checking whether it fits, and counts meanwhile.
    Claiming = b'c',
    Running = b'r',
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Share {
    /// The card's UUID, as NVML writes it.
    pub card: String,
    pub limit_bytes: Option<u64>,
    /// Whether the job was started with this card visible. Any other counts from its first use.
    pub is_booked: bool,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Record {
    /// All users can read this, so it has no arguments.
    pub command: String,
    /// In the order of the job's accounts.
    pub shares: Vec<Share>,
    pub started_milliseconds: u64,
    process_id: u32,
    process_namespace: u64,
}

impl Record {
    /// For a job that this process starts now.
    pub fn new(command: &str, shares: Vec<Share>) -> Self {
        Self {
            command: command.chars().take(LONGEST_COMMAND).collect(),
            shares,
            started_milliseconds: SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_millis() as u64,
            process_id: std::process::id(),
            process_namespace: process_namespace(),
        }
    }

    /// The id of the job's `memfit`, unless it would mean another process here. It is only ever shown.
    pub fn process_id(&self) -> Option<u32> {
        (self.process_namespace == process_namespace()).then_some(self.process_id)
    }

    pub(crate) fn to_bytes(&self, state: State) -> Vec<u8> {
        [&[state as u8], &serde_json::to_vec(self).unwrap_or_default()[..]].concat()
    }

    pub(crate) fn read(path: &Path, user: u32) -> Option<(Self, State)> {
        let (bytes, metadata) = files::read_owned(path, user, LARGEST_BYTES)?;
        let (&letter, json) = bytes.split_first()?;
        let states = [State::Idle, State::Waiting, State::Claiming, State::Running];
        let state = states.into_iter().find(|&state| state as u8 == letter)?;
        let has_lapsed = state != State::Running && files::age(&metadata) > LAPSE;
        Some((serde_json::from_slice(json).ok()?, if has_lapsed { State::Idle } else { state }))
    }
}

fn process_namespace() -> u64 {
    fs::metadata("/proc/self/ns/pid").map_or(0, |namespace| namespace.ino())
}
