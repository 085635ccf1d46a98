//! The one controller of a trial. `--steps N` and `--steps all` are other bounds of it, with skipping off.

use foldhash::HashMap;
use memfit_protocol::{Cuts, Follow, Horizon, TrialSettings};

use crate::bounds::{Bounds, SHORT};
use crate::growth::Rate;
use crate::log::Log;
use crate::progress::{FEWEST_STEPS, Phase, Progress, STEPS_AFTER_EVALUATION};
use crate::seen::{SLACK_OF_OWN_LINES, Seen, Visit};
use crate::site::Site;
use crate::{Event, Kind, Obstacle, Reading, Why};

/// In the units of the bounds: an allocation in a step that runs, and events beside their allocations.
const WORK_OF_AN_ALLOCATION: f64 = 4.0;
const WORK_OF_A_RUN: f64 = 48.0;
const WORK_OF_A_SKIP: f64 = 5.0;
const WORK_OF_A_BACKWARD_PASS: f64 = 15.0;
/// Memory may grow unchecked by at most these shares of the room that is left, and of the peak.
const SLACK_OF_HEADROOM: u64 = 32;
const SLACK_OF_PEAK: u64 = 100;
/// The job's loops are read at a place that comes this seldom, and otherwise as the events grow by a 64th.
const RARE_GAP: u64 = 16;
const LOOKS_PER_DOUBLING: u64 = 64;
/// Under `--steps N`, a loop that has no data loader and does not train is stopped after this many calls that
/// needed no more.
const QUIET_CALLS: u64 = 200;
/// How far a trial goes in search of an evaluation, in multiples of the steps wanted.
const EXPLORING_FACTOR: u64 = 12;

/// A trial on a plateau goes on for this many epochs, which few jobs outwait.
const MOST_PATIENCE: u64 = 32;

/// What the job's side is to do before it goes on.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Order {
    /// Read the job's loops, and call [`Follower::note_share_done`].
    Look,
    /// The bound is near, and [`Follower::growth`] is to be carried to the run's end.
    Carry,
    /// The trial has seen what it was meant to.
    Stop,
    /// The same, in a loop of inference that might have gone on to other things.
    StopInLoop,
    /// The run is longer than the bound.
    GiveUp,
}

/// The event that is running.
struct Running {
    visit: Visit,
    /// Skips are being checked, and this would have been one.
    is_checked: bool,
}

/// Tells a loop whose calls need ever more, as a decoder's do, from one that only keeps its results.
#[derive(Default)]
struct Quiet {
    before: Reading,
    round_bytes: u64,
    since_call: u64,
    event_of_peak: u64,
}

#[allow(clippy::struct_excessive_bools, reason = "they are independent facts")]
pub struct Follower {
    pub progress: Progress,
    pub log: Log,
    /// Calls and backward passes.
    pub events: u64,
    /// The last call or backward pass was skipped.
    pub is_skipping: bool,
    pub has_skipped: bool,
    /// Before the latest event, the job's own lines did something new in a step that lacked its memory. Only a
    /// trial that runs that step from its start shows what they need.
    pub is_surprised: bool,
    /// The first and last events of the stretches that must run for that reason.
    pub foreseen: Vec<[u64; 2]>,
    /// The trial is one of `explain`.
    pub is_recorded: bool,
    /// The last call ran only for the allocator's sake.
    is_settling: bool,
    trial: TrialSettings,
    bounds: Bounds,
    seen: Seen,
    sites: HashMap<u64, Site>,
    running: Vec<Running>,
    quiet: Quiet,
    /// The allocator's sums as the last event ended.
    ever: u64,
    allocations: u64,
    last_news: u64,
    next_look: u64,
    carried_at: Option<u64>,
    /// What had been spent when the horizon was passed.
    spent_at_horizon: Option<f64>,
}

impl Follower {
    pub fn new(trial: TrialSettings) -> Self {
        // A trial of the whole run cuts passes only when its bound is near.
        let cuts = if trial.follow.is_some_and(|follow| follow.whole) { Cuts::None } else { trial.cuts };
        Self {
            progress: Progress::new(trial.steps, cuts),
            log: Log::default(),
            events: 0,
            is_skipping: false,
            has_skipped: false,
            is_surprised: false,
            foreseen: Vec::new(),
            is_recorded: false,
            is_settling: false,
            bounds: Bounds::new(trial.follow.map_or(1.0, |follow| follow.effort)),
            trial,
            seen: Seen::default(),
            sites: HashMap::default(),
            running: Vec::new(),
            quiet: Quiet::default(),
            ever: 0,
            allocations: 0,
            last_news: 0,
            next_look: 0,
            carried_at: None,
            spent_at_horizon: None,
        }
    }

