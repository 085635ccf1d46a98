//! Runs a job under the recorder, and makes a trace of what it left.

use memfit_analysis::explain::{Explanation, explain};
use memfit_analysis::findings::{evidence_of_wrong_device, framework_pools, worker_copies};
use memfit_analysis::recording;
use memfit_launch::{CardSpec, Ending, Extent, Reach, Run, Steps, Trials};
use memfit_protocol::caveat::Severity;
use memfit_protocol::{Rank, SEARCHED, caveat};
use memfit_trace::{Device, FindingKind, Trace};

use super::{Subject, fixes};
use crate::card::ChosenCard;
use crate::failure::{Failure, Fault};
use crate::job::{Attempt, Job, Progress};
use crate::off_card::OffCardUse;

pub fn record(job: &Job, extent: Extent, progress: &dyn Progress) -> Result<Subject, Failure> {
    job.attempt(progress, |attempt| record_once(attempt, extent))
}

fn record_once(attempt: &mut Attempt, extent: Extent) -> Result<Subject, Failure> {
    if attempt.command.placeholders() > 0 {
        return Err(Failure::usage(format!(
            "explain runs one batch size; put a number in place of {{{SEARCHED}}}"
        )));
    }
    let card = attempt.choose(&attempt.job.card)?;
    if attempt.job.on_cuda_pool {
        return Err(Failure::usage(
            "explain records PyTorch's own allocator; leave out --allocator, and the replay shows what memfit's pool needs",
        ));
    }
    let spec = card.unlimited(card.budget(1.0)?);
    let mut trials = Trials::new(attempt.session(&spec)?, extent, false);
    trials.set_reach(Reach::Whole);
    attempt.progress.step("recording the job");
    let mut run = trials.run_recorded(None, &spec)?;
    if let Ending::Failed(failure) = run.ending {
        return Err(Failure::of_job(failure, "", ""));
    }
    let mut strays = card.caveat_on_strays(&run, &run);
    if let [_, last] = attempt.ranks_to_try()?[..] {
        // The first card is the one that gets what is meant for the others, so only a later rank shows that.
        trials.stand_for(last);
        let last_run = trials.run_recorded(None, &spec)?;
        if last_run.fitted() && last_run.stray.is_some() {
            strays = card.caveat_on_strays(&last_run, &run);
            run = last_run;
        }
    }

    OffCardUse::with_caveats(&mut run, &card, card.budget(1.0)?);
    let command = memfit_secrets::hide_in_command(&attempt.job.command);
    // Where the card has room for them, the finding says more than the caveat.
    let mut caveats = Vec::from_iter(strays.filter(|caveat| caveat.severity == Severity::Fatal));
    if extent.steps != Steps::All && !run.coverage.whole_run {
        caveats.extend((!run.coverage.saw_evaluation).then(caveat::run_saw_no_evaluation));
        caveats.extend(run.shapes_varied.then(caveat::run_shapes_varied));
    }
    caveats.extend(card.caveats.clone());
    if let Some(totals) = explain_totals(&mut trials, &spec, &run, &card)? {
        let caveats = attempt.conclude([totals.caveats, caveats].concat());
        return Ok(Subject::Memory(Box::new(Explanation { command, caveats, ..totals }), None));
    }
    let mut trace = trace_of(&run, &card)?.ok_or_else(|| {
        unusable("the job left no recording; explain needs PyTorch's own allocator, in a Python started without -I, -E or -S")
    })?;
    if let Some(rank) = run.rank {
        trials.stand_for(rank.rank);
    }
    fixes::try_fixes(&mut trace, &run, &mut trials, &spec, attempt.progress)?;
    trace.about.command = command;
    trace.about.caveats = attempt.conclude([trace.about.caveats, caveats].concat());
    Ok(Subject::Memory(Box::new(explain(&trace)), Some(Box::new(trace))))
}

/// `None` unless the pool of TensorFlow or JAX held more than any PyTorch process of the run.
fn explain_totals(
    trials: &mut Trials,
    spec: &CardSpec,
    run: &Run,
    card: &ChosenCard,
) -> Result<Option<Explanation>, Failure> {
    let pool = run.framework_pool()?.filter(|pool| pool.peak_used_bytes >= run.peaks.peak_allocated_bytes);
    let Some(pool) = pool else { return Ok(None) };
    // The pool does not tell scratch from tensors, so the job runs once more with none.
    let plain = if run.smallest_workspace.is_some_and(|bytes| bytes <= pool.peak_used_bytes) {
        trials.run_recorded(None, &CardSpec { workspace_bytes: Some(0), ..spec.clone() })?.framework_pool()?
    } else {
        None
    };
    let totals = framework_pools::explain(
        &pool,
        plain.as_ref().unwrap_or(&pool),
        &card.for_trace(run.nccl_bytes),
        run.fitted(),
    );
    let ran_out = (!run.fitted()).then(|| caveat::framework_ran_out_of_memory(&pool.framework));
    let caveats = ran_out.into_iter().chain(run.caveats.clone()).chain(totals.caveats).collect();
    Ok(Some(Explanation { coverage: Some(run.coverage), caveats, ..totals }))
}

fn unusable(message: impl Into<String>) -> Failure {
    Failure::new(Fault::NoAnswer, "no-recording", message)
}

/// For a run made by [`Trials::run_recorded`]. `None` for a job without PyTorch, which leaves no recording.
pub fn trace_of(run: &Run, card: &ChosenCard) -> Result<Option<Trace>, Failure> {
    let mut trace = match recording::read(&run.folder) {
        Err(recording::Error::Missing(_)) => return Ok(None),
        read => read.map_err(|error| unusable(error.to_string()))?,
    };
    trace.check().map_err(|error| unusable(format!("the job's recording {error}")))?;
    if let Some(Rank { rank, device }) = run.rank {
        trace.evidence.retain(|evidence| evidence.kind != FindingKind::WrongDevice);
        trace.evidence.extend(evidence_of_wrong_device(&trace, rank, Device::Cuda(device)));
        trace.about.notes.push(format!("This is rank {rank}; --rank runs another."));
    }
    let off_card = OffCardUse::of(run, card, card.budget(1.0)?);
    let (copies, host_bytes) = (run.off_card.worker_copies.iter(), off_card.host_peak_bytes.unwrap_or(0));
    trace.evidence.extend(copies.filter_map(|copies| worker_copies(copies, run.off_card.ranks, host_bytes)));
    let about = &mut trace.about;
    (about.host, about.host_memory_bytes) = (off_card.host, off_card.host_memory_bytes);
    about.card = Some(card.for_trace(run.nccl_bytes));
    about.coverage = Some(run.coverage);
    about.peak_at.clone_from(&run.peak_at);
    if run.coverage.skipped_steps > 0 {
        about.notes.push(
            "Skipped steps could need no more than those that ran, and show no activations.".to_owned(),
        );
    }
    about.caveats.extend(run.caveats.iter().cloned());
    if matches!(run.ending, Ending::OutOfMemory(_)) {
        about.caveats.insert(0, caveat::ran_out_of_memory());
    }
    Ok(Some(trace))
}
