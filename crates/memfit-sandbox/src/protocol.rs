//! What the launcher and its helper processes say to each other: one JSON value per line.

use std::ffi::OsString;
use std::io::{self, BufRead, Write};
use std::path::PathBuf;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, Default)]
pub struct Policy {
    pub allow_network: bool,
    /// The job gets hollow files for Hub models, and none may be kept.
    pub no_weights: bool,
    /// Run even if the kernel cannot protect the files. What protection there is still applies.
    pub unprotected: bool,
}

/// How the job's writes are kept from the real files.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Files {
    /// An overlay file system on every mount.
    Overlay,
    /// The supervisor rewrites the paths in the job's system calls.
    Redirect,
    Real,
}

/// Which namespaces the job can have.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Namespaces {
    Privileged,
    User,
    None,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Mechanism {
    pub files: Files,
    pub namespaces: Namespaces,
    pub landlock: bool,
    pub has_own_network: bool,
}

impl Mechanism {
    /// By a namespace, or by refusing the job's calls.
    pub fn can_close_network(self) -> bool {
        self.has_own_network || self.files == Files::Redirect
    }
}

/// Everything that a supervisor needs to know.
#[derive(Serialize, Deserialize)]
pub struct Plan {
    pub mechanism: Mechanism,
    pub no_weights: bool,
    pub allow_network: bool,
    /// Whether the job stays in the launcher's process group, and so on its terminal.
    pub foreground: bool,
    /// Empty to try the mechanism and run nothing.
    pub command: Vec<OsString>,
    pub replacements: Vec<(OsString, OsString)>,
    pub environment: Vec<(OsString, OsString)>,
    pub scratch: PathBuf,
    pub shared: PathBuf,
    /// The folder that holds this job's private files.
    pub private: PathBuf,
}

impl Plan {
    /// A real file that the job overwrites first, to prove that its writes are private.
    pub fn canary(&self) -> PathBuf {
        self.private.join("canary")
    }

    /// The mirror of the job's tree that holds its redirected writes.
    pub fn redirected_files(&self) -> PathBuf {
        self.private.join("files")
    }

    pub fn variable(&self, name: &str) -> Option<&OsString> {
        let found = self.environment.iter().find(|(key, value)| key == name && !value.is_empty());
        found.map(|(_, value)| value)
    }
}

#[derive(Serialize, Deserialize)]
pub enum Request {
    Signal(i32),
    Mark,
    Restore,
}

#[derive(Serialize, Deserialize)]
pub enum StartFailure {
    Setup(String),
    Execute { errno: i32 },
}

#[derive(Serialize, Deserialize)]
pub enum Event {
    Started(Result<(), StartFailure>),
    /// Answers `Mark` and `Restore`.
    Done(bool),
    /// The command's raw wait status, sent once all its descendants are gone.
    Ended(i32),
    /// In its place, if the job left no room in the scratch folder.
    FilledDisk,
}

pub fn send(mut channel: impl Write, message: &impl Serialize) -> io::Result<()> {
    let mut line = serde_json::to_vec(message)?;
    line.push(b'\n');
    channel.write_all(&line)
}

pub fn receive<T: DeserializeOwned>(channel: &mut impl BufRead) -> io::Result<T> {
    let mut line = String::new();
    if channel.read_line(&mut line)? == 0 {
        return Err(io::Error::new(io::ErrorKind::UnexpectedEof, "it ended unexpectedly"));
    }
    Ok(serde_json::from_str(&line)?)
}
