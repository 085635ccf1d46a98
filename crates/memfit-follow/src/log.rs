//! Why each stretch of the run ran or was skipped, for `--verbose`.

use memfit_protocol::thousands;

use crate::Why;

/// A job whose shapes vary changes between running and skipping at every other step.
const MOST_LINES: usize = 200;

/// Calls in a row with the same reason.
struct Stretch {
    why: Option<Why>,
    place: String,
    steps: (u64, u64),
    calls: u64,
}

#[derive(Default)]
pub struct Log {
    open: Option<Stretch>,
    ended: Vec<String>,
    lines: usize,
}

impl Log {
    pub fn note(&mut self, why: Option<Why>, step: u64, place: &str) {
        if let Some(open) = self.open.as_mut().filter(|open| open.why == why) {
            (open.steps.1, open.calls) = (step, open.calls + 1);
        } else if self.lines < MOST_LINES {
            self.close();
            self.open = Some(Stretch { why, place: place.to_owned(), steps: (step, step), calls: 1 });
        } else if self.open.is_some() {
            self.close();
            self.ended.push("later stretches are not listed".to_owned());
        }
    }

    pub fn close(&mut self) {
        let Some(Stretch { why, place, steps: (first, last), calls }) = self.open.take() else { return };
        let steps = if first == last {
            format!("step {}", thousands(first))
        } else {
            format!("steps {} to {}", thousands(first), thousands(last))
        };
        let calls = if calls == 1 { "1 call".to_owned() } else { format!("{} calls", thousands(calls)) };
        self.lines += 1;
        self.ended.push(match why {
            Some(why) => format!("{steps}: ran {calls} from {place}, since {}", why.words()),
            None => format!("{steps}: skipped {calls} from {place}, which had run with the same inputs"),
        });
    }

    pub fn take_lines(&mut self) -> Vec<String> {
        std::mem::take(&mut self.ended)
    }
}
