//! The card that a question is about, and the null card that stands for it.

use std::path::Path;

use memfit_device::{Budget, Card, CardFile, Instance, LocalCard, MIB, Size};
use memfit_launch::{CardSpec, MAX_DEVICES, Run, Stray};
use memfit_protocol::{Caveat, Ranks, caveat};

use crate::calibrate::TOLERANCE;
use crate::failure::Failure;

/// Stands in a card's place with `--device cpu`.
pub const HOST_NAME: &str = "cpu";
/// Lends its architecture when only `--memory` is given and there is no local card.
const ASSUMED_CARD: &str = "rtx-4090";
/// What a context takes more when it loads every kernel at its start, as `CUDA_MODULE_LOADING=EAGER` has it do. Six
/// such runs in itu-rad/GPUMemNet show 1,429 MiB, where the table has 550.
const EVERY_KERNEL: u64 = 900 * MIB;

#[derive(Clone, Default)]
pub struct CardChoice {
    /// Names of cards, instances or card files, or `all`. With none, it is the local card.
    pub gpu: Vec<String>,
    pub gpu_count: Option<u32>,
    pub memory: Option<u64>,
    pub overhead: Option<u64>,
    pub workspace: Option<u64>,
    pub host_memory: Option<u64>,
}

pub struct ChosenCard {
    /// With `--memory` and `--overhead` applied.
    pub card: Card,
    /// What is free, if the card is the local one and no size was given.
    pub free_bytes: Option<u64>,
    pub caveats: Vec<Caveat>,
    /// The ranks of the job, each of which has such a card.
    pub world_size: u32,
    pub instance: Option<&'static Instance>,
    pub host_memory: Option<HostMemory>,
    /// `--overhead` stands for NCCL's buffers too.
    has_given_overhead: bool,
    workspace_bytes: Option<u64>,
    pub(crate) devices: u32,
}

/// The RAM of the machine that will run the job.
#[derive(Clone, Copy)]
pub enum HostMemory {
    Given(u64),
    Of(&'static Instance),
    /// What is available beside the local card.
    Local(u64),
}

impl HostMemory {
    pub fn bytes(self) -> u64 {
        match self {
            Self::Given(bytes) | Self::Local(bytes) => bytes,
            // The kernel, the system and the CUDA driver have some of what a cloud lists.
            Self::Of(instance) => instance.host_bytes() / 10 * 9,
        }
    }
}

/// A card, before the flags that change it.
#[derive(Default)]
struct Found {
    card: Card,
    free_bytes: Option<u64>,
    instance: Option<&'static Instance>,
    has_measured_overhead: bool,
    caveats: Vec<Caveat>,
}

impl Found {
    fn named(typed: &str) -> Result<Self, Failure> {
        let (instance, path) = (Instance::named(typed), Path::new(typed));
        let is_path =
            typed.contains('/') || path.extension().is_some_and(|it| it.eq_ignore_ascii_case("json"));
        match Card::named(instance.map_or(typed, |instance| &instance.card)) {
            Ok(card) if !is_path => Ok(Self { card, instance, ..Self::default() }),
            Err(error) if !is_path && !path.exists() => {
                Err(Failure::bad_input("unknown-gpu", error.to_string()))
            }
            _ => {
                let file = CardFile::read(path)
                    .map_err(|error| Failure::bad_input("bad-card-file", format!("{typed} {error}")))?;
                let percent = format!("{:.0}", file.worst_excess * 100.0);
                let caveats =
                    Vec::from_iter((file.worst_excess > TOLERANCE).then(|| caveat::card_disagreed(percent)));
                Ok(Self { card: file.card(), has_measured_overhead: true, caveats, ..Self::default() })
            }
        }
    }

