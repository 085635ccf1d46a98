//! The launcher's handle on one running job.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::fs::File;
use std::io::{self, BufRead, BufReader, ErrorKind};
use std::net::Shutdown;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::path::PathBuf;
use std::process::{Child, ExitStatus, Stdio};
use std::time::Duration;

use crate::protocol::{self, Event, Plan, Request, StartFailure};
use crate::terminal::Terminal;
use crate::{Error, Scratch, scratch, stage, tree};

pub enum Streams {
    /// The job shares the launcher's streams and process group, so a terminal's Ctrl-C reaches it.
    Inherit,
    /// Both outputs go to the file. Standard input is empty, and is a terminal if the launcher's is.
    Capture(File),
}

pub struct JobSpec {
    pub command: Vec<OsString>,
    /// The whole environment.
    pub environment: BTreeMap<OsString, OsString>,
    pub streams: Streams,
    /// In the private view, the first of each pair is copied over the second before the command starts.
    pub replacements: Vec<(PathBuf, PathBuf)>,
}

/// Dropping it kills all the job's processes, waits for them, and frees its private files.
pub struct Job {
    supervisor: Child,
    channel: BufReader<UnixStream>,
    status: Option<ExitStatus>,
    private: PathBuf,
    scratch: Scratch,
    _keyboard: Option<OwnedFd>,
}

impl Job {
    pub(crate) fn start(plan: &Plan, streams: Streams, scratch: Scratch) -> Result<Self, Error> {
        let outputs = match streams {
            Streams::Inherit => None,
            Streams::Capture(file) => Some((file.try_clone()?, file)),
        };
        // A system without pseudo-terminals still runs every job that does not ask for one.
        let terminal = outputs.as_ref().and_then(|_| Terminal::like_the_users().ok()?);
        let (keyboard, input) = terminal.map(|it| (it.keyboard, it.of_job)).unzip();
        let (supervisor, channel) = stage::start(stage::SUPERVISOR, |command| {
            if let Some((output, errors)) = outputs {
                command
                    .stdin(input.map_or_else(Stdio::null, Stdio::from))
                    .stdout(output)
                    .stderr(errors)
                    .process_group(0);
            }
        })?;
        let mut job = Self {
            supervisor,
            channel: BufReader::new(channel),
            status: None,
            private: plan.private.clone(),
            scratch,
            _keyboard: keyboard,
        };
        protocol::send(job.channel.get_ref(), plan)?;
        match protocol::receive(&mut job.channel)? {
            Event::Started(Err(failure)) => Err(start_error(plan, failure)),
            _ => Ok(job),
        }
    }

    /// The command's own exit status, once it and all its descendants are gone. A full disk is an error whatever the
    /// job makes of it, since its records could be lost.
    pub fn wait(&mut self, timeout: Option<Duration>) -> Result<Option<ExitStatus>, Error> {
        // A socket takes a timeout of zero as an error.
        let timeout = timeout.map(|timeout| timeout.max(Duration::from_micros(1)));
        while self.status.is_none() {
            if scratch::looks_full(self.scratch.root()) {
                return Err(self.scratch.full_disk());
            }
            self.channel.get_ref().set_read_timeout(timeout)?;
            match self.channel.fill_buf().map(drop).map_err(|error| error.kind()) {
                Err(ErrorKind::Interrupted) if timeout.is_none() => {}
                Err(ErrorKind::Interrupted | ErrorKind::WouldBlock) => break,
                _ => drop(self.next_event()?),
            }
        }
        Ok(self.status)
    }

    /// Sends a signal to the command, unless it has ended.
    pub fn signal(&self, signal: i32) {
        let _ = protocol::send(self.channel.get_ref(), &Request::Signal(signal));
    }

    /// Remembers the job's view of the files. The job must be idle.
    pub fn mark_files(&mut self) -> Result<(), Error> {
        self.ask(&Request::Mark).map(drop)
    }

    /// Puts the idle job's view back as it was marked. After `false`, the job is of no more use.
    pub fn restore_files(&mut self) -> Result<bool, Error> {
        self.ask(&Request::Restore)
    }

    fn ask(&mut self, request: &Request) -> Result<bool, Error> {
        // If the job has just ended, this fails and the next event says so.
        let _ = protocol::send(self.channel.get_ref(), request);
        while self.status.is_none() {
            if let Event::Done(done) = self.next_event()? {
                return Ok(done);
            }
        }
        Ok(false)
    }

    fn next_event(&mut self) -> Result<Event, Error> {
        self.channel.get_ref().set_read_timeout(None)?;
        let event = protocol::receive(&mut self.channel)?;
        match event {
            Event::Ended(status) => self.status = Some(ExitStatus::from_raw(status)),
            Event::FilledDisk => return Err(self.scratch.full_disk()),
            Event::Started(_) | Event::Done(_) => {}
        }
        Ok(event)
    }
}

impl Drop for Job {
    fn drop(&mut self) {
        let _ = self.channel.get_ref().shutdown(Shutdown::Both);
        let _ = self.supervisor.wait();
        let _ = tree::remove(&self.private);
    }
}

fn start_error(plan: &Plan, failure: StartFailure) -> Error {
    let command = plan.command.first().map(|name| name.display().to_string()).unwrap_or_default();
    match failure {
        StartFailure::Setup(reason) => Error::Setup(reason),
        StartFailure::Execute { errno: libc::ENOENT } => Error::CommandNotFound(command),
        StartFailure::Execute { errno } => {
            let reason = io::Error::from_raw_os_error(errno).to_string();
            Error::CannotExecute { command, reason }
        }
    }
}