    /// Whether those inputs would be skipped, if they came as they last did.
    pub fn would_skip(&self, inputs: u64) -> bool {
        self.seen.would_skip(inputs, self.is_exact()) && !self.is_foreseen(self.events + 1)
    }

    fn is_foreseen(&self, event: u64) -> bool {
        self.foreseen.iter().any(|[first, last]| (*first..=*last).contains(&event))
    }

    /// Whether calls run until the allocator has settled. A short trial only forecasts.
    pub fn is_exact(&self) -> bool {
        self.trial.follow.is_some_and(|follow| follow.whole && follow.skips) && self.bounds.has_allowance()
    }

    /// Where the allocator's blocks lie as the latest call begins. `work` went into reading that.
    pub fn note_layout(&mut self, layout: u64, work: f64) {
        if let Some(running) = self.running.last_mut() {
            running.visit.layout = Some(layout);
        }
        self.bounds.spend_allowance(work);
    }

    pub fn bounds(&self) -> &Bounds {
        &self.bounds
    }

    /// `None` skips the event. Otherwise it runs, and [`Self::note_run`] follows.
    pub fn decide(&mut self, event: Event) -> Option<Why> {
        let (reading, follow) = (event.reading, self.trial.follow.filter(|follow| follow.skips));
        let headroom = follow
            .and_then(|it| it.room_bytes)
            .map_or(u64::MAX, |room| room.saturating_sub(reading.reserved));
        let visit = Visit {
            event: Event {
                obstacle: follow.map_or(Some(Obstacle::SkippingOff), |_| event.obstacle),
                ..event
            },
            own_bytes: reading.ever.saturating_sub(self.ever),
            is_exact: event.kind == Kind::Call && self.is_exact(),
            layout: None,
            most_slack: (headroom / SLACK_OF_HEADROOM).min(reading.peak / SLACK_OF_PEAK),
        };
        let is_foreseen = self.is_foreseen(self.events + u64::from(event.kind != Kind::Update));
        let site = self.sites.entry(event.site).or_default();
        let by_the_rule = site
            .why_run(visit, self.seen.why_run(visit), self.is_recorded)
            .or(is_foreseen.then_some(Why::Foreseen));
        let why = by_the_rule.or(follow.filter(|follow| follow.checks).map(|_| Why::Unconfirmed));
        site.hidden.note_decision(why.is_some());
        let took_more = visit.own_bytes > site.own_bytes + site.own_bytes / 4 + SLACK_OF_OWN_LINES;
        self.is_surprised =
            by_the_rule == Some(Why::OwnLines) || (why.is_some() && event.lacked_activations && took_more);

        self.bounds.charge(
            if event.kind == Kind::Backward { WORK_OF_A_BACKWARD_PASS } else { WORK_OF_A_SKIP },
            false,
        );
        (self.ever, self.allocations) = (reading.ever, reading.allocations);
        if event.kind != Kind::Update {
            self.count(visit, why);
        }
        self.running.extend(why.map(|_| Running { visit, is_checked: by_the_rule.is_none() }));
        why
    }

    fn count(&mut self, Visit { event, own_bytes, .. }: Visit, why: Option<Why>) {
        self.events += 1;
        self.is_skipping = why.is_none();
        self.has_skipped |= self.is_skipping;
        if event.kind == Kind::Call {
            self.is_settling = why == Some(Why::Unsettled);
        }
        let site = self.sites.entry(event.site).or_default();
        if self.events - std::mem::replace(&mut site.last_event, self.events) > RARE_GAP {
            self.next_look = 0;
        }
        (site.kind, site.why) = (event.kind, why.or(site.why));
        site.growth.visit(event.reading.live, own_bytes);
        let has_risen =
            matches!(why, Some(Why::MoreInUse | Why::NewSegments)) && site.growth.rate().is_none();
        if has_risen || why == Some(Why::OwnLines) || !self.seen.knows(event.inputs) {
            self.last_news = self.events;
        }
        self.follow_peak(event);
    }

