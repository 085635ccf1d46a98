//! Shows the user who waits what the engine is doing.

use std::collections::HashMap;
use std::io::{IsTerminal, stderr};
use std::sync::{Mutex, OnceLock, PoisonError};
use std::time::{Duration, Instant};

use indicatif::{HumanDuration, ProgressBar, ProgressFinish, ProgressStyle};
use memfit_engine::fit::Judged;
use memfit_engine::{Progress, SoFar, TrialRow};
use memfit_protocol::{Standing, thousands};
use memfit_report::{Text, headline, row_in_words};

use crate::output::note;

const SPINNER: &str = "{spinner} {wide_msg} {elapsed}";
const BAR: &str = "{bar:12} {percent:>3}% {wide_msg}";
const BAR_LENGTH: u64 = 1000;
/// The pace of less than this says little of the time that is left.
const LEAST_WATCHED: Duration = Duration::from_secs(1);

/// One line, which is cleared when this is dropped. A log gets a line for each trial instead.
#[derive(Default)]
pub struct Terminal {
    line: OnceLock<ProgressBar>,
    /// By context: when its trial was first seen under way, and its share by then.
    first_seen: Mutex<HashMap<String, (Instant, f64)>>,
    /// By context: the size that the user has been told.
    told: Mutex<HashMap<String, Option<u64>>>,
}

impl Terminal {
    fn show(&self, template: &str, message: String) -> &ProgressBar {
        let line = self.line.get_or_init(|| {
            let line = ProgressBar::new(BAR_LENGTH).with_finish(ProgressFinish::AndClear);
            line.set_style(ProgressStyle::default_spinner());
            line.enable_steady_tick(Duration::from_millis(120));
            line
        });
        line.set_style(
            ProgressStyle::with_template(template).unwrap_or_else(|_| ProgressStyle::default_spinner()),
        );
        line.set_message(message);
        line
    }

    fn time_left(&self, context: &str, share: f64) -> Option<Duration> {
        let mut first_seen = self.first_seen.lock().unwrap_or_else(PoisonError::into_inner);
        let first = first_seen.entry(context.to_owned()).or_insert((Instant::now(), share));
        if share < first.1 || first.1 == 0.0 {
            *first = (Instant::now(), share);
        }
        let watched = Some(first.0.elapsed()).filter(|watched| *watched >= LEAST_WATCHED)?;
        Duration::try_from_secs_f64(watched.as_secs_f64() * (1.0 - share) / (share - first.1)).ok()
    }
}

impl Progress for Terminal {
    fn step(&self, what: &str) {
        self.show(SPINNER, what.to_owned());
    }

    fn standing(&self, context: &str, Standing { steps, total_steps, share_done, .. }: Standing) {
        let step = match (steps, total_steps) {
            (0, _) => String::new(),
            (_, Some(total)) if total >= steps => {
                format!(", step {} of {}", thousands(steps), thousands(total))
            }
            _ => format!(", step {}", thousands(steps)),
        };
        let left = self.time_left(context, share_done).map(|left| format!(", {} left", HumanDuration(left)));
        let message = format!("{context}the whole run{step}{}", left.unwrap_or_default());
        self.show(BAR, message).set_position((share_done * BAR_LENGTH as f64) as u64);
    }

    fn trial_ended(&self, context: &str, trial: &TrialRow) {
        self.first_seen.lock().unwrap_or_else(PoisonError::into_inner).remove(context);
        if !stderr().is_terminal() {
            note(&format!("{context}{}", trial.text()));
        }
    }

    fn so_far(&self, context: &str, answer: &SoFar) {
        let size = answer.size.as_ref().map(|(_, size)| *size);
        let before =
            self.told.lock().unwrap_or_else(PoisonError::into_inner).insert(context.to_owned(), size);
        if before != Some(size) {
            self.note(&format!("{context}so far: {}", answer.text()));
        }
    }

    fn answered(&self, context: &str, answer: &Judged) {
        let words = if context.is_empty() { headline(answer) } else { row_in_words(answer) };
        self.note(&format!("{context}so far: {words}"));
    }

    fn note(&self, message: &str) {
        self.line.get().map_or_else(|| note(message), |line| line.suspend(|| note(message)));
    }
}
