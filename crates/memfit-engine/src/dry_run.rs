//! The whole job on the null GPU, with its output and exit code passed through.

use std::process::ExitStatus;

use memfit_device::Size;
use memfit_launch::{Cause, DryRun, Ending, Failure as Failed};
use memfit_protocol::{SEARCHED, Serving, caveat};

use crate::failure::Failure;
use crate::job::Job;
use crate::off_card::OffCardUse;
use crate::progress::Progress;

/// Standard output is the job's, so what there is to say of the run goes to `progress` as notes.
pub fn dry_run(job: &Job, progress: &dyn Progress) -> Result<ExitStatus, Failure> {
    job.attempt(progress, |attempt| {
        let card = attempt.choose(&job.card)?;
        let budget = card.budget(1.0)?;
        let mut caveats = Vec::new();
        let ended = memfit_launch::dry_run(&attempt.session(&card.null_card(budget))?, &mut caveats);
        let DryRun { status, mut run } = ended.map_err(|error| Failure { caveats, ..error.into() })?;
        if run.used_cuda {
            progress.note(&format!(
                "dry run on {}: peak {} allocated and {} reserved, of {} usable",
                card.card.name,
                Size(run.peaks.peak_allocated_bytes),
                Size(run.peaks.peak_reserved_bytes),
                Size(budget.with_more_overhead(run.nccl_bytes).bytes())
            ));
            let off_card = OffCardUse::with_caveats(&mut run, &card, budget);
            if let Some(bytes) = off_card.host_peak_bytes {
                let excess =
                    off_card.host_excess().map(|excess| format!(", {} more than there is", Size(excess)));
                progress.note(&format!(
                    "a real run would hold about {} of the host's RAM{}",
                    Size(bytes),
                    excess.unwrap_or_default()
                ));
            }
            if let Some(Serving { kv_cache_bytes: Some(bytes), kv_cache_tokens: Some(tokens), .. }) =
                run.serving
            {
                progress.note(&format!("vLLM's KV cache: {}, for {tokens} tokens", Size(bytes)));
            }
            run.caveats.extend(card.caveat_on_strays(&run, &run));
            for caveat in attempt.conclude([card.caveats, run.caveats].concat()) {
                // Every dry run estimates the overhead, and saying so each time would bury the job's output.
                if caveat.code != caveat::OVERHEAD_ESTIMATED && !attempt.warnings.contains(&caveat) {
                    progress.note(&caveat.message);
                }
            }
        } else if status.success() {
            progress.note("the job never used CUDA");
        }
        if let Ending::Failed(Failed { cause: Some(Cause::Job(words) | Cause::DryRun(_, words)), .. }) =
            &run.ending
        {
            progress.note(words);
        }
        if attempt.command.placeholders() > 0 && !status.success() {
            progress.note(&format!(
                "dry-run leaves {{{SEARCHED}}} as it is; put a number there, or search with `memfit fit`"
            ));
        }
        Ok(status)
    })
}
