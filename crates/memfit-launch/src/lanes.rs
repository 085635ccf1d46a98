//! Runs trials side by side, cold or forked.
//!
//! Each [`Trials`](crate::Trials) waits for one run at a time, and may name some that it is likely to want next. Those
//! get the lanes that are idle, and are used only if just the same run is then asked for. So no answer depends on the
//! count of lanes. There is no thread of its own here: whoever waits moves all lanes on.

use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use memfit_device::GIB;
use memfit_protocol::{Caveat, Horizon, Standing, file, variable};

use crate::lane::{Description, Ended, Lane, Start};
use crate::pool::available_ram_bytes;
use crate::session::{POLL, Session};
use crate::warm::{Scout, WarmParent};
use crate::{Ending, Error, Run, Unfinished};

/// A forked trial counts as the same as a cold one if their peaks are within one part in this many.
const AGREEMENT: u64 = 1000;
/// A further run needs this much RAM beyond what each has taken so far.
const SPARE_RAM: u64 = GIB;
/// For a run to sum up once the wait has ended, and for one that has a recording to save.
const PATIENCE: (Duration, Duration) = (Duration::from_secs(3), Duration::from_secs(20));
/// The owner of the run that checks forking.
const CHECKER: u64 = 0;

struct Task {
    number: u64,
    owner: u64,
    run: Description,
    /// Its owner waits for it.
    is_wanted: bool,
    /// It was started before that.
    is_early: bool,
    ended: Option<Ended>,
}

/// How a run began: whether it fitted, and its peak.
type Beginning = (bool, u64);

fn beginning(run: &Run) -> Beginning {
    run.opening.map_or((run.fitted(), run.peaks.peak_requested_bytes), |opening| (true, opening.peak_bytes))
}

#[derive(Default)]
struct State {
    lanes: Vec<Lane>,
    tasks: Vec<Task>,
    numbers: u64,
    most_lanes: usize,
    may_fork: bool,
    scout: Option<Scout>,
    /// A parent imports libraries in one go, so a script that patches one before it imports the next could behave
    /// differently there. Forked runs count once a repeat of the scout has begun like this.
    expected: Option<Beginning>,
    are_forks_trusted: bool,
    forked_runs: u32,
    /// What was available before any run, and the most that has since gone for each lane.
    first_ram_bytes: u64,
    lane_ram_bytes: u64,
}

pub struct Lanes {
    /// Before the session, so that all jobs end before its scratch folder goes.
    state: Mutex<State>,
    pub session: Session,
    pub count: usize,
}

impl Lanes {
    /// Warm parents pay only if runs `are_many`.
    pub fn new(session: Session, jobs: usize, are_many: bool) -> Self {
        let may_fork = are_many
            && session.command.can_be_forked()
            && std::env::var_os(variable::NO_FORK).is_none_or(|value| value.is_empty());
        // Real runs on the CPU fill the machine's RAM, and the job's output would be mixed.
        let is_alone = session.on_host || session.echo.is_some() || !session.sandbox.keeps_jobs_apart();
        let count = if is_alone { 1 } else { jobs.max(1) };
        let first_ram_bytes = available_ram_bytes().unwrap_or(0);
        let state = State { most_lanes: count, may_fork, first_ram_bytes, ..State::default() };
        Self { state: Mutex::new(state), session, count }
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn new_owner(&self) -> u64 {
        self.state().new_number()
    }

    pub fn forget(&self, owner: u64) {
        self.state().tasks.retain(|task| task.owner != owner);
    }

    pub fn forked_runs(&self) -> u32 {
        self.state().forked_runs
    }

    /// The first of `runs` is waited for, and the others are likely to follow. `caveats` are those of the run, however
    /// it ends.
    pub fn run(
        &self,
        owner: u64,
        runs: &[Description],
        watch: &dyn Fn(Standing),
        caveats: &mut Vec<Caveat>,
    ) -> Result<Run, Error> {
        let task = self.state().ask(owner, runs);
        let mut shown = None;
        loop {
            let mut state = self.state();
            if let Err(error) = self.session.check_still_wanted() {
                return Err(state.give_up(&self.session, task, error, caveats));
            }
            state.advance(&self.session)?;
            if let Some(Ended { result: Some(result), caveats: own, .. }) = state.take(&self.session, task) {
                *caveats = own;
                return result;
            }
            let standing = state.lane_of(task).and_then(|lane| lane.busy.as_ref()?.folder.standing());
            drop(state);
            standing.filter(|now| shown.replace(*now) != Some(*now)).map(watch);
            std::thread::sleep(POLL / 2);
        }
    }
}

impl State {
    fn new_number(&mut self) -> u64 {
        self.numbers += 1;
        self.numbers
    }

