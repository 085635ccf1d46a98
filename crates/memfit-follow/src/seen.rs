//! The rule itself: what has run, with which inputs, and in which state of the allocator.

use foldhash::{HashMap, HashSet};

use crate::{Event, Obstacle, Reading, Why};

/// The first run fills caches and takes segments. The second meets the gaps that the first has left.
const RUNS: u32 = 2;
/// A full card may release and take segments in every step, and so never be left as it was.
const RUNS_THAT_MOVE_SEGMENTS: u32 = 8;
/// A call whose step keeps turning out to be new is skipped ever more seldom, down to once in this many.
const MOST_RUNS: u32 = 64;
/// Inputs that keep surprising have to take the same twice as many times each time, up to 2 to this power.
const MOST_SURPRISES: u32 = 16;
/// Half of the allocator's smallest segment.
const LEAST_SLACK: u64 = 1 << 20;
/// A trainer joins each loss to those before, which takes a few bytes more each time.
pub const SLACK_OF_OWN_LINES: u64 = 256 << 10;
const MOST_STATES: usize = 32;

/// How some inputs have fared in one state of the allocator.
struct State {
    reserved: u64,
    /// The most with which they have run.
    live: u64,
    runs: u32,
    runs_wanted: u32,
}

#[derive(Default)]
struct Record {
    /// What its last run asked of the allocator.
    bytes: u64,
    /// The most that the job's own lines took just before a run, but for the first, which follows the set-up.
    own_bytes: u64,
    /// How often it has run for more memory in use.
    rises: u32,
    /// How often it has asked for another amount than the time before, which no input explains.
    surprises: u32,
    /// The latest is last.
    states: Vec<State>,
    obstacle: Option<Obstacle>,
    /// Where the allocator's blocks lay as its runs began.
    layouts: HashSet<u64>,
    /// The count of news when it last began in one of those. From there on, the allocator goes round in a circle.
    settled_at: Option<u64>,
}

impl Record {
    /// Memory that keeps growing is looked at ever more seldom, as far as `most` allows.
    fn slack(&self, most: u64) -> u64 {
        (LEAST_SLACK << self.rises.min(32)).min(most).max(LEAST_SLACK)
    }

    fn state(&self, reserved: u64, slack: u64) -> Option<usize> {
        self.states.iter().rposition(|state| state.reserved.abs_diff(reserved) <= slack)
    }
}

/// An event, with what the follower knows beside it.
#[derive(Clone, Copy, Debug)]
pub struct Visit {
    pub event: Event,
    /// What the job's own lines asked for since the last event.
    pub own_bytes: u64,
    /// The most by which memory may have grown unchecked. It is small on a card that is nearly full.
    pub most_slack: u64,
    /// Whether it runs until the allocator's blocks come round to the very same places.
    pub is_exact: bool,
    /// A digest of those places, if the job's side has read them.
    pub layout: Option<u64>,
}

#[derive(Default)]
pub struct Seen {
    records: HashMap<u64, Record>,
    /// Counts the runs that met something new, and so may have left other gaps in the allocator's cache.
    news: u64,
}

impl Seen {
    pub fn knows(&self, inputs: u64) -> bool {
        self.records.contains_key(&inputs)
    }

    /// Whether those inputs would be skipped, if they came as they last did.
    pub fn would_skip(&self, inputs: u64, is_exact: bool) -> bool {
        let record = self.records.get(&inputs).filter(|record| record.obstacle.is_none());
        let record = record.filter(|record| !is_exact || record.settled_at == Some(self.news));
        record.and_then(|record| record.states.last()).is_some_and(|state| state.runs >= state.runs_wanted)
    }

    /// `None` if it can be skipped.
    pub fn why_run(&self, Visit { event, own_bytes, most_slack, is_exact, .. }: Visit) -> Option<Why> {
        let record = self.records.get(&event.inputs);
        if let Some(obstacle) = event.obstacle.or(record.and_then(|record| record.obstacle)) {
            return Some(Why::Cannot(obstacle));
        }
        let Some(record) = record else { return Some(Why::NewInputs) };
        if event.was_lacking && own_bytes > record.own_bytes + SLACK_OF_OWN_LINES {
            return Some(Why::OwnLines);
        }
        let slack = record.slack(most_slack);
        match record.state(event.reading.reserved, slack).map(|place| &record.states[place]) {
            None => Some(Why::NewSegments),
            Some(state) if event.reading.live > state.live + slack => Some(Why::MoreInUse),
            Some(state) if state.runs < state.runs_wanted => Some(Why::Unconfirmed),
            Some(_) => (is_exact && record.settled_at != Some(self.news)).then_some(Why::Unsettled),
        }
    }

    /// `start` and `end` are read just around it. Returns whether it went as its record said.
    pub fn note_run(
        &mut self,
        visit: Visit,
        start: Reading,
        end: Reading,
        obstacle: Option<Obstacle>,
    ) -> bool {
        let (found, bytes) = (visit.event.reading, end.ever.saturating_sub(start.ever));
        let is_first = !self.knows(visit.event.inputs);
        let record =
            self.records.entry(visit.event.inputs).or_insert_with(|| Record { bytes, ..Record::default() });
        let slack = record.slack(visit.most_slack);
        let mut state = record.state(found.reserved, slack).map_or(
            State { reserved: found.reserved, live: found.live, runs: 0, runs_wanted: RUNS },
            |place| record.states.remove(place),
        );
        let took_the_same = std::mem::replace(&mut record.bytes, bytes) == bytes;
        let moved_segments = end.reserved.abs_diff(found.reserved) > slack;
        let is_as_recorded = took_the_same && (!moved_segments || state.runs_wanted > RUNS);
        if moved_segments {
            state.runs_wanted = state.runs_wanted.max(RUNS_THAT_MOVE_SEGMENTS);
        }
        record.surprises += u32::from(!took_the_same);
        state.runs_wanted = state.runs_wanted.max(1 << record.surprises.min(MOST_SURPRISES));
        record.rises += u32::from(found.live > state.live + slack);
        record.obstacle = obstacle;
        self.news += u64::from(state.runs == 0 || found.live > state.live + slack);
        record.settled_at =
            visit.layout.is_none_or(|layout| !record.layouts.insert(layout)).then_some(self.news);
        state.runs = if took_the_same { state.runs + 1 } else { 1 };
        state.live = state.live.max(found.live);
        record.own_bytes = if is_first { 0 } else { record.own_bytes.max(visit.own_bytes) };
        if record.states.len() == MOST_STATES {
            record.states.remove(0);
        }
        record.states.push(state);
        is_as_recorded && obstacle.is_none()
    }

    /// A skipped call had to be made after all, and so its allocations came out of order.
    pub fn note_late(&mut self, inputs: u64) {
        if let Some(state) = self.records.get_mut(&inputs).and_then(|record| record.states.last_mut()) {
            (state.runs, state.runs_wanted) =
                (0, (2 * state.runs_wanted).min(MOST_RUNS).max(state.runs_wanted));
        }
    }
}
