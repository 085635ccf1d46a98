//! Everything that memfit itself prints: answers to standard output, and the rest to standard error.

use std::fmt::Display;
use std::io::{Write, stderr, stdout};
use std::time::Duration;

use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use memfit_report::{text, to_json};
use memfit_trace::Caveat;
use serde::Serialize;

use crate::failure::Failure;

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

    // Write errors are ignored throughout: a reader that closed its pipe, as `head` does, has had enough.
    pub fn answer(self, report: &(impl Serialize + Display), caveats: &[Caveat]) {
        let _ = if self.json {
            writeln!(stdout(), "{}", to_json(report, caveats))
        } else {
            write!(stdout(), "{report}{}", text::caveats(caveats))
        };
    }

    pub fn failure(self, failure: &Failure) {
        if let Some(output) = failure.error.output.as_deref().filter(|output| !output.is_empty()) {
            let _ = writeln!(stderr(), "{}\n", text::printable(output));
        }
        note(&failure.error.message);
        if self.json {
            let _ = writeln!(stdout(), "{}", to_json(&serde_json::json!({"error": failure.error}), &[]));
        }
    }
}

pub fn print(text: &str) {
    let _ = write!(stdout(), "{text}");
}

pub fn note(message: &str) {
    let _ = writeln!(stderr(), "memfit: {}", text::printable(message));
}

/// A line that shows on a terminal only, and is cleared when dropped.
pub fn spinner() -> ProgressBar {
    let style = ProgressStyle::with_template("{spinner} {prefix}{wide_msg} {elapsed}");
    let spinner = ProgressBar::new_spinner()
        .with_style(style.unwrap_or_else(|_| ProgressStyle::default_spinner()))
        .with_finish(ProgressFinish::AndClear);
    spinner.enable_steady_tick(Duration::from_millis(120));
    spinner
}