    /// With `is_resized`, what is free does not count, and there need be no card.
    fn local(is_resized: bool) -> Result<Self, Failure> {
        let local = match LocalCard::first_visible() {
            Ok(local) => local,
            Err(_) if is_resized => {
                return Ok(Self {
                    caveats: vec![caveat::card_unnamed(ASSUMED_CARD)],
                    ..Self::named(ASSUMED_CARD)?
                });
            }
            Err(reason) => {
                let message =
                    format!("{reason}; name a card, as in --gpu rtx-4090 (`memfit gpus` lists them)");
                return Err(Failure::bad_input("no-card", message));
            }
        };
        let name = &local.card.driver_name;
        let mut caveats =
            Vec::from_iter(local.modelled_on.map(|similar| caveat::card_modelled(name, similar)));
        let promised = memfit_ledger::Ledger::of_this_machine().promised_unused_bytes(&local.uuid);
        if promised > 0 && !is_resized {
            caveats.push(caveat::shares_promised(Size(promised)));
        }
        let free_bytes = Some(local.free_bytes.saturating_sub(promised));
        Ok(Self { card: local.card, free_bytes, caveats, ..Self::default() })
    }
}

impl CardChoice {
    /// The same choice for each card of a list. `None` if there is no list.
    pub(crate) fn each_of_list(&self) -> Option<Vec<Self>> {
        let names = match &self.gpu[..] {
            [name] if name.eq_ignore_ascii_case("all") => Card::all().map(|card| card.name).collect(),
            [] | [_] => return None,
            names => names.to_vec(),
        };
        Some(names.into_iter().map(|name| Self { gpu: vec![name], ..self.clone() }).collect())
    }

    pub(crate) fn choose(&self, ranks: Option<Ranks>) -> Result<ChosenCard, Failure> {
        if self.each_of_list().is_some() {
            return Err(Failure::usage("only `memfit fit` takes a list of cards; name one"));
        }
        let found =
            self.gpu.first().map_or_else(|| Found::local(self.memory.is_some()), |name| Found::named(name));
        let Found { mut card, mut free_bytes, instance, has_measured_overhead, mut caveats } = found?;
        if let Some(memory) = self.memory {
            (card.total_bytes, free_bytes) = (memory, None);
        } else if card.total_is_estimated {
            caveats.push(caveat::total_estimated(&card.name));
        }
        if let Some(overhead) = self.overhead {
            card.overhead_bytes = overhead;
        } else if !has_measured_overhead {
            card.overhead_bytes += eager_loading_bytes();
            caveats.push(caveat::overhead_estimated(Size(card.overhead_bytes)));
        }
        let beside_card = || free_bytes.and_then(|_| memfit_launch::pool::available_ram_bytes());
        let host_memory = (self.host_memory.map(HostMemory::Given))
            .or(instance.map(HostMemory::Of))
            .or_else(|| beside_card().map(HostMemory::Local));
        caveats.extend(ranks.map(|ranks| caveat::one_rank(ranks.world_size)));
        let for_ranks = ranks.map_or(1, |ranks| ranks.ranks_per_node.min(MAX_DEVICES as u32));
        let devices = self.gpu_count.or(instance.map(|instance| instance.count)).unwrap_or(for_ranks);
        let world_size = ranks.map_or(1, |ranks| ranks.world_size);
        Ok(ChosenCard {
            card,
            free_bytes,
            caveats,
            world_size,
            instance,
            host_memory,
            has_given_overhead: self.overhead.is_some(),
            workspace_bytes: self.workspace,
            devices,
        })
    }

    /// The host's RAM in a card's place, for `--device cpu`.
    pub(crate) fn choose_host(&self) -> Result<ChosenCard, Failure> {
        if !self.gpu.is_empty() || self.workspace.is_some_and(|bytes| bytes > 0) {
            let message = "--gpu and --workspace describe a card; leave them out with --device cpu";
            return Err(Failure::usage(message));
        }
        let available = memfit_launch::pool::available_ram_bytes();
        let total_bytes = self.memory.or(available).ok_or_else(|| {
            Failure::bad_input("no-memory", "this machine does not say how much RAM it has; give --memory")
        })?;
        let card = Card {
            name: HOST_NAME.to_owned(),
            driver_name: HOST_NAME.to_owned(),
            total_bytes,
            overhead_bytes: self.overhead.unwrap_or(0),
            ..Card::default()
        };
        let free_bytes = available.filter(|_| self.memory.is_none());
        Ok(ChosenCard {
            card,
            free_bytes,
            caveats: Vec::new(),
            world_size: 1,
            instance: None,
            host_memory: self.host_memory.map(HostMemory::Given),
            has_given_overhead: true,
            workspace_bytes: None,
            devices: 1,
        })
    }
}

fn eager_loading_bytes() -> u64 {
    let is_eager = std::env::var_os("CUDA_MODULE_LOADING").is_some_and(|it| it.eq_ignore_ascii_case("eager"));
    if is_eager { EVERY_KERNEL } else { 0 }
}

pub fn stray_caveat(Stray { rank, device, bytes }: Stray, total_bytes: u64, has_room: bool) -> Caveat {
    let words = if has_room { caveat::wrong_device } else { caveat::wrong_device_overflows };
    words(rank, Size(bytes), device, Size(total_bytes))
}

impl ChosenCard {
    /// The local card counts with what is free on it.
    pub fn room(&self) -> u64 {
        self.free_bytes.unwrap_or(self.card.total_bytes)
    }

