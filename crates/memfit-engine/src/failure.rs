//! Why a question has no answer.

use memfit_launch::limit::RunError;
use memfit_launch::{Cause, Error, Run};
use memfit_protocol::{Caveat, HUB_FAILED, JOB_SWALLOWS_ERRORS, Line, Package, Ranks};
use serde::Serialize;

use crate::explain::Subject;
use crate::fit::Report;
use crate::trial_row::TrialRow;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fault {
    BadInput,
    JobFailed,
    NoAnswer,
    /// By this signal.
    Interrupted(i32),
}

#[derive(Clone, Debug, Serialize)]
pub struct ErrorReport {
    pub code: String,
    pub message: String,
    /// The end of what the job printed, when it was the job that failed.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub output: Option<String>,
    /// Where the job stood, when the user or the clock ended the wait.
    #[serde(flatten)]
    pub stood: Option<Line>,
}

impl ErrorReport {
    /// The job's own error if it printed one, and otherwise the message.
    pub fn last_words(&self) -> &str {
        self.output.as_deref().and_then(memfit_launch::last_error).unwrap_or(&self.message)
    }
}

/// The answer so far, when the user or the clock ends the wait.
#[derive(Debug)]
pub enum Known {
    Fit(Report),
    Explained(Subject),
}

#[derive(Debug)]
pub struct Failure {
    pub fault: Fault,
    pub error: Box<ErrorReport>,
    /// What was known of the job when it failed.
    pub caveats: Vec<Caveat>,
    /// Those that a search had finished, when the user or the clock ended it.
    pub trials: Option<Box<[TrialRow]>>,
    pub known: Option<Box<Known>>,
    /// The run that was waited for, as far as it came.
    pub(crate) unfinished: Option<Box<Run>>,
    /// Set when there can be an answer after all, if the job is run again with this in mind.
    pub(crate) surprise: Option<Surprise>,
}

#[derive(Clone, Copy, Debug)]
pub(crate) enum Surprise {
    Ranks(Ranks),
    Server,
    Lacks(Package),
}

impl Failure {
    pub fn new(fault: Fault, code: &str, message: impl Into<String>) -> Self {
        let message = memfit_secrets::hide(&message.into());
        let error = ErrorReport { code: code.to_owned(), message, output: None, stood: None };
        Self {
            fault,
            error: Box::new(error),
            caveats: Vec::new(),
            trials: None,
            known: None,
            unfinished: None,
            surprise: None,
        }
    }

    pub fn bad_input(code: &str, message: impl Into<String>) -> Self {
        Self::new(Fault::BadInput, code, message)
    }

    pub fn usage(message: impl Into<String>) -> Self {
        Self::bad_input("usage", message)
    }

    pub(crate) fn is_giving_up(&self) -> bool {
        matches!(self.fault, Fault::Interrupted(_)) || self.error.code == "timeout"
    }

    /// Only a failure that ends the wait has an answer beside it.
    pub(crate) fn knowing(mut self, known: Known) -> Self {
        self.known = self.is_giving_up().then(|| Box::new(known));
        self
    }

    /// `circumstance` goes after "the job failed", and `advice` at the end.
    pub(crate) fn of_job(failure: memfit_launch::Failure, circumstance: &str, advice: &str) -> Self {
        let next_step = match failure.cause {
            Some(Cause::DryRun(code, message)) if failure.limit.is_none() => {
                return Self::new(Fault::NoAnswer, code, message).with_output(failure.output);
            }
            Some(Cause::Job(step)) => Some(step),
            _ => None,
        };
        let wants_more_cards = ["invalid device ordinal", "But your machine only has"];
        let past_limit =
            failure.limit.map(|limit| format!("it goes past {}, so lower its batch", limit.name));
        let advice = match past_limit.as_ref().or(next_step.as_ref()) {
            Some(hint) => hint,
            None if wants_more_cards.iter().any(|words| failure.output.contains(words)) => {
                "it asks for more cards than the null GPU has, which --gpu-count sets"
            }
            None => advice,
        };
        let separator = if advice.is_empty() { "" } else { "; " };
        let message = format!(
            "the job failed{circumstance} with {}, and not for lack of memory{separator}{advice}",
            failure.how
        );
        Self::new(Fault::JobFailed, "job-failed", message).with_output(failure.output)
    }

    fn with_output(mut self, output: String) -> Self {
        self.error.output = Some(output);
        self
    }
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        use memfit_sandbox::Error::{CannotExecute, CommandNotFound, DiskFull, NoProtection, OpenNetwork};
        let (fault, code) = match &error {
            Error::Refused { code, .. } if code == JOB_SWALLOWS_ERRORS => (Fault::JobFailed, code.as_str()),
            Error::Refused { code, .. } if code == HUB_FAILED => (Fault::NoAnswer, code.as_str()),
            Error::Refused { code, .. } => (Fault::BadInput, code.as_str()),
            Error::NoTorch => (Fault::BadInput, "no-pytorch"),
            Error::Ranks(_) => (Fault::NoAnswer, "ranks"),
            Error::Server => (Fault::NoAnswer, "server"),
            Error::Lacks(_) => (Fault::NoAnswer, "stand-in-incomplete"),
            Error::NoCuda => (Fault::BadInput, "no-cuda"),
            Error::Sandbox(CommandNotFound(_) | CannotExecute { .. }) => {
                (Fault::BadInput, "command-not-found")
            }
            Error::Sandbox(NoProtection(_)) => (Fault::NoAnswer, "no-protection"),
            Error::Sandbox(OpenNetwork) => (Fault::NoAnswer, "open-network"),
            Error::Sandbox(DiskFull(_)) => (Fault::NoAnswer, "disk-full"),
            Error::Scratch(cause) if memfit_sandbox::is_out_of_space(cause) => (Fault::NoAnswer, "disk-full"),
            Error::Sandbox(_) | Error::Scratch(_) => (Fault::NoAnswer, "launch-failed"),
            Error::MissingFunction(_) => (Fault::NoAnswer, "missing-function"),
            Error::Timeout(..) => (Fault::NoAnswer, "timeout"),
            Error::Incomplete(_) | Error::Protocol(_) => (Fault::NoAnswer, "broken-installation"),
            Error::Interrupted(signal, _) => (Fault::Interrupted(*signal), "interrupted"),
        };
        let mut failure = Self::new(fault, code, error.to_string());
        failure.surprise = match error {
            Error::Ranks(ranks) => Some(Surprise::Ranks(ranks)),
            Error::Server => Some(Surprise::Server),
            Error::Lacks(package) => Some(Surprise::Lacks(package)),
            _ => None,
        };
        if let Error::Timeout(_, known) | Error::Interrupted(_, known) = error {
            if let Some(Line { file, line }) = &known.stood {
                failure.error.message = format!("{}. The job stood at {file}:{line}", failure.error.message);
            }
            (failure.error.stood, failure.unfinished) = (known.stood, known.run);
        }
        failure
    }
}

impl From<RunError> for Failure {
    fn from(error: RunError) -> Self {
        let fault = match error {
            RunError::Interrupted(signal) => Fault::Interrupted(signal),
            _ if error.is_bad_usage() => Fault::BadInput,
            _ => Fault::NoAnswer,
        };
        Self::new(fault, error.code(), error.to_string())
    }
}
