//! Infers what a snapshot does not record: its phases, its steps and the category of each allocation.

use std::collections::HashMap;

use memfit_trace::{Category, Event, EventIndex, Phase};

use super::lifetimes::{Life, Lifetimes, NEVER};
use super::sites::{Activity, Sites};

/// An unbroken run of allocations from one activity, by the moments just after its first and its last.
#[derive(Clone, Copy)]
struct Stretch {
    activity: Activity,
    first: EventIndex,
    last: EventIndex,
}

pub(super) struct Inference {
    /// By allocation: the recorded category, or else the inferred one.
    pub categories: Vec<Category>,
    /// As recorded, if the trace has any.
    pub steps: Vec<EventIndex>,
    pub phases: Vec<Phase>,
    /// Where the job's main loop comes round: at optimizer steps, or else at backward or forward passes.
    pub rounds: Vec<EventIndex>,
}

pub(super) fn infer(lifetimes: &Lifetimes, sites: &Sites) -> Inference {
    let device = lifetimes.device;
    let reader = Reader::new(lifetimes, sites);
    let mut categories: Vec<Category> = (lifetimes.iter())
        .map(|(_, allocation, life)| {
            allocation.category.unwrap_or_else(|| reader.category(sites.activity(allocation.stack), life))
        })
        .collect();
    reader.match_to_gradients(lifetimes, &mut categories);

    let ends = |activity| -> Vec<EventIndex> {
        reader
            .stretches
            .iter()
            .filter(|stretch| stretch.activity == activity)
            .map(|stretch| stretch.last)
            .collect()
    };
    let is_recorded = !device.outline.phases.is_empty() || !device.outline.steps.is_empty();
    let (steps, phases) = if is_recorded {
        (device.outline.steps.clone(), device.outline.phases.clone())
    } else {
        (ends(Activity::Optimizer), reader.phases())
    };
    // An optimizer that works in place shows only its first step.
    let rounds = [ends(Activity::Forward), ends(Activity::Backward), steps.clone()];
    let rounds = rounds.into_iter().rfind(|rounds| rounds.len() >= 3).unwrap_or_default();
    let steps =
        if is_recorded || steps.len() + 1 >= ends(Activity::Backward).len() { steps } else { Vec::new() };
    Inference { categories, steps, phases, rounds }
}

struct Reader {
    stretches: Vec<Stretch>,
}

impl Reader {
    fn new(lifetimes: &Lifetimes, sites: &Sites) -> Self {
        let device = lifetimes.device;
        let mut stretches: Vec<Stretch> = Vec::new();
        let mut has_stacks = false;
        for (moment, event) in (1..).zip(&device.events) {
            let Event::Allocate(id) = *event else { continue };
            let activity = match sites.activity(device.allocations[id as usize].stack) {
                Activity::Workspace => continue,
                Activity::Unknown if has_stacks => Activity::Backward,
                Activity::Data => Activity::Other,
                activity => activity,
            };
            has_stacks |= activity != Activity::Unknown;
            match stretches.last_mut() {
                Some(stretch) if stretch.activity == activity => stretch.last = moment,
                _ => stretches.push(Stretch { activity, first: moment, last: moment }),
            }
        }
        Self { stretches }
    }

    fn phases(&self) -> Vec<Phase> {
        let phase = |stretch: &Stretch| {
            let name = match stretch.activity {
                Activity::ModelSetup | Activity::OptimizerSetup => "setup",
                Activity::Forward => "forward",
                Activity::Backward => "backward",
                Activity::Optimizer => "optimizer",
                _ => return None,
            };
            Some(Phase { event: stretch.first - 1, name: name.to_owned() })
        };
        let mut phases: Vec<Phase> = self.stretches.iter().filter_map(phase).collect();
        phases.dedup_by(|later, earlier| later.name == earlier.name);
        phases
    }

    /// The position of the stretch that began last before a moment.
    fn at(&self, moment: EventIndex) -> Option<usize> {
        self.stretches.partition_point(|stretch| stretch.first <= moment).checked_sub(1)
    }

    fn activity_of(&self, position: usize) -> Option<Activity> {
        self.stretches.get(position).map(|stretch| stretch.activity)
    }

