//! Everything that memfit itself prints: answers to standard output, and the rest to standard error.

use std::cell::OnceCell;
use std::io::{IsTerminal, Write, stderr, stdout};
use std::time::Duration;

use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use memfit_engine::{Failure, Progress, TrialRow, largest_fit};
use memfit_protocol::caveat::{Caveat, Severity};
use memfit_report::{Text, text, to_json};
use serde::Serialize;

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

    pub fn failure(self, failure: &Failure) {
        if let Some(output) = failure.error.output.as_deref().filter(|output| !output.is_empty()) {
            let _ = writeln!(stderr(), "{}\n", text::printable(output));
        }
        // Before the error, which stays the last line.
        let telling =
            failure.caveats.iter().filter(|it| matches!(it.severity, Severity::Fatal | Severity::Unseen));
        telling.for_each(|caveat| note(&caveat.message));
        note(&failure.error.message);
        if self.json {
            let mut keys = serde_json::json!({"error": failure.error});
            if let Some(trials) = &failure.trials {
                keys["largest_fitted"] = largest_fit(trials).and_then(|trial| trial.batch_size).into();
                keys["trials"] = serde_json::json!(trials);
            }
            let _ = writeln!(stdout(), "{}", to_json(&keys, &failure.caveats));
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

/// Shows the engine's steps on one line, and clears it when dropped. A log gets a line for each trial instead.
#[derive(Default)]
pub struct Terminal(OnceCell<ProgressBar>);

impl Progress for Terminal {
    fn step(&self, what: &str) {
        self.0.get_or_init(spinner).set_message(what.to_owned());
    }

    fn trial_ended(&self, context: &str, trial: &TrialRow) {
        if !stderr().is_terminal() {
            note(&format!("{context}{}", trial.text()));
        }
    }

    fn note(&self, message: &str) {
        self.0.get().map_or_else(|| note(message), |spinner| spinner.suspend(|| note(message)));
    }
}

fn spinner() -> ProgressBar {
    let style = ProgressStyle::with_template("{spinner} {wide_msg} {elapsed}");
    let spinner = ProgressBar::new_spinner()
        .with_style(style.unwrap_or_else(|_| ProgressStyle::default_spinner()))
        .with_finish(ProgressFinish::AndClear);
    spinner.enable_steady_tick(Duration::from_millis(120));
    spinner
}
