//! How much of the job each trial runs, and what is given up when the job fails for a shortcut.

use memfit_null_card::CardSpec;
use memfit_protocol::{Caveat, Cuts, Follow, Horizon, Shortcut, TrialSettings, caveat, variable};

use crate::{Ending, Run};

const AUTO_STEPS: u64 = 5;
const PAST_A_FAILURE: f64 = 3.0;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Steps {
    /// The whole run, skipping what has been seen.
    #[default]
    Auto,
    Count(u64),
    All,
}

/// What the user asked trials to cover.
#[derive(Clone, Copy, Debug)]
pub struct Extent {
    pub steps: Steps,
    /// Multiplies the bounds on the work of following a run.
    pub effort: f64,
}

/// For [`Steps::Auto`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Reach {
    /// Passes are cut short, and after the first trial the run stops where that one last met something new.
    Short,
    Whole,
}

#[derive(Clone)]
pub(crate) struct Plan {
    settings: TrialSettings,
    pub reach: Reach,
    /// Short trials would be no quicker, or have been wrong.
    pub is_always_whole: bool,
    /// Then short trials cut no pass, but stop well past the event at which a whole one failed at this batch.
    pub failure: Option<(u64, u64)>,
    pub batch: Option<u64>,
    /// Some short trial has fitted, and so has told the others how far to go.
    has_scouted: bool,
    /// Where earlier trials were surprised.
    pub foreseen: Vec<[u64; 2]>,
    /// On the shortcuts that were given up.
    caveats: Vec<Caveat>,
}

impl Plan {
    /// Only PyTorch's own allocator on the null GPU can be followed.
    pub fn new(Extent { steps, effort }: Extent, can_follow: bool) -> Self {
        let (count, cuts) = match steps {
            Steps::Auto => (Some(AUTO_STEPS), Cuts::All),
            Steps::Count(count) => (Some(count), Cuts::All),
            Steps::All => (None, Cuts::None),
        };
        let explore = steps == Steps::Auto;
        let follow = (explore && can_follow).then_some(Follow {
            whole: false,
            skips: true,
            checks: std::env::var_os(variable::CHECK_SKIPS).is_some(),
            stand_ins: true,
            without_outliers: false,
            effort,
            room_bytes: None,
        });
        let settings = TrialSettings { steps: count, explore, cuts, horizon: None, follow, steers: true };
        Self {
            settings,
            reach: Reach::Short,
            is_always_whole: false,
            failure: None,
            batch: None,
            has_scouted: false,
            foreseen: Vec::new(),
            caveats: Vec::new(),
        }
    }

    pub fn leave_out_outliers(&mut self, is_on: bool) {
        if let Some(follow) = &mut self.settings.follow {
            follow.without_outliers = is_on;
        }
    }

    fn is_whole(&self) -> bool {
        self.settings.follow.is_some_and(|follow| {
            !follow.without_outliers && (self.is_always_whole || self.reach == Reach::Whole)
        })
    }

    fn early_end(&self) -> Option<u64> {
        let (events, failed) = self.failure.filter(|_| self.reach == Reach::Short && self.is_whole())?;
        // A smaller batch takes more steps to the same point of an epoch.
        let stretch = (failed as f64 / self.batch? as f64).max(1.0);
        Some((events as f64 * stretch * PAST_A_FAILURE) as u64)
    }

    /// `card` is `None` for the real one, whose steps take their full time.
    pub fn settings(&self, card: Option<&CardSpec>) -> TrialSettings {
        let whole = self.is_whole();
        let follow = self.settings.follow.zip(card).map(|(follow, card)| Follow {
            whole,
            room_bytes: (!card.overcommit).then(|| card.total_bytes.saturating_sub(card.held_bytes)),
            ..follow
        });
        let early_end = self.early_end().filter(|_| follow.is_some());
        let keeps_horizon = !whole && follow.is_some() == self.settings.follow.is_some();
        TrialSettings {
            follow,
            horizon: self.settings.horizon.filter(|_| keeps_horizon).or(early_end.map(Horizon::at)),
            ..self.settings
        }
    }

    /// A plan that repeats the start of `run`, and the peak that it should reach.
    pub fn for_repeat(&self, run: &Run) -> (Self, u64) {
        let mut plan = self.clone();
        let (horizon, peak_bytes) = match &run.opening {
            Some(opening) => (Some(Horizon::right_at(opening.events)), opening.peak_bytes),
            None => (run.horizon, run.peaks.peak_requested_bytes),
        };
        if !self.is_whole() {
            plan.settings.horizon = horizon;
        }
        (plan, peak_bytes)
    }

    /// Has later trials run the steps in which this one was surprised. False if there were none.
    pub fn foresee(&mut self, run: &Run) -> bool {
        self.foreseen.extend(&run.surprises);
        !run.surprises.is_empty()
    }

    /// After a failure, gives up the next shortcut that the run took. False if there is none.
    pub fn give_up_a_shortcut(&mut self, run: &Run) -> bool {
        let Ending::Failed(failure) = &run.ending else { return false };
        if failure.limit.is_some() {
            return false;
        }
        let took = |shortcut| run.shortcuts.contains(&shortcut);
        let settings = &mut self.settings;
        match (run.gentler_cuts, &mut settings.follow) {
            // Scripts that count on whole passes, such as one that scores every sample, fail on a cut one.
            (Some(cuts), _) => {
                settings.cuts = cuts;
                self.caveats.push(caveat::loaders_not_cut());
            }
            (_, Some(follow)) if follow.skips && took(Shortcut::Skips) => {
                follow.skips = false;
                self.caveats.push(caveat::not_skipped(failure.last_words()));
            }
            (_, Some(follow)) if follow.stand_ins && took(Shortcut::StandIns) => {
                follow.stand_ins = false;
                self.caveats.push(caveat::data_not_measured(failure.last_words()));
            }
            // Last, since it alone leaves something unseen. The others may then not have been to blame.
            _ if settings.steers && took(Shortcut::Steering) => {
                settings.steers = false;
                self.caveats = vec![caveat::not_steered(failure.last_words())];
            }
            _ => return false,
        }
        true
    }

    /// Learns from a run that did not fail, and completes its account.
    pub fn conclude(&mut self, run: &mut Run) {
        let was_whole = self.is_whole();
        let went_to_end = was_whole && (self.early_end().is_none() || run.coverage.whole_run);
        run.is_final = went_to_end || !run.followed || run.coverage.completed;
        if run.fitted() && !was_whole && !std::mem::replace(&mut self.has_scouted, true) {
            self.settings.horizon = run.horizon;
            self.is_always_whole = run.followed && run.horizon.is_none();
        }
        run.caveats.extend(self.caveats.iter().cloned());
    }
}
