//! What an answer's first line says of where the peak is, and of the reasons behind its verdict.

use memfit_protocol::{Judgement, PeakAt};

use crate::explain::place;
use crate::text::thousands;

/// Such as "in the backward pass of step 49 at train.py:21 (epoch 4, once `backbone` is unfrozen)".
pub fn moment(at: &PeakAt) -> String {
    let line = place(at.file.as_deref(), at.line).map_or(String::new(), |line| format!(" at {line}"));
    let step = match (at.step, at.phase.as_str()) {
        (0, _) => String::new(),
        (step, "evaluation") => format!(" after step {}", thousands(step)),
        (step, "the optimizer step") => {
            return format!("in optimizer step {}{line} ({})", thousands(step), at.why);
        }
        (step, _) => format!(" of step {}", thousands(step)),
    };
    format!("in {}{step}{line} ({})", at.phase, at.why)
}

/// Opens the answer for a job that cannot run.
pub fn cannot_run(judgement: &Judgement) -> String {
    let reasons = judgement.reasons.join(", and ");
    let mut letters = reasons.chars();
    let sentence: String = letters.next().into_iter().flat_map(char::to_uppercase).chain(letters).collect();
    format!("{sentence}. So the job cannot run.")
}

/// What could change the answer.
pub fn doubts(judgement: &Judgement) -> Option<String> {
    judgement.provisional.then(|| judgement.reasons.join("; "))
}
