//! A server that sizes its own cache: whether it starts, and the longest context with which it does.

use memfit_analysis::search::{Candidates, Outcome};
use memfit_launch::{Ending, Run};
use memfit_protocol::{OutOfMemory, Reach, caveat};

use super::fitting::{Answer, Fitting};
use super::report::{Limit, Verdict};
use crate::failure::Failure;

/// Every model takes this many tokens, and the server then says how many more its cache holds.
const FIRST_CONTEXT: u64 = 256;

impl Fitting<'_> {
    /// `None` if the size to search for is not the server's context.
    pub(super) fn serve(&mut self) -> Result<Option<Answer>, Failure> {
        let Some(candidates) = self.0.question.candidates else {
            let run = self.start_server(None)?;
            return self.conclude(None, run).map(Some);
        };
        let first = candidates.nearest(FIRST_CONTEXT);
        let run = self.start_server(Some(first))?;
        if run.serving.is_some_and(|serving| serving.context_tokens != first) {
            self.0.rows.clear();
            self.0.runs.clear();
            return Ok(None);
        }
        self.longest_context(candidates, first, run).map(Some)
    }

    fn start_server(&mut self, context: Option<u64>) -> Result<Run, Failure> {
        let run = self.0.trial(context, Reach::Whole)?;
        match run.ending {
            Ending::Failed(failure) => Err(Failure::of_job(failure, "", "")),
            _ => Ok(run),
        }
    }

    fn longest_context(&mut self, candidates: Candidates, first: u64, run: Run) -> Result<Answer, Failure> {
        // A shorter context is tried only if the server says that it would start with one.
        let said = run.serving.and_then(|serving| serving.longest_context_tokens);
        let least = said.map_or(first, |said| candidates.nearest(said).min(first));
        let mut driver =
            self.0.driver(Candidates::new(least, candidates.max(), candidates.step()).unwrap_or(candidates));
        driver.bisect();
        self.0.tell(&mut driver, first, run);
        if driver.search(&mut self.0)? == Outcome::Failed {
            return Err(self.job_failed(driver.refused, driver.best.map(|best| best.size)));
        }
        let (context, run) =
            driver.best.or(driver.bound).map(|tried| (tried.size, tried.run)).unwrap_or_default();
        let limit = match run.serving.and_then(|serving| serving.model_context_tokens) {
            Some(most) if candidates.nearest(most) <= context => Limit::Model,
            _ if context == candidates.max() => Limit::Max,
            _ => Limit::Memory,
        };
        let mut answer = self.conclude(Some(context), run)?;
        answer.report.limited_by = answer.report.has_room().then_some(limit);
        answer.report.searched_context = true;
        Ok(answer)
    }

    fn conclude(&mut self, context: Option<u64>, mut run: Run) -> Result<Answer, Failure> {
        let Ending::OutOfMemory(OutOfMemory { requested_bytes, phase, .. }) = run.ending.clone() else {
            return Ok(self.answer(Verdict::Fits, context, run));
        };
        let mut shortfall = requested_bytes.unwrap_or(0);
        if run.serving.is_none() {
            self.0.say("measuring the shortfall");
            let unlimited = self.0.with_no_limit(context, Reach::Whole);
            let unlimited = self.0.trials.run(&unlimited)?;
            if unlimited.serving.is_some() {
                run = unlimited;
                shortfall = run
                    .peaks
                    .peak_reserved_bytes
                    .saturating_sub(self.0.budget_of(&run).bytes())
                    .max(shortfall);
                // It sized its cache by a card that was over full.
                run.serving = run.serving.map(memfit_protocol::Serving::without_cache);
            }
            run.caveats.push(caveat::shortfall_without_cache());
        }
        let mut answer = self.answer(Verdict::TooLarge, None, run);
        (answer.report.refused, answer.report.peak_at) = ((context, phase), None);
        answer.report.shortfall_bytes = Some(answer.report.short_of(answer.report.budget_bytes + shortfall));
        Ok(answer)
    }
}
