//! `memfit run`: the job for real, within a limit, with its input, output, signals and exit code passed through.

mod admission;
mod outcome;

use std::ffi::OsString;
use std::os::unix::process::ExitStatusExt;
use std::path::PathBuf;
use std::process::ExitStatus;
use std::time::{Duration, Instant};

use memfit_device::{Limit, parse_size};
use memfit_launch::Environment;
use memfit_launch::limit::{Booking, HeldSignals, Job, Request, RunError};
use memfit_trace::Caveat;

use crate::failure::{Exit, Failure};
use crate::pool::PoolArguments;
use outcome::{Outcome, ReportFile};

/// The job is looked at after a tenth of its age, within these bounds.
const SHORTEST_WATCH: Duration = Duration::from_millis(100);
const LONGEST_WATCH: Duration = Duration::from_secs(1);
/// For helpers that end with the job, and for daemons that have yet to load the limit and keep the share.
const ORPHANS_GRACE: Duration = Duration::from_millis(200);

#[derive(clap::Args)]
#[command(after_help = "Limits are cooperative: they stop mistakes, and are no security boundary.\n\n\
                        Example:\n  memfit run --limit 1GiB -- python serve.py")]
pub struct Arguments {
    /// The job's share of each card, for all its processes together, such as 2GiB or 25%
    #[arg(long, value_name = "SIZE|PERCENT", allow_hyphen_values = true)]
    limit: Option<Limit>,
    /// What each process's CUDA context takes of the limit [default: the card's estimate]
    #[arg(long, value_name = "SIZE", value_parser = parse_size, allow_hyphen_values = true)]
    overhead: Option<u64>,
    /// If other jobs have booked the card, wait for room and do not fail
    #[arg(long, requires = "limit")]
    wait: bool,
    /// Write the report to this file as JSON, on failure too
    #[arg(long, value_name = "FILE")]
    report: Option<PathBuf>,
    /// The job, as you would start it
    #[arg(value_name = "COMMAND", trailing_var_arg = true)]
    command: Vec<OsString>,
    #[command(flatten)]
    pool: PoolArguments,
}

pub fn run(arguments: &Arguments) -> Result<Exit, Failure> {
    let file = arguments.report.as_deref().map(ReportFile::create).transpose()?;
    let signals = HeldSignals::hold();
    let mut outcome = Outcome::default();
    let mut result = run_job(arguments, &signals, &mut outcome);
    outcome.print();
    if let Some(file) = file {
        outcome.report.error = result.as_ref().err().map(|failure| failure.error.clone());
        let written = file.write(&outcome);
        result = result.and_then(|exit| written.map(|()| exit));
    }
    if let Ok(Exit::Signal(signal)) | Err(Failure { exit: Exit::Signal(signal), .. }) = result {
        signals.release(signal);
    }
    result
}

fn run_job(arguments: &Arguments, signals: &HeldSignals, outcome: &mut Outcome) -> Result<Exit, Failure> {
    if arguments.command.is_empty() {
        return Err(RunError::NoCommand.into());
    }
    let mut environment = Environment::inherited();
    let pooled = arguments.pool.prepare(&arguments.command, &mut environment)?;
    let mut booking = book(arguments, &mut environment, &mut outcome.caveats)?;
    if let Some(booking) = &mut booking {
        admission::admit(booking, arguments.wait, signals)?;
    }

    let mut job = Job::start(&arguments.command, &environment, signals)?;
    let (status, bypasser) = supervise(&mut job, booking.as_mut());
    (outcome.report.exit_code, outcome.report.signal) = (status.code(), status.signal());
    // First, since it ends the child that guards its scratch folder, which would be taken for an orphan.
    let pool = pooled.finish();
    if let Some(booking) = booking {
        job.wait_for_orphans(ORPHANS_GRACE);
        outcome.add_cards(booking, arguments.overhead.is_none());
    }
    outcome.report.host = Some(pool.host);
    outcome.caveats.extend(pool.caveats);

    if let Some(failure) = bypasser.map(|process| RunError::Bypassed(process).into()).or(pool.failure) {
        return Err(failure);
    }
    let code = if status.success() && pool.fails_for_leak { 1 } else { status.code().unwrap_or(1) };
    Ok(status.signal().map_or(Exit::JobsCode(code as u8), Exit::Signal))
}

/// Without `--limit` the job's use is counted where that is possible, and it runs either way.
fn book(
    arguments: &Arguments,
    environment: &mut Environment,
    caveats: &mut Vec<Caveat>,
) -> Result<Option<Booking>, RunError> {
    let request = Request { limit: arguments.limit, overhead_bytes: arguments.overhead };
    match Booking::open(request, &arguments.command, environment) {
        Ok(booking) => Ok(Some(booking)),
        Err(error) if arguments.limit.is_some() => Err(error),
        Err(RunError::NoCard(_) | RunError::Nested) => Ok(None),
        Err(error) => {
            let reason = if let RunError::CannotAttach(reason) = error { reason } else { error.to_string() };
            caveats
                .push(Caveat::new("not-counted", format!("The job's GPU memory was not counted: {reason}.")));
            Ok(None)
        }
    }
}

/// Waits for the job's end. Also gives the process for which it was ended, if one got round the limit.
fn supervise(job: &mut Job, mut booking: Option<&mut Booking>) -> (ExitStatus, Option<u32>) {
    let (started, mut bypasser) = (Instant::now(), None);
    loop {
        if let Some(status) = job.wait((started.elapsed() / 10).clamp(SHORTEST_WATCH, LONGEST_WATCH)) {
            return (status, bypasser);
        }
        if let Some(process) = booking.as_mut().and_then(|booking| booking.watch()) {
            job.kill_with(process);
            bypasser = Some(process);
        }
    }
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