    fn follow_peak(&mut self, Event { kind, reading, .. }: Event) {
        let quiet = &mut self.quiet;
        let round_bytes = reading.ever.saturating_sub(quiet.before.ever);
        let has_risen = reading.peak > quiet.before.peak;
        if has_risen {
            quiet.event_of_peak = self.events;
        }
        if kind == Kind::Backward || (has_risen && (reading.ever == 0 || round_bytes > quiet.round_bytes)) {
            quiet.since_call = self.progress.calls;
        }
        (quiet.before, quiet.round_bytes) = (reading, round_bytes);
    }

    /// The latest event that runs has ended. `inputs` may have become better known by running it.
    ///
    /// False if skips are being checked, and this one would have been wrong.
    pub fn note_run(
        &mut self,
        inputs: u64,
        start: Reading,
        end: Reading,
        obstacle: Option<Obstacle>,
    ) -> bool {
        let Some(Running { mut visit, is_checked }) = self.running.pop() else { return true };
        let work =
            end.allocations.saturating_sub(self.allocations) as f64 * WORK_OF_AN_ALLOCATION + WORK_OF_A_RUN;
        self.bounds.charge(work, true);
        if self.is_settling {
            self.bounds.spend_allowance(work);
        }
        if let Some(site) = self.sites.get_mut(&visit.event.site) {
            (site.work, site.obstacle) = (site.work + work, obstacle);
            site.own_bytes = site.own_bytes.max(visit.own_bytes);
        }
        (self.ever, self.allocations) = (end.ever, end.allocations);
        visit.event.inputs = inputs;
        visit.event.obstacle == Some(Obstacle::SkippingOff)
            || self.seen.note_run(visit, start, end, obstacle)
            || !is_checked
    }

    /// What stands in for a skipped event has taken this much, which is no work of the job's own lines.
    pub fn note_stand_in(&mut self, bytes: u64) {
        self.ever += bytes;
    }

    /// A skipped call was made after all, since its step turned out to be new.
    pub fn note_late(&mut self, inputs: u64) {
        self.seen.note_late(inputs);
    }

    /// For work that no event shows, such as reading samples.
    pub fn charge(&mut self, work: f64, has_run: bool) {
        self.bounds.charge(work, has_run);
    }

    /// `done` is `None` if the job's loops do not tell.
    pub fn note_share_done(&mut self, done: Option<f64>) {
        self.next_look = self.events + 1 + self.events / LOOKS_PER_DOUBLING;
        if self.wants_checkpoint() {
            self.bounds.checkpoint(done, self.progress.trains());
        }
    }

    fn wants_checkpoint(&self) -> bool {
        self.trial.follow.is_some_and(|follow| follow.whole) && self.bounds.wants_checkpoint()
    }

    /// Asked after each decision, until it gives `None`.
    pub fn order(&mut self, kind: Kind) -> Option<Order> {
        if self.events >= self.next_look || self.wants_checkpoint() {
            return Some(Order::Look);
        }
        match self.trial.follow {
            Some(follow) => self.order_when_following(follow, kind),
            None if kind == Kind::Call => self.has_inferred_enough().then_some(Order::StopInLoop),
            None => None,
        }
    }

    fn order_when_following(&mut self, follow: Follow, kind: Kind) -> Option<Order> {
        let lacks_state = self.progress.backwards > 0 && self.progress.steps() < FEWEST_STEPS;
        let horizon = self.trial.horizon;
        match horizon {
            Some(Horizon { events, is_sharp: true }) if self.events > events => return Some(Order::Stop),
            _ if self.bounds.is_past_overtime() => return Some(Order::GiveUp),
            _ if kind != Kind::Call || lacks_state => return None,
            Some(Horizon { events, .. }) if self.is_past(events, follow) => {
                return Some(Order::Stop);
            }
            // The first trial's steps may have cost less, so a later one goes as far whatever it costs.
            Some(_) if !follow.whole => return None,
            None if !follow.whole => {
                return self.bounds.ends_short_trial(self.has_seen_cycle()).then_some(Order::Stop);
            }
            _ => {}
        }
        if !self.bounds.is_impatient() {
            return None;
        }
        if self.growth(false).is_some() && self.carried_at.is_none() && !self.progress.was_cut {
            self.carried_at = Some(self.events);
            return Some(Order::Carry);
        }
        self.progress.cuts = self.trial.cuts;
        if self.progress.was_cut {
            self.bounds.note_cut();
        }
        let has_felt_growth = self.carried_at.is_none_or(|event| self.events > event + RARE_GAP);
        (has_felt_growth && self.bounds.ends_whole_trial()).then_some(Order::GiveUp)
    }

