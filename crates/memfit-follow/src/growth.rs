//! The one measure of growth: how the memory in use moves from one visit of a place in the code to the next.

/// A loop's second turn holds more than its first, and an optimizer's state appears by its third.
const FEWEST_HIGHS: u64 = 3;
/// Inputs of random sizes set a few records too, and fall in between.
const FEWEST_HIGHS_AMONG_FALLS: u64 = 16;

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
