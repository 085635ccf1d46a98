//! `memfit_follow::Follower` as Python sees it.

use memfit_follow::{Event, Kind, Obstacle, Order, Phase, Reading, Why};
use memfit_protocol::{Cuts, TrialSettings};
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;

/// The probe's `allocator.Reading`.
type Figures = (u64, u64, u64, u64, u64);

fn reading((live, peak, ever, allocations, reserved): Figures) -> Reading {
    Reading { live, peak, ever, allocations, reserved }
}

fn obstacle(name: Option<&str>) -> PyResult<Option<Obstacle>> {
    let named =
        |name| Obstacle::named(name).ok_or_else(|| PyValueError::new_err(format!("no obstacle {name}")));
    name.map(named).transpose()
}

#[pyclass]
pub struct Follower {
    inner: memfit_follow::Follower,
    /// Those of the latest event.
    kind: Kind,
    why: Option<Why>,
    /// Where a library's trainer says so.
    #[pyo3(get, set)]
    planned_steps: Option<u64>,
}

/// Gives Python the follower's figures as attributes, beside the methods.
macro_rules! with_getters {
    (|$it:ident| { $($name:ident: $type:ty = $value:expr,)* } $($methods:tt)*) => {
        #[pymethods]
        impl Follower {
            $(#[getter] fn $name(&self) -> $type { let $it = &self.inner; $value })*
            $($methods)*
        }
    };
}

with_getters! {
    |it| {
        events: u64 = it.events,
        is_skipping: bool = it.is_skipping,
        has_skipped: bool = it.has_skipped,
        phase: &'static str = it.progress.phase.words(),
        steps: u64 = it.progress.steps(),
        step_under_way: u64 = it.progress.step_under_way(),
        steps_wanted: Option<u64> = it.progress.steps_wanted,
        optimizer_steps: u64 = it.progress.optimizer_steps,
        skipped_steps: u64 = it.progress.skipped_steps,
        backwards: u64 = it.progress.backwards,
        step_of_evaluation: Option<u64> = it.progress.step_of_evaluation,
        saw_evaluation: bool = it.progress.saw_evaluation(),
        was_cut: bool = it.progress.was_cut,
        is_training: bool = it.progress.phase.trains(),
        cuts_training: bool = it.progress.steps_wanted.is_some() && it.progress.cuts != Cuts::None,
        position: Vec<String> = it.progress.position(),
        usual_reason: &'static str = it.progress.usual_reason(),
        place_in_pass: Option<(u64, u64)> = it.progress.open_pass().and_then(|pass| Some((pass.batches - 1, pass.length?))),
        is_exact: bool = it.is_exact(),
        has_allowance: bool = it.bounds().has_allowance(),
        is_surprised: bool = it.is_surprised,
        share_run: f64 = it.bounds().spent_running,
        share_skipped: f64 = it.bounds().spent - it.bounds().spent_running,
        share_spent: f64 = it.bounds().share_spent(),
        has_settled: bool = it.has_settled(),
        is_past_overtime: bool = it.bounds().is_past_overtime(),
        costliest: Option<(u64, &'static str)> = it.costliest().map(|(site, why)| (site, why.words())),
    }

    /// `trial` is JSON, and "null" for a run that is left alone.
    #[new]
    fn new(trial: &str, foreseen: Vec<[u64; 2]>, is_recorded: bool) -> PyResult<Self> {
        let trial: Option<TrialSettings> =
            serde_json::from_str(trial).map_err(|error| PyValueError::new_err(error.to_string()))?;
        let mut inner = memfit_follow::Follower::new(trial.unwrap_or_default());
        (inner.foreseen, inner.is_recorded) = (foreseen, is_recorded);
        Ok(Self { inner, kind: Kind::Call, why: None, planned_steps: None })
    }

    fn on_call(&mut self, model: u64, is_training: bool, has_graph: bool) {
        self.inner.progress.on_call(model, is_training, has_graph);
    }

    fn on_backward(&mut self) {
        self.inner.progress.on_backward();
    }

    fn on_optimizer(&mut self) {
        self.inner.progress.has_optimizer = true;
    }

    fn before_step(&mut self) {
        self.inner.progress.phase = Phase::Update;
    }

    fn after_step(&mut self, is_new_step: bool) {
        self.inner.note_step(is_new_step);
    }

    fn has_trained_enough(&self, evaluation_may_follow: bool) -> bool {
        self.inner.has_trained_enough(evaluation_may_follow)
    }

    fn steps_per_pass(&self, accumulation: f64) -> u64 {
        self.inner.progress.steps_per_pass(accumulation)
    }

    fn begin_pass(&mut self, length: Option<u64>) -> u64 {
        self.inner.progress.begin_pass(length)
    }

    fn learn_purpose(&mut self, number: u64, is_at_end: bool) -> bool {
        self.inner.progress.learn_purpose(number, is_at_end)
    }

    fn cuts_pass(&self, number: u64) -> bool {
        self.inner.progress.cuts_pass(number)
    }

    fn count_batch(&mut self, number: u64) {
        self.inner.progress.count_batch(number);
    }

    fn end_pass(&mut self, number: u64) {
        self.inner.progress.end_pass(number);
    }

    fn note_cut(&mut self) {
        self.inner.progress.was_cut = true;
    }

    fn would_skip(&self, inputs: i64) -> bool {
        self.inner.would_skip(inputs.cast_unsigned())
    }

    /// Whether the event runs. `kind` is 0 for a call, 1 for a backward pass and 2 for an update. `lacked`
    /// tells of activations and of gradients.
    fn runs(&mut self, kind: usize, keys: (u64, i64), lacked: (bool, bool), figures: Figures, why_not: Option<&str>) -> PyResult<bool> {
        self.kind = [Kind::Call, Kind::Backward, Kind::Update][kind.min(2)];
        let (site, inputs) = (keys.0, keys.1.cast_unsigned());
        let event = Event { kind: self.kind, site, inputs, was_lacking: lacked.0 || lacked.1, lacked_activations: lacked.0, obstacle: obstacle(why_not)?, reading: reading(figures) };
        self.why = self.inner.decide(event);
        Ok(self.why.is_some())
    }

    fn note_run(&mut self, inputs: i64, start: Figures, end: Figures, why_not: Option<&str>) -> PyResult<bool> {
        Ok(self.inner.note_run(inputs.cast_unsigned(), reading(start), reading(end), obstacle(why_not)?))
    }

    fn note_layout(&mut self, layout: i64, work: f64) {
        self.inner.note_layout(layout.cast_unsigned(), work);
    }

    fn note_stand_in(&mut self, bytes: u64) {
        self.inner.note_stand_in(bytes);
    }

    fn note_late(&mut self, inputs: i64) {
        self.inner.note_late(inputs.cast_unsigned());
    }

    fn note_share_done(&mut self, done: Option<f64>) {
        self.inner.note_share_done(done);
    }

    fn charge(&mut self, work: f64, has_run: bool) {
        self.inner.charge(work, has_run);
    }

    fn order(&mut self) -> Option<&'static str> {
        Some(match self.inner.order(self.kind)? {
            Order::Look => "look",
            Order::Carry => "carry",
            Order::Stop => "stop",
            Order::StopInLoop => "stop-in-loop",
            Order::GiveUp => "give-up",
        })
    }

    /// Bytes a visit, and the visits so far.
    fn growth(&self, anywhere: bool) -> Option<(f64, u64)> {
        self.inner.growth(anywhere).map(|rate| (rate.bytes_a_visit, rate.visits))
    }

    fn horizon(&self, was_stopped: bool, shapes_varied: bool) -> Option<u64> {
        self.inner.horizon(was_stopped, shapes_varied).map(|horizon| horizon.events)
    }

    /// Notes the latest event, or with `None` the trial's end. Returns the lines of the stretches that have ended.
    fn log(&mut self, place: Option<&str>) -> Vec<String> {
        let step = self.inner.progress.step_under_way();
        match place {
            Some(place) => self.inner.log.note(self.why, step, place),
            None => self.inner.log.close(),
        }
        self.inner.log.take_lines()
    }
}
