//! `memfit run`: the job for real, within a limit, with its input, output, signals and exit code passed through.

use std::ffi::OsString;
use std::os::unix::process::ExitStatusExt;
use std::time::Duration;

use memfit_launch::Environment;
use memfit_launch::limit::{HeldSignals, Job, RunError};

use crate::failure::{Exit, Failure};

#[derive(clap::Args)]
pub struct Arguments {
    /// The job, as you would start it
    #[arg(value_name = "COMMAND", trailing_var_arg = true)]
    command: Vec<OsString>,
}

pub fn run(arguments: &Arguments) -> Result<Exit, Failure> {
    let signals = HeldSignals::hold();
    let environment = Environment::inherited();
    let mut job = Job::start(&arguments.command, &environment, &signals)?;
    let status = loop {
        if let Some(status) = job.wait(Duration::from_secs(1)) {
            break status;
        }
    };
    status.signal().inspect(|&signal| signals.release(signal));
    Ok(status.signal().map_or(Exit::JobsCode(status.code().unwrap_or(1) as u8), Exit::Signal))
}

impl From<RunError> for Failure {
    fn from(error: RunError) -> Self {
        let exit = match error {
            RunError::Interrupted(signal) => Exit::Signal(signal),
            _ if error.is_bad_usage() => Exit::BadInput,
            _ => Exit::OwnFailure,
        };
        Self::new(exit, error.code(), error.to_string())
    }
}