    /// Returns the number of the first.
    fn ask(&mut self, owner: u64, runs: &[Description]) -> u64 {
        let (mut own, others): (Vec<_>, _) = self.tasks.drain(..).partition(|task| task.owner == owner);
        self.tasks = others;
        let first = self.tasks.len();
        for (place, run) in runs.iter().enumerate().filter(|(place, run)| !runs[..*place].contains(run)) {
            let known = own.extract_if(.., |task| task.run == *run).next();
            let (number, run) = (self.new_number(), run.clone());
            let task =
                known.unwrap_or(Task { number, owner, run, is_wanted: false, is_early: false, ended: None });
            self.tasks.push(Task { is_wanted: place == 0, ..task });
        }
        self.tasks[first].number
    }

    fn lane_of(&mut self, task: u64) -> Option<&mut Lane> {
        self.lanes.iter_mut().find(|lane| lane.busy.as_ref().is_some_and(|busy| busy.task == task))
    }

    fn is_running(&self, task: &Task) -> bool {
        self.lanes.iter().flat_map(|lane| &lane.busy).any(|busy| busy.task == task.number)
    }

    /// A result that turns out not to hold is thrown away, and its run made again.
    fn take(&mut self, session: &Session, number: u64) -> Option<Ended> {
        let is_checking = self.tasks.iter().any(|task| task.owner == CHECKER);
        let place = self.tasks.iter().position(|task| task.number == number)?;
        let task = &mut self.tasks[place];
        let is_forked = task.ended.as_ref()?.start == Start::Forked;
        if is_forked && is_checking {
            return None;
        }
        let ended = task.ended.take()?;
        let was_too_early = std::mem::take(&mut task.is_early) && ranks_take_turns(session, &task.run);
        if was_too_early || (is_forked && !self.are_forks_trusted) {
            return None;
        }
        self.tasks.remove(place);
        self.forked_runs += u32::from(is_forked);
        Some(ended)
    }

    fn advance(&mut self, session: &Session) -> Result<(), Error> {
        for place in 0..self.lanes.len() {
            let lane = &mut self.lanes[place];
            let is_unwanted =
                lane.busy.as_ref().is_some_and(|busy| self.tasks.iter().all(|it| it.number != busy.task));
            let ended =
                lane.look(session, self.scout.as_ref().is_some_and(|scout| scout.has_ended), is_unwanted)?;
            self.may_fork &= !lane.has_lost_parent;
            if let Some(ended) = ended {
                self.conclude(session, ended);
            }
        }
        if !self.may_fork {
            let is_checking = self.tasks.iter().any(|task| task.owner == CHECKER && self.is_running(task));
            self.tasks.retain(|task| task.owner != CHECKER || is_checking);
            self.lanes.iter_mut().filter(|lane| lane.busy.is_none()).for_each(|lane| lane.parent = None);
        }
        self.open_lanes(session)?;
        self.start_next(session)
    }

