//! Runs a job so that it harms nothing: its writes go to a private view of the files, its network
//! is closed, and no process or scratch file outlives it. `docs/protection.md` describes how.
//!
//! The launcher starts one supervisor per job by executing its own binary again. The supervisor
//! forks the command, which confines itself before it executes.

mod confine;
mod downloads;
mod environment;
mod error;
mod failure;
mod job;
mod network;
mod overlay;
mod protocol;
mod redirect;
mod sandbox;
mod scratch;
mod snapshot;
mod stage;
mod supervisor;
mod sys;
mod terminal;
mod tree;
mod write_rules;

pub use error::{Error, is_out_of_space};
pub use job::{Job, JobSpec, Streams};
pub use protocol::Policy;
pub use sandbox::Sandbox;
pub use scratch::Scratch;

/// Becomes a helper process and exits, if this process was started as one. Call it first in `main`.
pub fn run_stage_if_requested() {
    let mut arguments = std::env::args_os();
    let helper = match arguments.next() {
        Some(name) if name == stage::SUPERVISOR => supervisor::run,
        Some(name) if name == stage::JANITOR => scratch::run_janitor,
        _ => return,
    };
    let descriptor = arguments.next().and_then(|text| text.to_str()?.parse().ok());
    let Some(socket) = descriptor.and_then(sys::adopt_descriptor) else { return };
    std::process::exit(i32::from(helper(socket.into()).is_err()));
}
