//! How much of the job each trial runs, and what is given up when the job fails for a shortcut.

use memfit_protocol::{
    Caveat, Cuts, Follow, Horizon, Line, Reach, Shortcut, TrialSettings, caveat, variable,
};

use crate::{Ending, Run, Trial};

const AUTO_STEPS: u64 = 5;
const PAST_A_FAILURE: f64 = 3.0;
/// A run on a plateau counts in place of the whole one if its peak is this many times as high.
const NOTABLY_MORE: f64 = 1.01;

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

#[derive(Clone)]
pub(crate) struct Plan {
    settings: TrialSettings,
    /// Short trials would be no quicker.
    is_always_whole: bool,
    /// Where the job compares its losses or scores with earlier ones.
    pub compares: Option<Line>,
    /// Then trials that only propose are made on a plateau.
    pub needs_most_on_a_plateau: bool,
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
        let settings = TrialSettings {
            steps: count,
            explore,
            cuts,
            horizon: None,
            follow,
            steers: true,
            levels_off: false,
        };
        Self {
            settings,
            is_always_whole: false,
            compares: None,
            needs_most_on_a_plateau: false,
            has_scouted: false,
            foreseen: Vec::new(),
            caveats: Vec::new(),
        }
    }

    pub fn leave_out_outliers(&mut self) {
        self.settings.follow.iter_mut().for_each(|follow| follow.without_outliers = true);
    }

    /// For a trial in which the job does not learn. `None` if that could change nothing.
    pub fn levelling_off(&self) -> Option<Self> {
        let settings = TrialSettings { levels_off: true, horizon: None, ..self.settings };
        (self.compares.is_some() && self.settings.follow.is_some() && !self.settings.levels_off)
            .then(|| Self { settings, foreseen: Vec::new(), ..self.clone() })
    }

    pub fn needs_more(levelled: &Run, whole: &Run) -> bool {
        levelled.peaks.peak_requested_bytes as f64 > whole.peaks.peak_requested_bytes as f64 * NOTABLY_MORE
    }

    fn levels_off(&self, trial: &Trial) -> bool {
        self.settings.levels_off || (self.needs_most_on_a_plateau && trial.reach != Reach::Whole)
    }

    fn is_whole(&self, trial: &Trial) -> bool {
        self.settings.follow.is_some_and(|follow| !follow.without_outliers)
            && !self.levels_off(trial)
            && (self.is_always_whole || trial.reach != Reach::Short)
    }

    fn early_end(&self, trial: &Trial) -> Option<u64> {
        let Reach::Past { events, size } = trial.reach else { return None };
        // A smaller batch takes more steps to the same point of an epoch.
        let stretch = (size as f64 / trial.size? as f64).max(1.0);
        self.is_whole(trial).then_some((events as f64 * stretch * PAST_A_FAILURE) as u64)
    }

    pub fn settings(&self, trial: &Trial) -> TrialSettings {
        let (whole, levels_off, card) = (self.is_whole(trial), self.levels_off(trial), &trial.card);
        let room_bytes = (!card.overcommit).then(|| card.total_bytes.saturating_sub(card.held_bytes));
        let of_scout = self.settings.horizon.filter(|_| !whole && !levels_off);
        TrialSettings {
            follow: self.settings.follow.map(|follow| Follow { whole, room_bytes, ..follow }),
            horizon: of_scout.or(self.early_end(trial).map(Horizon::at)),
            levels_off,
            ..self.settings
        }
    }

    /// Its steps take their full time.
    pub fn for_a_real_card(&self) -> TrialSettings {
        let horizon = self.settings.horizon.filter(|_| self.settings.follow.is_none());
        TrialSettings { follow: None, horizon, ..self.settings }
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
    pub fn conclude(&mut self, trial: &Trial, run: &mut Run) {
        let (was_whole, was_levelled) = (self.is_whole(trial), self.levels_off(trial));
        let went_to_end = was_whole && (self.early_end(trial).is_none() || run.coverage.whole_run);
        run.is_final = went_to_end || !run.followed || (run.coverage.completed && !was_levelled);
        if run.fitted() && !was_whole && !was_levelled && !std::mem::replace(&mut self.has_scouted, true) {
            self.settings.horizon = run.horizon;
            self.is_always_whole = run.followed && run.horizon.is_none();
        }
        self.compares = self.compares.take().or(run.compares.take());
        run.caveats.extend(self.caveats.iter().cloned());
    }
}
