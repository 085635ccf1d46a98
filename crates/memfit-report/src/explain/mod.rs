//! The answer of `memfit explain`: as text, as JSON and as a page.

mod page;
mod terminal;
mod words;

use std::borrow::Cow;

use memfit_analysis::explain::{Comparison, Explanation};
use memfit_error_log::Diagnosis;
use memfit_protocol::{Caveat, Judgement, Verdict, caveat};
use serde::Serialize;

pub use page::PAGE_MARKER;
pub use terminal::top;
pub(crate) use words::place;

use crate::{judged_to_json, to_json};

/// The explanation of a job, a snapshot or a saved trace.
#[derive(Clone, Copy, Debug)]
pub struct Report<'a> {
    /// The file that was read. It is empty for a command.
    pub source: &'a str,
    pub explanation: &'a Explanation,
    pub against: Option<Against<'a>>,
}

/// The baseline's file, and what changed since.
#[derive(Clone, Copy, Debug)]
pub struct Against<'a> {
    pub source: &'a str,
    pub comparison: &'a Comparison,
}

impl Report<'_> {
    pub fn text(&self) -> String {
        terminal::report(self)
    }

    pub fn json(&self) -> String {
        #[derive(Serialize)]
        struct Keys<'a> {
            #[serde(flatten)]
            explanation: &'a Explanation,
            #[serde(skip_serializing_if = "Option::is_none")]
            comparison: Option<&'a Comparison>,
            /// Null where there is no card to fit.
            fits: Option<bool>,
            verdict: Option<Verdict>,
            provisional: bool,
            reasons: &'a [String],
            caveats: &'a [Caveat],
        }
        let Judgement { fits, verdict, provisional, reasons, .. } = &self.explanation.judge();
        let mut explanation = Cow::Borrowed(self.explanation);
        if matches!(verdict, Verdict::CannotRun | Verdict::Offloaded) {
            explanation
                .to_mut()
                .devices
                .iter_mut()
                .for_each(|device| device.fits = device.fits.and(Some(false)));
        }
        let has_card = explanation.card.is_some();
        judged_to_json(&Keys {
            explanation: &explanation,
            comparison: self.against.map(|against| against.comparison),
            fits: has_card.then_some(*fits),
            verdict: has_card.then_some(*verdict),
            provisional: *provisional,
            reasons,
            caveats: &explanation.caveats,
        })
    }

    pub fn html(&self) -> String {
        page::report(self)
    }
}

/// The diagnosis of an error log.
#[derive(Clone, Copy, Debug)]
pub struct LogReport<'a> {
    pub source: &'a str,
    pub diagnosis: &'a Diagnosis,
}

impl LogReport<'_> {
    pub fn text(&self) -> String {
        terminal::log(self)
    }

    /// `devices` and `findings` are there and empty, so that one reader serves every input.
    pub fn json(&self) -> String {
        #[derive(Serialize)]
        struct Keys<'a> {
            out_of_memory: &'a Diagnosis,
            devices: [(); 0],
            findings: [(); 0],
        }
        to_json(&Keys { out_of_memory: self.diagnosis, devices: [], findings: [] }, &self.caveats())
    }

    pub fn html(&self) -> String {
        page::log(self)
    }

    fn caveats(&self) -> Vec<Caveat> {
        let count = self.diagnosis.messages;
        Vec::from_iter((count > 1).then(|| caveat::several_messages(count)))
    }
}
