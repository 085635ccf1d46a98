//! What the other ranks put on one rank's card. It may grow with the size, so each size measures it again.

use std::collections::BTreeMap;

use memfit_device::Budget;
use memfit_launch::{Stray, Trial, Trials};
use memfit_protocol::Reach;

use crate::card::ChosenCard;
use crate::failure::Failure;

pub struct Strays {
    /// What the card has without them.
    clear: Budget,
    /// One rank's, and the bytes of all ranks.
    pub latest: (Stray, u64),
    by_size: BTreeMap<Option<u64>, (Stray, u64)>,
}

impl Strays {
    pub fn new(clear: Budget, size: Option<u64>, seen: (Stray, u64)) -> Self {
        Self { clear, latest: seen, by_size: BTreeMap::from([(size, seen)]) }
    }

    /// What they leave of the card at `size`.
    pub fn budget_at(
        &mut self,
        size: Option<u64>,
        trials: &Trials,
        card: &ChosenCard,
    ) -> Result<Budget, Failure> {
        if !self.by_size.contains_key(&size) {
            let mut straying = trials.branch();
            (straying.rank, straying.next_rank) = (Some(self.latest.0.rank), None);
            let run = straying.run(&Trial::new(size, Reach::Whole, card.null_card(self.clear)))?;
            let stray = run.stray.unwrap_or(Stray { bytes: 0, ..self.latest.0 });
            self.by_size.insert(size, (stray, card.strays_bytes(&run)));
        }
        self.latest = self.by_size[&size];
        Ok(self.clear.with_more_overhead(self.latest.1))
    }
}
