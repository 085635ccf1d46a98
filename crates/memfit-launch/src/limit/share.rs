//! A job's share of each card: its terms, its admission, and what the job did with it.

use std::ffi::{OsStr, OsString};
use std::io;
use std::os::fd::{AsRawFd, OwnedFd};
use std::path::Path;

use memfit_device::{Limit, LocalCard, Machine};
use memfit_ledger::{Blocked, Entry, Ledger, Patience, Record, Share, Terms, Usage};
use memfit_protocol::limit_links::uuid_number;
use memfit_protocol::variable::{LIMIT_DESCRIPTOR, LIMIT_JOB};

use super::library::Libraries;
use super::{RunError, bypass, frameworks};
use crate::Environment;

#[derive(Clone, Copy)]
pub struct Request {
    /// Without one, the job's use is only counted.
    pub limit: Option<Limit>,
    /// In place of each card's estimate.
    pub overhead_bytes: Option<u64>,
}

/// A card of the machine, and the job's terms on it.
#[derive(Clone)]
pub struct CardShare {
    pub card: LocalCard,
    pub terms: Terms,
}

impl CardShare {
    /// A hidden card has terms too, since a script can choose its own cards.
    fn new(card: LocalCard, request: Request) -> Result<Self, RunError> {
        let total = card.card.total_bytes;
        let overhead = request.overhead_bytes.unwrap_or(card.card.overhead_bytes);
        let limit = request.limit.map(|limit| limit.bytes_of(total));
        match limit.filter(|_| card.ordinal.is_some()) {
            Some(limit) if limit > total => {
                return Err(RunError::LargerThanCard { limit, total, card: card.card.driver_name });
            }
            Some(limit) if limit <= overhead => return Err(RunError::NothingUsable { limit, overhead }),
            _ => {}
        }
        let uuid = uuid_number(&card.uuid);
        let limit_bytes = limit.map(|limit| limit.min(total));
        Ok(Self { card, terms: Terms { uuid, limit_bytes, overhead_bytes: overhead } })
    }

    pub fn is_visible(&self) -> bool {
        self.card.ordinal.is_some()
    }
}

/// A job in the ledger.
pub struct Booking {
    pub cards: Vec<CardShare>,
    machine: Machine,
    ledger: Ledger,
    /// Before the entry, which stays in the ledger while these are open.
    inheritance: [OwnedFd; 2],
    entry: Entry,
}

/// What other users may know of a job: the names of its program and of its script.
fn public_name(words: &[String]) -> String {
    let is_script = |word: &&String| Path::new(word).is_file();
    let shown = words.first().into_iter().chain(words.get(1).filter(is_script));
    shown.map(|path| path.rsplit('/').next().unwrap_or_default()).collect::<Vec<_>>().join(" ")
}

impl Booking {
    /// Enters the job in the ledger, and adds the limit to its environment. It has yet to be admitted.
    pub fn open(
        request: Request,
        command: &[OsString],
        environment: &mut Environment,
    ) -> Result<Self, RunError> {
        let ledger = Ledger::of_this_machine();
        if environment
            .0
            .get(OsStr::new(LIMIT_JOB))
            .is_some_and(|outer| ledger.is_job_folder(Path::new(outer)))
        {
            return Err(RunError::Nested);
        }
        let machine = Machine::open()?;
        let cards = machine.cards()?.into_iter().map(|card| CardShare::new(card, request));
        let cards = cards.collect::<Result<Vec<_>, _>>()?;
        let libraries = Libraries::locate()?;

        let share = |card: &CardShare| Share {
            card: card.card.uuid.clone(),
            limit_bytes: card.terms.limit_bytes,
            is_booked: card.is_visible(),
        };
        let words = memfit_secrets::hide_in_command(command);
        let record = Record::new(&public_name(&words), cards.iter().map(share).collect());
        let terms: Vec<Terms> = cards.iter().map(|card| card.terms).collect();
        let entry = ledger.enter(record, &terms).map_err(|cause| unusable(&ledger, cause))?;
        entry.keep_command(&words.join(" ")).map_err(|cause| unusable(&ledger, cause))?;
        let inheritance = entry.inheritance().map_err(|cause| unusable(&ledger, cause))?;

        libraries.attach(entry.folder(), environment)?;
        environment.set(LIMIT_JOB, entry.folder());
        environment.set(LIMIT_DESCRIPTOR, inheritance[0].as_raw_fd().to_string());
        // The frameworks take one setting for all cards, so the smallest share that the job can see decides.
        let sizes = cards.iter().filter_map(|card| {
            let limit = card.terms.limit_bytes?;
            Some((!card.is_visible(), limit.checked_sub(card.terms.overhead_bytes)?, limit))
        });
        if let Some((_, usable, limit)) = sizes.min() {
            frameworks::add_defaults(environment, limit, usable);
        }
        Ok(Self { cards, machine, ledger, inheritance, entry })
    }

    pub fn try_admit(&mut self, patience: Patience) -> Result<Result<(), Blocked>, RunError> {
        let totals: Vec<u64> = self.cards.iter().map(|card| card.card.card.total_bytes).collect();
        self.entry.try_admit(&totals, patience).map_err(|cause| unusable(&self.ledger, cause))
    }

    /// For each card that is too full to honour the share, what is really free of it.
    pub fn shortfalls(&self) -> Vec<(&CardShare, u64)> {
        let cards = self.machine.cards().unwrap_or_default();
        let shortfalls = self.cards.iter().zip(cards).filter_map(|(share, now)| {
            let usable = share.terms.limit_bytes?.saturating_sub(share.terms.overhead_bytes);
            (share.is_visible() && now.free_bytes < usable).then_some((share, now.free_bytes))
        });
        shortfalls.collect()
    }

    /// Mends the job's entry, and gives a process of the job that has got round its limit.
    pub fn watch(&mut self) -> Option<u32> {
        // The job is no worse for a ledger that cannot be mended now, and the next call tries again.
        let _ = self.entry.heal();
        self.cards.iter().find(|card| card.terms.limit_bytes.is_some())?;
        bypass::find(&self.machine, self.entry.folder())
    }

    /// For each card. `None` if the job's accounts were removed.
    pub fn usage(&self) -> Option<Vec<Usage>> {
        self.entry.usage()
    }

    /// Says whether processes of the job live on, and so keep the share.
    pub fn close(self) -> bool {
        drop(self.inheritance);
        self.entry.leave()
    }
}

fn unusable(ledger: &Ledger, cause: io::Error) -> RunError {
    RunError::Ledger { entries: ledger.folder().to_owned(), jobs: ledger.jobs_folder().to_owned(), cause }
}