    fn category(&self, activity: Activity, life: Life) -> Category {
        let dies_in_backward = life.died != NEVER
            && self.at(life.died).is_some_and(|at| {
                self.stretches[at].activity == Activity::Backward && life.died < self.stretches[at].last
            });
        let Some(position) = self.at(life.born) else {
            return match activity {
                Activity::ModelSetup => Category::Parameters,
                Activity::Optimizer | Activity::OptimizerSetup => Category::Optimizer,
                Activity::Backward => Category::Gradients,
                Activity::Forward => Category::Activations,
                Activity::Data => Category::Inputs,
                _ if dies_in_backward => Category::Activations,
                _ => Category::Other,
            };
        };
        let stretch = self.stretches[position];
        let next = self.stretches.get(position + 1);
        let lasts = next.map_or(life.died == NEVER, |next| life.died > next.first);
        let lasting = |category| if lasts { category } else { Category::Temporaries };
        // The loss is often computed between the two passes.
        let backward_follows =
            [1, 2].iter().any(|ahead| self.activity_of(position + ahead) == Some(Activity::Backward));
        match (activity, stretch.activity) {
            (Activity::Workspace, _) | (_, Activity::Unknown) => Category::Other,
            (Activity::Data, _) => Category::Inputs,
            (_, Activity::ModelSetup) => lasting(Category::Parameters),
            (_, Activity::Optimizer | Activity::OptimizerSetup) => lasting(Category::Optimizer),
            (_, Activity::Backward) if life.died > stretch.last => Category::Gradients,
            (_, Activity::Backward) => Category::Temporaries,
            (_, Activity::Forward) if backward_follows => lasting(Category::Activations),
            // A kernel's scratch space is freed before anything else is allocated.
            (_, Activity::Forward) if life.died - life.born <= 2 => Category::Temporaries,
            (_, Activity::Forward) => Category::Activations,
            _ if !lasts => Category::Temporaries,
            _ if self.activity_of(position + 1) == Some(Activity::Backward) && dies_in_backward => {
                Category::Activations
            }
            _ if self.activity_of(position + 1) == Some(Activity::Forward)
                && (position > 1 || life.died != NEVER) =>
            {
                Category::Inputs
            }
            _ => Category::Other,
        }
    }

    /// A lasting block of unknown use that has a gradient's size is taken for its parameter,
    /// and up to two more for the optimizer's state.
    fn match_to_gradients(&self, lifetimes: &Lifetimes, categories: &mut [Category]) {
        let passes = self.stretches.iter().filter(|stretch| stretch.activity == Activity::Backward);
        let Some(pass) = passes.rev().max_by_key(|stretch| stretch.last - stretch.first) else { return };
        let first_pass = self
            .stretches
            .iter()
            .find(|stretch| matches!(stretch.activity, Activity::Forward | Activity::Backward));
        let setup_end = first_pass.map_or(0, |stretch| stretch.first);
        // By size: how many parameters and states are yet to be found.
        let mut wanted: HashMap<u64, (i64, i64)> = HashMap::new();
        for (id, allocation) in lifetimes.live_at(pass.last) {
            let (parameters, states) = match categories[id] {
                Category::Gradients => (1, 2),
                Category::Parameters => (-1, 0),
                Category::Optimizer => (0, -1),
                _ => continue,
            };
            let entry = wanted.entry(allocation.bytes).or_default();
            *entry = (entry.0 + parameters, entry.1 + states);
        }
        for (id, allocation, life) in lifetimes.iter() {
            let is_open = allocation.category.is_none() && categories[id] == Category::Other;
            if is_open && life.born < setup_end && life.died > pass.last {
                match wanted.get_mut(&allocation.bytes) {
                    Some((parameters @ 1.., _)) if life.died == NEVER => {
                        (*parameters, categories[id]) = (*parameters - 1, Category::Parameters);
                    }
                    Some((_, states @ 1..)) if allocation.predates => {
                        (*states, categories[id]) = (*states - 1, Category::Optimizer);
                    }
                    _ => {}
                }
            }
        }
    }
}
