//! Runs a job to its end on the null GPU, with its input, output and signals passed through.

use std::process::ExitStatus;

use memfit_protocol::{Caveat, Settings};
use memfit_sandbox::{JobSpec, Streams};

use crate::session::{POLL, Session};
use crate::{Error, Run};

pub struct DryRun {
    pub status: ExitStatus,
    pub run: Run,
}

/// `caveats` are those of the run, however it ends.
pub fn dry_run(session: &Session, caveats: &mut Vec<Caveat>) -> Result<DryRun, Error> {
    let card = session.new_card()?;
    let settings = Settings { null_gpu: true, notes_folder: session.notes_folder(), ..Settings::default() };
    let mut folder = session.new_run(settings, &card)?;
    let environment = session.environment(&folder, Some(&card), session.rank).0;
    let values = session.command.values(None);
    let (command, replacements) =
        (session.command.words(&values), folder.replacements(&session.command, &values)?);
    let mut job =
        session.sandbox.spawn(JobSpec { command, environment, replacements, streams: Streams::Inherit })?;
    let status = loop {
        let status = job.wait(Some(POLL))?;
        folder.read_new_records()?;
        if status.is_some() || folder.was_stopped() {
            break status;
        }
        session.check_time()?;
        if let Some(caught) = session.pending_signal().filter(|caught| !caught.from_terminal) {
            job.signal(caught.signal);
        }
    };
    drop(job);
    *caveats = folder.caveats_so_far(&card);
    // Only a refusal stops a dry run, and `gather` turns that into an error.
    let run = Run::gather(session, &folder, status, &card.observe()?)?;
    Ok(DryRun { status: status.unwrap_or_default(), run })
}
