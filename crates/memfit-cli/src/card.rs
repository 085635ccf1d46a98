//! The flags that choose a card, and the null card that they describe.

use memfit_device::{Budget, Card, LocalCard, Size, parse_size};
use memfit_launch::CardSpec;
use memfit_report::fit::HOST_NAME;
use memfit_trace::Caveat;

use crate::failure::Failure;

/// Lends its architecture when only `--memory` is given and there is no local card.
const ASSUMED_CARD: &str = "rtx-4090";

#[derive(Clone, clap::Args)]
#[command(next_help_heading = "Card")]
pub struct CardArguments {
    /// A card from `memfit gpus` [default: the local card and its free memory]
    #[arg(long, value_name = "NAME")]
    pub gpu: Option<String>,
    /// The card's size, or with --device cpu the RAM, such as 8GiB
    #[arg(long, value_name = "SIZE", value_parser = parse_size, allow_hyphen_values = true)]
    memory: Option<u64>,
    /// The allowance for the CUDA context and libraries [default: the card's estimate]
    #[arg(long, value_name = "SIZE", value_parser = parse_size, allow_hyphen_values = true)]
    overhead: Option<u64>,
    /// What cuDNN asks for in each convolution
    #[arg(long, value_name = "SIZE", value_parser = parse_size, allow_hyphen_values = true, default_value = "0")]
    workspace: u64,
}

pub struct ChosenCard {
    /// With `--memory` and `--overhead` applied.
    pub card: Card,
    /// What is free, if the card is the local one and no size was given.
    pub free_bytes: Option<u64>,
    pub caveats: Vec<Caveat>,
    workspace_bytes: u64,
}

impl CardArguments {
    pub fn choose(&self) -> Result<ChosenCard, Failure> {
        let named =
            |name| Card::named(name).map_err(|error| Failure::bad_input("unknown-gpu", error.to_string()));
        let mut caveats = Vec::new();
        let (mut card, mut free_bytes) = match self.gpu.as_deref().ok_or_else(LocalCard::first_visible) {
            Ok(name) => (named(name)?, None),
            Err(Ok(local)) => {
                caveats.extend(local.modelled_on.map(|similar| {
                    let message = format!(
                        "{} is not in memfit's table, so its multiprocessors and overhead are those of {similar}.",
                        local.card.driver_name
                    );
                    Caveat::new("card-assumed", message)
                }));
                (local.card, Some(local.free_bytes))
            }
            Err(Err(_)) if self.memory.is_some() => {
                let message = format!(
                    "No card was named, so kernels were chosen as for {ASSUMED_CARD}. \
                     Older cards can need far more for attention; name yours with --gpu."
                );
                caveats.push(Caveat::new("card-assumed", message));
                (named(ASSUMED_CARD)?, None)
            }
            Err(Err(reason)) => {
                let message =
                    format!("{reason}; name a card, as in --gpu rtx-4090 (`memfit gpus` lists them)");
                return Err(Failure::bad_input("no-card", message));
            }
        };
        if let Some(memory) = self.memory {
            (card.total_bytes, free_bytes) = (memory, None);
        }
        match self.overhead {
            Some(overhead) => card.overhead_bytes = overhead,
            None => caveats.push(Caveat::new(
                "overhead-estimated",
                format!(
                    "The CUDA context and libraries are an estimate of {}. --overhead sets another.",
                    Size(card.overhead_bytes)
                ),
            )),
        }
        Ok(ChosenCard { card, free_bytes, caveats, workspace_bytes: self.workspace })
    }

    /// The host's RAM in a card's place, for `--device cpu`.
    pub fn choose_host(&self) -> Result<ChosenCard, Failure> {
        if self.gpu.is_some() || self.workspace > 0 {
            let message = "--gpu and --workspace describe a card; leave them out with --device cpu";
            return Err(Failure::bad_input("usage", message));
        }
        let available = memfit_launch::pool::available_ram_bytes();
        let total_bytes = self.memory.or(available).ok_or_else(|| {
            Failure::bad_input("no-memory", "this machine does not say how much RAM it has; give --memory")
        })?;
        let card = Card {
            name: HOST_NAME.to_owned(),
            driver_name: HOST_NAME.to_owned(),
            capability: (0, 0),
            multiprocessors: 0,
            total_bytes,
            overhead_bytes: self.overhead.unwrap_or(0),
        };
        let free_bytes = available.filter(|_| self.memory.is_none());
        Ok(ChosenCard { card, free_bytes, caveats: Vec::new(), workspace_bytes: 0 })
    }
}

impl ChosenCard {
    pub fn budget(&self, fraction: f64) -> Result<Budget, Failure> {
        let memory_bytes = self.free_bytes.unwrap_or(self.card.total_bytes);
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
            devices: 1,
            overcommit: false,
        }
    }
}
