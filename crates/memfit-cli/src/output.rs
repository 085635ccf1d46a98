//! Everything that memfit itself prints: answers to standard output, and the rest to standard error.

use std::io::{IsTerminal, Write, stderr, stdout};

use memfit_engine::{Failure, largest_fit};
use memfit_protocol::caveat::{Caveat, Severity};
use memfit_report::{Text, text, to_json};
use serde::Serialize;
use serde_json::Value;

#[derive(Clone, Copy, clap::Args)]
pub struct Format {
    /// Print one JSON object, on failure too
    #[arg(long)]
    pub json: bool,
}

impl Format {
    /// For failures, which may come before the arguments are parsed.
    pub fn from_raw_arguments() -> Self {
        let mut own = std::env::args_os().take_while(|argument| argument != "--");
        Self { json: own.any(|argument| argument == "--json") }
    }

    pub fn answer(self, report: &(impl Serialize + Text), caveats: &[Caveat]) {
        print(&if self.json { to_json(report, caveats) + "\n" } else { report.text_with(caveats) });
    }

    /// `known` is the answer so far, in this format.
    pub fn failure(self, failure: &Failure, known: Option<&str>) {
        known.filter(|_| !self.json).into_iter().for_each(print);
        if let Some(output) = failure.error.output.as_deref().filter(|output| !output.is_empty()) {
            let _ = writeln!(stderr(), "{}\n", text::printable(output));
        }
        // Before the error, which stays the last line.
        let telling =
            failure.caveats.iter().filter(|it| matches!(it.severity, Severity::Fatal | Severity::Unseen));
        telling.filter(|_| known.is_none()).for_each(|caveat| note(&caveat.message));
        note(&failure.error.message);
        if self.json {
            let mut keys = serde_json::json!({"error": failure.error});
            if let Some(trials) = &failure.trials {
                keys["largest_fitted"] = largest_fit(trials).and_then(|trial| trial.batch_size).into();
                keys["trials"] = serde_json::json!(trials);
            }
            let mut json = to_json(&keys, &failure.caveats);
            if let Some(Value::Object(mut answer)) = known.and_then(|known| serde_json::from_str(known).ok())
            {
                answer.extend(keys.as_object().cloned().unwrap_or_default());
                json = format!("{:#}", Value::Object(answer));
            }
            let _ = writeln!(stdout(), "{json}");
        }
    }
}

/// Write errors are ignored throughout: a reader that closed its pipe, as `head` does, has had enough.
pub fn print(text: &str) {
    let _ = stdout().write_all(text.as_bytes()).and_then(|()| stdout().flush());
}

pub fn note(message: &str) {
    let _ = writeln!(stderr(), "memfit: {}", text::printable(message));
}

/// A line of the job's. In a terminal it first clears the line that shows the engine's steps.
pub fn echo(line: &str) {
    let clear = if stderr().is_terminal() { "\r\x1b[K" } else { "" };
    let _ = writeln!(stderr(), "{clear}{}", text::printable(line));
}
