//! Executes the current binary again as a helper process, joined to its parent by a socket.

use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::process::{Child, Command};

use crate::{scratch, supervisor, sys};

pub(crate) const SUPERVISOR: &str = "dry-run-supervisor";
pub(crate) const JANITOR: &str = "dry-run-janitor";

/// Becomes a helper process and exits, if this process was started as one. Call it first in `main`.
pub fn run_stage_if_requested() {
    let mut arguments = std::env::args_os();
    let stage = match arguments.next() {
        Some(name) if name == SUPERVISOR => supervisor::run,
        Some(name) if name == JANITOR => scratch::run_janitor,
        _ => return,
    };
    let descriptor = arguments.next().and_then(|text| text.to_str()?.parse().ok());
    let Some(socket) = descriptor.and_then(sys::adopt_descriptor) else { return };
    std::process::exit(i32::from(stage(socket.into()).is_err()));
}

/// Starts a helper. It reads the end of its socket when this process dies, however that happens.
pub(crate) fn start(name: &str, configure: impl FnOnce(&mut Command)) -> io::Result<(Child, UnixStream)> {
    let (ours, theirs) = UnixStream::pair()?;
    let mut command = Command::new("/proc/self/exe");
    command.arg0(name).arg(theirs.as_raw_fd().to_string());
    sys::pass_descriptor(&mut command, theirs.as_raw_fd());
    configure(&mut command);
    Ok((command.spawn()?, ours))
}