    /// A long trial goes on while memory grows, since it would otherwise understate every size.
    fn is_past(&mut self, horizon: u64, follow: Follow) -> bool {
        if self.events <= horizon {
            return false;
        }
        let spent = self.bounds.spent - *self.spent_at_horizon.get_or_insert(self.bounds.spent);
        let has_waited = self.is_skipping || self.events > horizon + RARE_GAP || spent > SHORT;
        has_waited && !(follow.whole && self.growth(true).is_some())
    }

    /// The optimizer has its state, or calls for inference have begun to repeat.
    pub fn has_settled(&self) -> bool {
        self.progress.steps() >= FEWEST_STEPS || (!self.progress.trains() && self.has_skipped)
    }

    fn has_seen_cycle(&self) -> bool {
        let progress = &self.progress;
        match progress.step_of_evaluation {
            _ if self.trial.levels_off => progress.epochs > MOST_PATIENCE,
            Some(step) => progress.steps() >= step + STEPS_AFTER_EVALUATION,
            None if progress.trains() => progress.steps() > 2 * progress.steps_wanted.unwrap_or(0),
            None => self.is_skipping,
        }
    }

    /// Under `--steps N`. Asked as a step ends, and again as the next backward pass begins.
    pub fn has_trained_enough(&self, evaluation_may_follow: bool) -> bool {
        let (steps, wanted) =
            (self.progress.steps(), self.trial.steps.filter(|_| self.trial.follow.is_none()));
        let Some(wanted) = wanted.filter(|wanted| steps >= *wanted) else { return false };
        match (self.progress.step_of_evaluation, self.trial.horizon) {
            (Some(step), _) => steps >= step + STEPS_AFTER_EVALUATION,
            _ if evaluation_may_follow => false,
            (_, Some(horizon)) => self.events >= horizon.events,
            _ => !self.trial.explore || steps >= wanted * EXPLORING_FACTOR,
        }
    }

    /// A loop may end in its largest step, as a decoder does, so it gets a long while to do so.
    fn has_inferred_enough(&self) -> bool {
        let progress = &self.progress;
        let will_be_cut = progress.cuts == Cuts::All && progress.open_pass().is_some();
        let Some(wanted) = self.trial.steps.filter(|_| !will_be_cut) else { return false };
        let quiet_calls = progress.calls - self.quiet.since_call;
        match self.trial.horizon {
            _ if progress.trains() => {
                progress.steps() >= wanted
                    && progress.step_of_evaluation.is_none()
                    && quiet_calls > QUIET_CALLS
            }
            Some(horizon) => quiet_calls >= wanted && self.events >= horizon.events,
            None => quiet_calls >= wanted.max(QUIET_CALLS),
        }
    }

    pub fn note_step(&mut self, is_new_step: bool) {
        self.progress.optimizer_steps += u64::from(is_new_step);
        self.progress.skipped_steps += u64::from(is_new_step && self.is_skipping);
        self.progress.phase = Phase::Forward;
    }

    /// Of the place that is visited now, or with `anywhere` the steepest of all.
    pub fn growth(&self, anywhere: bool) -> Option<Rate> {
        let sites = self.sites.values().filter(|site| anywhere || site.last_event == self.events);
        sites
            .filter_map(|site| site.growth.rate())
            .max_by(|one, other| one.bytes_a_visit.total_cmp(&other.bytes_a_visit))
    }

    /// The place of the calls that have cost most, and why they last ran.
    pub fn costliest(&self) -> Option<(u64, Why)> {
        let calls = self.sites.iter().filter(|(_, site)| site.kind == Kind::Call);
        let (place, site) = calls.max_by(|one, other| one.1.work.total_cmp(&other.1.work))?;
        Some((*place, site.why?))
    }

    /// How far later short trials must go to see what this one saw. `None` if they may as well be whole.
    pub fn horizon(&self, was_stopped: bool, shapes_varied: bool) -> Option<Horizon> {
        let events = match self.trial.follow {
            Some(_) if !(was_stopped || self.progress.was_cut) => return None,
            Some(_) => self.last_news,
            None if !was_stopped => 2 * self.events + 1,
            None if shapes_varied || self.progress.step_of_evaluation.is_some() => self.events,
            None => self.quiet.event_of_peak + 2,
        };
        Some(Horizon::at(events))
    }
}
