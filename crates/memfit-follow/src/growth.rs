//! The one measure of growth: how the memory in use moves from one visit of a place in the code to the next.

/// A loop's second turn holds more than its first, and an optimizer's state appears by its third.
const FEWEST_HIGHS: u64 = 3;
/// Inputs of random sizes set a few records too, and fall in between.
const FEWEST_HIGHS_AMONG_FALLS: u64 = 16;
/// Python's collector frees a pile now and then, which does not end it.
const RUNS_TO_CLEAR: u32 = 4;

#[derive(Clone, Copy, Debug, Default)]
struct Mark {
    visit: u64,
    level: u64,
    highs: u64,
    falls: u64,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Rate {
    pub bytes_a_visit: f64,
    pub visits: u64,
}

#[derive(Default)]
pub struct Growth {
    now: Mark,
    /// At the last two visits that were powers of two.
    marks: [Mark; 2],
    live: u64,
    highest: u64,
    visit_of_highest: u64,
}

impl Growth {
    /// `copied` is what the job's own lines took since the last event. It grows if they join what they keep.
    pub fn visit(&mut self, live: u64, copied: u64) {
        let now = &mut self.now;
        now.visit += 1;
        now.falls += u64::from(live < self.live);
        if live > self.highest {
            (self.highest, self.visit_of_highest) = (live, now.visit);
            (now.level, now.highs) = (live + copied, now.highs + 1);
        }
        self.live = live;
        if now.visit.is_power_of_two() {
            self.marks = [self.marks[1], *now];
        }
    }

    pub fn visits(&self) -> u64 {
        self.now.visit
    }

    /// Over at least the latter half of the visits. `None` once it has stopped, as when a queue is full.
    pub fn rate(&self) -> Option<Rate> {
        let (now, then) = (self.now, self.marks[0]);
        let (visits, highs) = (now.visit - then.visit, now.highs - then.highs);
        let fewest = if now.falls == then.falls { FEWEST_HIGHS } else { FEWEST_HIGHS_AMONG_FALLS };
        let goes_on = highs >= fewest && (now.visit - self.visit_of_highest) * highs <= 2 * visits;
        let bytes_a_visit = now.level.saturating_sub(then.level) as f64 / visits as f64;
        (then.visit > 1 && goes_on).then_some(Rate { bytes_a_visit, visits: now.visit })
    }
}

/// Notices what a call leaves behind only if it runs, as in a cycle or in a library's own list.
#[derive(Default)]
pub struct Hidden {
    inputs: u64,
    live: u64,
    /// What the last run gained, and what the last two did if they agreed.
    last_gain: u64,
    steady_gain: u64,
    skips: u32,
    runs_without_gain: u32,
    pub is_found: bool,
}

impl Hidden {
    /// As a call begins. Only visits in a row with the same inputs can be compared.
    pub fn visit(&mut self, inputs: u64, live: u64) {
        let gain = live.saturating_sub(std::mem::replace(&mut self.live, live));
        if std::mem::replace(&mut self.inputs, inputs) != inputs {
            (self.last_gain, self.steady_gain) = (0, 0);
        } else if self.skips == 0 {
            self.steady_gain = if gain == self.last_gain { gain } else { 0 };
            self.last_gain = gain;
            self.runs_without_gain = if gain == 0 { self.runs_without_gain + 1 } else { 0 };
            self.is_found &= self.runs_without_gain < RUNS_TO_CLEAR;
        } else if self.skips == 2 {
            // The first skip swaps real outputs for stand-ins, so the second tells.
            self.is_found = gain < self.steady_gain;
        }
    }

    pub fn note_decision(&mut self, runs: bool) {
        self.skips = if runs { 0 } else { self.skips.saturating_add(1) };
    }
}
