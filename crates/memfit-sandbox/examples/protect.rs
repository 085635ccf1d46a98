//! Runs a command under a dry run's protection, with no null GPU: `protect COMMAND...`.

use std::path::Path;
use std::process::ExitCode;

use memfit_sandbox::{Error, JobSpec, Policy, Sandbox, Scratch, Streams};

fn main() -> Result<ExitCode, Error> {
    memfit_sandbox::run_stage_if_requested();
    let sandbox = Sandbox::new(&Scratch::create()?, Policy::default(), Path::new(""))?;
    let mut job = sandbox.spawn(JobSpec {
        command: std::env::args_os().skip(1).collect(),
        environment: std::env::vars_os().collect(),
        streams: Streams::Inherit,
    })?;
    let code = job.wait(None)?.and_then(|status| status.code());
    Ok(code.map_or(ExitCode::FAILURE, |code| ExitCode::from(code as u8)))
}
