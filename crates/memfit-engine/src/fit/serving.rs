//! A server that sizes its own cache: whether it starts, and the longest context with which it does.

use memfit_analysis::search::Candidates;
use memfit_launch::{Ending, Reach, Run};
use memfit_protocol::{OutOfMemory, caveat};

use super::fitting::{Answer, Fitting};
use super::report::{Limit, Verdict};
use crate::failure::Failure;

/// Every model takes this many tokens, and the server then says how many more its cache holds.
const FIRST_CONTEXT: u64 = 256;
/// A longer context takes a little memory itself, so the server's estimate moves.
const MOST_RAISES: u32 = 2;
/// One that is less than this share longer is not worth another start of the server.
const WORTH_RAISING: f64 = 1.01;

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

    fn longest_context(
        &mut self,
        candidates: Candidates,
        mut tried: u64,
        mut run: Run,
    ) -> Result<Answer, Failure> {
        let (mut best, mut refused, mut raises) = (None::<(u64, Run)>, u64::MAX, 0);
        loop {
            let said = run.serving.and_then(|serving| serving.longest_context_tokens);
            let fitted = best.as_ref().map_or(0, |(context, _)| *context);
            let wanted = if run.fitted() {
                raises += 1;
                said.filter(|said| raises <= MOST_RAISES && *said as f64 > tried as f64 * WORTH_RAISING)
            } else {
                refused = tried;
                // With no estimate, it ran out before it came to its cache, which a long context can cause.
                Some(said.filter(|said| *said < tried).unwrap_or(tried.midpoint(fitted))).filter(|wanted| {
                    fitted == 0 && said.is_some()
                        || *wanted as f64 > fitted.max(FIRST_CONTEXT) as f64 * WORTH_RAISING
                })
            };
            let floor = if run.fitted() { tried } else { fitted };
            let next = wanted.map(|wanted| candidates.nearest(wanted.min(refused - 1)));
            let next = next.filter(|next| floor < *next && *next < refused);
            if run.fitted() || best.is_none() && next.is_none() {
                best = Some((tried, run));
            }
            let Some(next) = next else { break };
            (tried, run) = (next, self.start_server(Some(next))?);
        }
        let (context, run) = best.unwrap_or_default();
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
            let unlimited = self.0.trials.run(context, &self.0.card.unlimited(self.0.budget))?;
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
        answer.report.shortfall_bytes = Some(shortfall.max(super::fitting::SMALLEST_SHORTFALL));
        Ok(answer)
    }
}
