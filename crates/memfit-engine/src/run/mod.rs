//! The job for real, within a limit, with its input, output, signals and exit code passed through.

mod admission;
mod pool;
mod report;

use std::ffi::OsString;
use std::os::unix::process::ExitStatusExt;
use std::process::ExitStatus;
use std::time::{Duration, Instant};

use memfit_launch::Environment;
use memfit_launch::limit::{self, Booking, HeldSignals, Job, RunError};
use memfit_protocol::{Caveat, caveat};

use crate::failure::Failure;
use crate::progress::Progress;
use crate::top::JobRow;
pub use pool::PoolRequest;
pub use report::*;

/// The job is looked at after a tenth of its age, within these bounds.
const SHORTEST_WATCH: Duration = Duration::from_millis(100);
const LONGEST_WATCH: Duration = Duration::from_secs(1);
/// For helpers that end with the job, and for daemons that have yet to load the limit and keep the share.
const ORPHANS_GRACE: Duration = Duration::from_millis(200);

pub struct Request<'a> {
    pub command: &'a [OsString],
    pub share: limit::Request,
    /// If other jobs have booked the card, wait for room.
    pub wait: bool,
    /// Lays those jobs out for a message.
    pub table: fn(&[JobRow]) -> String,
    pub pool: PoolRequest,
}

#[derive(Default)]
pub struct Outcome {
    pub report: RunReport,
    pub caveats: Vec<Caveat>,
}

/// There is a report on failure too.
pub fn run(
    request: &Request,
    signals: &HeldSignals,
    progress: &dyn Progress,
) -> (Outcome, Result<ExitStatus, Failure>) {
    let mut outcome = Outcome::default();
    let result = run_job(request, signals, progress, &mut outcome);
    outcome.report.error = result.as_ref().err().map(|failure| (*failure.error).clone());
    (Outcome { caveats: caveat::merge(outcome.caveats), ..outcome }, result)
}

fn run_job(
    request: &Request,
    signals: &HeldSignals,
    progress: &dyn Progress,
    outcome: &mut Outcome,
) -> Result<ExitStatus, Failure> {
    if request.command.is_empty() {
        return Err(RunError::NoCommand.into());
    }
    let mut environment = Environment::inherited();
    let pooled = request.pool.prepare(request.command, &mut environment, progress)?;
    let mut booking = book(request, &mut environment, &mut outcome.caveats)?;
    if let Some(booking) = &mut booking {
        admission::admit(booking, request.wait, request.table, signals, progress)?;
    }

    let mut job = Job::start(request.command, &environment, signals)?;
    let (status, bypasser) = supervise(&mut job, booking.as_mut());
    (outcome.report.exit_code, outcome.report.signal) = (status.code(), status.signal());
    // First, since it ends the child that guards its scratch folder, which would be taken for an orphan.
    let pool = pooled.finish();
    if let Some(booking) = booking {
        job.wait_for_orphans(ORPHANS_GRACE);
        add_cards(outcome, booking, request.share.overhead_bytes.is_none());
    }
    let fails_for_leak = status.success() && request.pool.fail_on_leak && pool.host.leaked_bytes() > 0;
    outcome.report.host = Some(pool.host);
    outcome.caveats.extend(pool.caveats);
    match bypasser.map(|process| RunError::Bypassed(process).into()).or(pool.failure) {
        Some(failure) => Err(failure),
        // A wait status has the exit code in its second byte.
        None => Ok(if fails_for_leak { ExitStatus::from_raw(1 << 8) } else { status }),
    }
}

/// Gives the job's share back, and keeps what it did with it.
fn add_cards(Outcome { report, caveats }: &mut Outcome, booking: Booking, is_overhead_estimated: bool) {
    let usage = booking.usage();
    for (share, usage) in booking.cards.iter().zip(usage.iter().flatten()) {
        let device = DeviceUse {
            device: share.card.index,
            name: share.card.card.name.clone(),
            uuid: share.card.uuid.clone(),
            limit_bytes: share.terms.limit_bytes,
            overhead_bytes: share.terms.overhead_bytes,
            peak_bytes: usage.peak_bytes,
            refusals: usage.refusals,
        };
        report.devices.extend((share.is_visible() || device.was_used()).then_some(device));
    }
    let is_limited = booking.cards.iter().any(|share| share.terms.limit_bytes.is_some());
    let was_used = report.devices.iter().any(DeviceUse::was_used);
    let lives_on = booking.close();
    caveats.extend(usage.is_none().then(caveat::accounts_lost));
    caveats.extend(lives_on.then(caveat::still_running));
    caveats.extend((is_limited && !was_used && !lives_on && usage.is_some()).then(caveat::limit_unused));
    caveats.extend((was_used && is_overhead_estimated).then(caveat::context_estimated));
}

/// Without `--limit` the job's use is counted where that is possible, and it runs either way.
fn book(
    request: &Request,
    environment: &mut Environment,
    caveats: &mut Vec<Caveat>,
) -> Result<Option<Booking>, RunError> {
    match Booking::open(request.share, request.command, environment) {
        Ok(booking) => Ok(Some(booking)),
        Err(error) if request.share.limit.is_some() => Err(error),
        Err(RunError::NoCard(_) | RunError::Nested) => Ok(None),
        Err(error) => {
            let reason = if let RunError::CannotAttach(reason) = error { reason } else { error.to_string() };
            caveats.push(caveat::not_counted(reason));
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