    fn conclude(&mut self, session: &Session, ended: Ended) {
        let place = self.tasks.iter().position(|task| task.number == ended.task);
        let run = ended.result.as_ref().and_then(|result| result.as_ref().ok());
        let run = run.filter(|run| !matches!(run.ending, Ending::Failed(_)));
        if ended.start == Start::Scout {
            // Forks of these parents would download the same again, so the next run has new ones.
            if let Some((run, place)) = run.zip(place).filter(|_| !session.sandbox.has_new_downloads()) {
                self.check_forking(self.tasks[place].run.clone(), run);
            } else {
                self.scout = None;
                self.lanes.iter_mut().for_each(|lane| lane.parent = None);
            }
        }
        let Some(place) = place else { return };
        if self.tasks[place].owner == CHECKER {
            self.are_forks_trusted = run.map(beginning).zip(self.expected).is_some_and(|(forked, cold)| {
                forked.0 == cold.0 && forked.1.abs_diff(cold.1) <= cold.1 / AGREEMENT
            });
            self.may_fork &= self.are_forks_trusted;
            self.forked_runs += 1;
            self.tasks.remove(place);
        } else if ended.result.is_some() {
            self.tasks[place].ended = Some(ended);
        }
    }

    fn check_forking(&mut self, mut repeat: Description, scouted: &Run) {
        if let Some(trial) = &mut repeat.settings.trial {
            let of_short = scouted.horizon.filter(|_| !trial.follow.is_some_and(|follow| follow.whole));
            trial.horizon =
                scouted.opening.map(|it| Horizon::right_at(it.events)).or(of_short).or(trial.horizon);
        }
        self.expected = Some(beginning(scouted));
        self.scout.iter_mut().for_each(|scout| scout.has_ended = true);
        self.ask(CHECKER, &[repeat]);
    }

    /// `None` while it has to wait for the scout.
    fn start_of(&self, session: &Session, run: &Description) -> Option<Start> {
        // The recorder hooks imports, and libraries read their rank as they are imported.
        let is_forkable = run.card.is_some()
            && !run.settings.explain
            && run.rank == session.rank
            && run.command.can_be_forked();
        match &self.scout {
            _ if !(is_forkable && self.may_fork) => Some(Start::Cold),
            None => Some(Start::Scout),
            Some(scout) => scout.has_ended.then_some(Start::Forked),
        }
    }

    fn open_lanes(&mut self, session: &Session) -> Result<(), Error> {
        let open = self.tasks.iter().filter(|task| task.ended.is_none());
        if open.clone().any(|task| !self.is_running(task) && ranks_take_turns(session, &task.run)) {
            self.most_lanes = 1;
        }
        // Once the scout has done its imports, the first parent's core is free for a second to do them.
        let has_imported = |lane: &Lane| {
            lane.busy.as_ref().is_some_and(|busy| busy.start == Start::Scout && self.may_fork)
                && lane.card.observe().is_ok_and(|seen| seen.used_cuda)
        };
        let is_short = self.lanes.len() < self.most_lanes
            && self.lanes.len() < open.count() + usize::from(self.lanes.iter().any(has_imported));
        if is_short && self.has_ram_for_more() {
            self.lanes.push(Lane::new(session)?);
        }
        let Some(scout) = self.scout.as_ref().filter(|_| self.may_fork) else { return Ok(()) };
        for lane in self.lanes.iter_mut().take(self.most_lanes).filter(|lane| lane.parent.is_none()) {
            lane.parent = Some(WarmParent::start(session, scout, &lane.card)?);
        }
        Ok(())
    }

    fn has_ram_for_more(&mut self) -> bool {
        let busy = self.lanes.iter().filter(|lane| lane.busy.is_some()).count() as u64;
        let Some(available) = (busy > 0).then(available_ram_bytes).flatten() else { return true };
        self.lane_ram_bytes = self.lane_ram_bytes.max(self.first_ram_bytes.saturating_sub(available) / busy);
        // Each of those that run may yet come to its peak.
        self.first_ram_bytes > (busy + 1) * (self.lane_ram_bytes + SPARE_RAM)
    }