    /// Another card for the same job.
    pub fn in_place(&self, mut card: Card) -> Self {
        card.overhead_bytes += eager_loading_bytes();
        let host_memory = self.host_memory.filter(|it| matches!(it, HostMemory::Given(_)));
        Self {
            card,
            free_bytes: None,
            caveats: Vec::new(),
            instance: None,
            host_memory,
            has_given_overhead: false,
            ..*self
        }
    }

    /// The cards that are as new, and whose budget holds `needed_bytes`. The smallest comes first.
    pub fn larger_ones(&self, fraction: f64, needed_bytes: u64) -> Vec<Self> {
        let own = self.card.capability.min((8, 0));
        let mut cards: Vec<_> = Card::all()
            .filter(|card| card.capability >= own && !card.driver_name.contains(" MIG "))
            .map(|card| self.in_place(card))
            .filter(|card| card.budget(fraction).is_ok_and(|budget| budget.bytes() >= needed_bytes))
            .collect();
        // Of cards of one size on the box, those that have been measured are the better known.
        cards.sort_by_key(|card| {
            (card.card.total_bytes >> 32, card.card.total_is_estimated, card.card.capability)
        });
        cards
    }

    /// `nccl_bytes` is what a run showed NCCL to take.
    pub fn for_trace(&self, nccl_bytes: u64) -> memfit_trace::Card {
        let Card { name, overhead_bytes, .. } = self.card.clone();
        memfit_trace::Card { name, total_bytes: self.room(), overhead_bytes: overhead_bytes + nccl_bytes }
    }

    /// What one card gets if each other rank of the node strays as `run` did, with a context of its own there.
    pub fn strays_bytes(&self, run: &Run) -> u64 {
        let others = u64::from(run.off_card.ranks.max(2) - 1);
        run.stray.map_or(0, |stray| others * (stray.bytes + self.card.overhead_bytes))
    }

    /// Judges by the tensors of `own`, a run of the rank whose card it is, with no trial on the fuller card.
    pub fn caveat_on_strays(&self, run: &Run, own: &Run) -> Option<Caveat> {
        let (total, beside) = (self.strays_bytes(run), self.card.overhead_bytes + own.nccl_bytes);
        let has_room = total + beside + own.peaks.peak_allocated_bytes <= self.room();
        run.stray.map(|stray| stray_caveat(stray, total, has_room))
    }

    pub fn budget(&self, fraction: f64) -> Result<Budget, Failure> {
        let memory_bytes = self.room();
        let budget = Budget { memory_bytes, fraction, overhead_bytes: self.card.overhead_bytes };
        if budget.bytes() == 0 {
            let next_step = if self.free_bytes.is_some() && self.card.name != HOST_NAME {
                "free the card or name one with --gpu"
            } else {
                "raise --memory"
            };
            let message = format!(
                "{} × {fraction} leaves nothing after {} of overhead; {next_step}, or lower --overhead",
                Size(memory_bytes),
                Size(budget.overhead_bytes)
            );
            return Err(Failure::bad_input("no-budget", message));
        }
        Ok(budget)
    }

    /// A null card that reports its true total, with everything outside `budget` already in use.
    pub fn null_card(&self, budget: Budget) -> CardSpec {
        CardSpec {
            name: self.card.driver_name.clone(),
            capability: self.card.capability,
            multiprocessors: self.card.multiprocessors,
            total_bytes: self.card.total_bytes,
            held_bytes: self.card.total_bytes.saturating_sub(budget.bytes()),
            workspace_bytes: self.workspace_bytes,
            devices: self.devices,
            overcommit: false,
            charges_nccl: !self.has_given_overhead,
        }
    }

    /// The same, but it refuses nothing.
    pub fn unlimited(&self, budget: Budget) -> CardSpec {
        CardSpec { overcommit: true, ..self.null_card(budget) }
    }
}
