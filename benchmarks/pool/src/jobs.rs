//! The requests that the contenders serve: from snapshots, or made up.

use std::collections::BTreeSet;
use std::path::Path;

use memfit_trace::{DeviceTrace, Event};

/// A block's slot is where the player keeps its address.
#[derive(Clone, Copy)]
pub enum Action {
    Allocate { slot: u32, bytes: usize, stream: usize },
    Free { slot: u32 },
}

/// After `setup`, `round` can be played again and again.
pub struct Job {
    pub name: String,
    pub slots: usize,
    pub setup: Vec<Action>,
    /// The trace's own events, which `round` begins with.
    pub events: usize,
    pub round: Vec<Action>,
}

impl Job {
    pub fn pairs(&self) -> usize {
        self.round.len() / 2
    }

    /// Played once from empty, as it was recorded.
    pub fn as_recorded(&self) -> impl Iterator<Item = &Action> {
        self.setup.iter().chain(&self.round[..self.events])
    }

    /// Blocks from before the trace are allocated first. A round ends by restoring the state that it began in.
    fn from_trace(name: String, trace: &DeviceTrace) -> Self {
        let allocate = |slot: u32| {
            let block = &trace.allocations[slot as usize];
            Action::Allocate { slot, bytes: block.bytes as usize, stream: block.stream as usize }
        };
        let mut early: Vec<u32> =
            (0..).zip(&trace.allocations).filter(|(_, block)| block.predates).map(|(slot, _)| slot).collect();
        early.sort_by_key(|slot| trace.allocations[*slot as usize].address);
        let at_start: BTreeSet<u32> = early.iter().copied().collect();
        let (mut live, mut round) = (at_start.clone(), Vec::new());
        for event in &trace.events {
            match *event {
                Event::Allocate(slot) if live.insert(slot) => round.push(allocate(slot)),
                Event::Free(slot) if live.remove(&slot) => round.push(Action::Free { slot }),
                _ => {}
            }
        }
        let events = round.len();
        round.extend(live.difference(&at_start).map(|&slot| Action::Free { slot }));
        round.extend(at_start.difference(&live).copied().map(allocate));
        Self {
            name,
            slots: trace.allocations.len(),
            setup: early.into_iter().map(allocate).collect(),
            events,
            round,
        }
    }

    /// Keeps `live` blocks of 512 B to 1 MiB, even in the logarithm, and replaces ones picked at random
    /// among `among` of them.
    pub fn churn(live: usize, among: usize, pairs: usize) -> Self {
        let mut state = 0x2545_f491_4f6c_dd1d_u64;
        let mut below = move |bound: usize| {
            state = state.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1);
            (state >> 33) as usize % bound
        };
        let picks: Vec<u32> = (0..pairs).map(|_| (below(among) * (live / among)) as u32).collect();
        let mut allocate = |slot| {
            let magnitude = 512 << below(11);
            Action::Allocate { slot, bytes: magnitude + below(magnitude), stream: 0 }
        };
        let setup = (0..live as u32).map(&mut allocate).collect();
        let round = picks.into_iter().flat_map(|slot| [Action::Free { slot }, allocate(slot)]).collect();
        Self { name: live.to_string(), slots: live, setup, events: 2 * pairs, round }
    }
}

/// The busiest device of each snapshot that has a history and does not contradict itself.
pub fn from_snapshots() -> Vec<Job> {
    let folder = std::env::var_os("MEMFIT_SHARED").map(|shared| Path::new(&shared).join("data/snapshots"));
    let entries = folder.and_then(|folder| folder.read_dir().ok()).into_iter().flatten().flatten();
    let paths: BTreeSet<_> = entries.map(|entry| entry.path()).collect();
    let jobs = paths.iter().filter(|path| path.extension() == Some("pickle".as_ref())).filter_map(|path| {
        let trace = memfit_trace::read_file(path).inspect_err(|error| eprintln!("Left out: {error}")).ok()?;
        let device = trace.devices.iter().max_by_key(|device| device.events.len())?;
        let is_usable = device.events.len() > 1 && !device.outline.inconsistent;
        is_usable.then_some(Job::from_trace(path.file_stem()?.to_string_lossy().into(), device))
    });
    jobs.collect()
}