    /// Runs that are waited for come first, the check before the others, and take the lanes of those that are not.
    fn start_next(&mut self, session: &Session) -> Result<(), Error> {
        let has_room = self.most_lanes == 1 || self.has_ram_for_more();
        let is_awaited =
            |owner| self.tasks.iter().any(|it| it.owner == owner && it.is_wanted && it.ended.is_none());
        let waiting = self
            .tasks
            .iter()
            .enumerate()
            .filter(|(_, task)| task.ended.is_none() && !self.is_running(task) && is_awaited(task.owner));
        let startable =
            waiting.filter_map(|(place, task)| Some((place, task, self.start_of(session, &task.run)?)));
        let next = startable.min_by_key(|(_, task, _)| (!task.is_wanted, task.owner != CHECKER));
        let Some((place, task, start)) = next else { return Ok(()) };
        let (number, is_wanted) = (task.number, task.is_wanted);
        let is_full = self.lanes.iter().filter(|lane| lane.busy.is_some()).count() >= self.most_lanes;
        let mut free = self.lanes.iter_mut().filter(|lane| lane.busy.is_none() && lane.can_start(start));
        if let Some(lane) = free.next().filter(|_| has_room && !is_full) {
            let task = &mut self.tasks[place];
            lane.start(session, number, &task.run, start)?;
            task.is_early = !is_wanted;
            if let Some(busy) = lane.busy.as_ref().filter(|_| start == Start::Scout) {
                let (command, folder) = (task.run.command.clone(), busy.folder.path.clone());
                self.scout = Some(Scout { command, folder, has_ended: false });
            }
        } else if is_wanted {
            self.make_way();
        }
        Ok(())
    }

    /// Stops a run that nobody waits for yet, unless one is being stopped.
    fn make_way(&mut self) {
        let mut running = self.lanes.iter().flat_map(|lane| &lane.busy);
        if running.all(|busy| self.tasks.iter().any(|task| task.number == busy.task))
            && let Some(place) = self.tasks.iter().rposition(|task| !task.is_wanted && self.is_running(task))
        {
            self.tasks.remove(place);
        }
    }

    /// Adds what is known of a run to the error that ends the wait for it.
    fn give_up(&mut self, session: &Session, task: u64, error: Error, caveats: &mut Vec<Caveat>) -> Error {
        // All at once, since each may take a moment.
        self.lanes.iter().flat_map(|lane| &lane.busy).for_each(|busy| drop(busy.folder.ask_to_stop()));
        let is_recorded = self.tasks.iter().any(|it| it.number == task && it.run.settings.explain);
        let is_task = |lane: &Lane| lane.busy.as_ref().map(|busy| busy.task == task);
        let mut known = Unfinished::default();
        if let Some(Lane { busy: Some(busy), card, .. }) =
            self.lanes.iter_mut().max_by_key(|lane| is_task(lane))
        {
            known.stood = busy.folder.wait_for_stop(if is_recorded { PATIENCE.1 } else { PATIENCE.0 });
            *caveats = busy.folder.caveats_so_far(card);
        }
        let has_summed_up =
            |lane: &&mut Lane| lane.busy.as_ref().is_some_and(|busy| busy.folder.was_stopped());
        let run = self.lane_of(task).filter(has_summed_up).and_then(|lane| lane.gather(session, None)?.ok());
        known.run = run.filter(|run| run.used_cuda).map(Box::new);
        match error {
            Error::Timeout(limit, _) => Error::Timeout(limit, known),
            Error::Interrupted(signal, _) => Error::Interrupted(signal, known),
            other => other,
        }
    }
}

/// A rank's run takes what the latest run of rank 0 has broadcast, so such a job's runs must keep their order.
fn ranks_take_turns(session: &Session, run: &Description) -> bool {
    session.rank.is_some()
        && file::matching(&run.settings.notes_folder, file::BROADCAST).is_ok_and(|files| !files.is_empty())
}
