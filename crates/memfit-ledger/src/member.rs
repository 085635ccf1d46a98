//! One process's place in its job's accounts.
//!
//! A process adds to its own figure first and sums all figures after, so of two that race at least one sees
//! the other. No process waits for another, and so none can be held up by one that is stopped or killed.

use std::os::fd::{AsRawFd, RawFd};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::time::{Duration, Instant};
use std::{io, thread};

use crate::accounts::{self, Accounts, SLOTS, Terms};
use crate::holder::{self, Holder};

/// Two processes that race for the last room may both step back, so a charge is tried again.
const TRIES: u64 = 4;
/// What a process left may count towards the peak for this long after its end.
const PEAK_SWEEP_MILLISECONDS: u64 = 10;

#[derive(Debug, PartialEq, Eq)]
pub struct Refused;

/// Methods that take a card panic unless it is below the number of [`Self::terms`].
pub struct Member {
    accounts: Accounts<'static>,
    folder: PathBuf,
    holder: Holder,
    slot: usize,
    joined: Instant,
    /// Since `joined`.
    swept_milliseconds: AtomicU64,
}

impl Member {
    pub fn join(folder: &Path) -> io::Result<Self> {
        let mut member = Self {
            accounts: accounts::map(folder)?,
            folder: folder.to_owned(),
            holder: Holder::create(folder)?,
            slot: 0,
            joined: Instant::now(),
            swept_milliseconds: AtomicU64::new(0),
        };
        member.sweep();
        let take = |slot: &AtomicU64| slot.compare_exchange(0, member.holder.id, SeqCst, SeqCst).is_ok();
        member.slot = (member.accounts.holders().iter().position(take)).ok_or_else(|| {
            io::Error::other(format!("more than {SLOTS} of its processes use CUDA at once"))
        })?;
        member.accounts.slots_taken().fetch_max(member.slot as u64 + 1, SeqCst);
        Ok(member)
    }

    /// A forked child must close this, or what its parent holds would count until both have ended.
    pub fn descriptor(&self) -> RawFd {
        self.holder.file.as_raw_fd()
    }

    pub fn terms(&self) -> Vec<Terms> {
        (0..self.accounts.card_count()).map(|card| self.accounts.card(card).terms()).collect()
    }

    /// Adds to this process's figure if the job stays within its limit.
    pub fn charge(&self, card: usize, bytes: u64) -> Result<(), Refused> {
        let account = self.accounts.card(card);
        let (own, limit) = (&account.bytes()[self.slot], account.limit());
        // Also keeps the figure from wrapping round.
        if bytes > limit.saturating_sub(own.load(SeqCst)).min(1 << 56) {
            return Err(Refused);
        }
        for attempt in 0..TRIES {
            own.fetch_add(bytes, SeqCst);
            if self.accounts.card(card).sum() <= limit {
                return Ok(());
            }
            own.fetch_sub(bytes, SeqCst);
            if attempt == 0 {
                self.sweep();
            } else {
                thread::sleep(Duration::from_micros(20 * attempt * (1 + self.slot as u64 % 8)));
            }
        }
        Err(Refused)
    }

    pub fn refund(&self, card: usize, bytes: u64) {
        self.accounts.card(card).bytes()[self.slot].fetch_sub(bytes, SeqCst);
    }

    /// Call this once the driver has granted what was charged.
    pub fn note_peak(&self, card: usize) {
        let account = self.accounts.card(card);
        let (mut sum, own) = (account.sum(), account.bytes()[self.slot].load(SeqCst));
        if sum <= account.peak().load(SeqCst) {
            return;
        }
        if sum > own && self.milliseconds() >= self.swept_milliseconds.load(Relaxed) + PEAK_SWEEP_MILLISECONDS
        {
            self.sweep();
            sum = account.sum();
        }
        // More than the limit includes another's charge that is being refused.
        account.peak().fetch_max(if sum <= account.limit() { sum } else { own.min(account.limit()) }, SeqCst);
    }

    pub fn note_refusal(&self, card: usize) {
        self.accounts.card(card).refusals().fetch_add(1, SeqCst);
    }

    /// What the job's living processes hold.
    pub fn used_bytes(&self, card: usize) -> u64 {
        self.sweep();
        self.accounts.card(card).sum()
    }

    /// If somebody has removed the job's folder, the living look dead too.
    fn has_folder(&self) -> bool {
        self.holder.file.metadata().is_ok_and(|holder| holder.nlink() > 0)
    }

    fn milliseconds(&self) -> u64 {
        self.joined.elapsed().as_millis() as u64
    }

    /// Frees the slots of dead processes. Each is ours while we clear it, so that our own death is no harm.
    fn sweep(&self) {
        for (slot, owner) in self.accounts.holders().iter().enumerate() {
            let id = owner.load(SeqCst);
            let is_dead = id != 0 && id != self.holder.id && !holder::is_alive(&self.folder, id);
            if is_dead
                && self.has_folder()
                && owner.compare_exchange(id, self.holder.id, SeqCst, SeqCst).is_ok()
            {
                for card in 0..self.accounts.card_count() {
                    self.accounts.card(card).bytes()[slot].store(0, SeqCst);
                }
                owner.store(0, SeqCst);
            }
        }
        self.swept_milliseconds.store(self.milliseconds(), Relaxed);
    }
}
