//! The card's accounts: who holds how much of each device, and whether more fits.

use std::fs::{self, File, OpenOptions};
use std::io;
use std::path::{Path, PathBuf};
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Mutex, MutexGuard, PoisonError};

use memfit_protocol::Caveat;

use crate::layout::{Layout, MAX_DEVICES, MAX_SHARES, Mapping};
use crate::locks::{self, Turn};
use crate::{CardSpec, Observations, RefusedLaunch, notes};

const CARD_FILE: &str = "card";
const NOTES_FILE: &str = "notes";
/// Locked while the accounts change. Each byte below it is locked by the owner of that share.
const ACCOUNTS_BYTE: usize = MAX_SHARES;

/// One process's view of the card.
///
/// A process that charges memory must open the card only once, since closing any descriptor of a file drops
/// the process's locks on it. After `fork`, the child opens the card anew. Methods that take a device panic
/// unless it is below [`MAX_DEVICES`].
#[derive(Debug)]
pub struct NullCard {
    file: File,
    layout: Mapping,
    folder: PathBuf,
    notes: PathBuf,
    /// Also keeps this process's threads apart, which record locks do not.
    share: Mutex<Option<Share>>,
}

#[derive(Clone, Copy, Debug)]
struct Share {
    index: usize,
    generation: u64,
}

/// A live process with memory on a device.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Holder {
    /// As the caller's PID namespace knows it, or 0.
    pub process_id: u32,
    pub bytes: u64,
}

impl NullCard {
    /// Makes an unused card in `folder`, which is created if need be.
    pub fn create(folder: &Path, spec: &CardSpec) -> io::Result<Self> {
        fs::create_dir_all(folder)?;
        // Written out in full: a hole in a mapped file becomes SIGBUS when the disk is full.
        fs::write(folder.join(CARD_FILE), vec![0; size_of::<Layout>()])?;
        let card = Self::map(folder)?;
        card.reset(spec)?;
        Ok(card)
    }

    /// Opens the card that the launcher made.
    pub fn open(folder: &Path) -> io::Result<Self> {
        let card = Self::map(folder)?;
        if !card.layout.is_started() {
            return Err(io::Error::new(io::ErrorKind::InvalidData, "not a card of this version of memfit"));
        }
        Ok(card)
    }

    fn map(folder: &Path) -> io::Result<Self> {
        let file = OpenOptions::new().read(true).write(true).open(folder.join(CARD_FILE))?;
        let layout = Mapping::new(&file)?;
        Ok(Self {
            file,
            layout,
            folder: folder.to_owned(),
            notes: folder.join(NOTES_FILE),
            share: Mutex::new(None),
        })
    }

    /// Takes on a new spec in place, and forgets all use and observations.
    pub fn reset(&self, spec: &CardSpec) -> io::Result<()> {
        if !(1..=MAX_DEVICES).contains(&(spec.devices as usize)) {
            let message = format!("a null GPU has 1 to {MAX_DEVICES} devices, not {}", spec.devices);
            return Err(io::Error::new(io::ErrorKind::InvalidInput, message));
        }
        // No turn is taken: the launcher must not wait for a job that was stopped in the middle of one.
        self.layout.start(spec);
        *self.own_share() = None;
        fs::write(&self.notes, "")
    }

    pub fn observe(&self) -> io::Result<Observations> {
        let peaks = &self.layout.peak_bytes[..self.layout.device_count()];
        let mut seen = Observations {
            used_cuda: self.layout.used_cuda.load(SeqCst) != 0,
            peak_bytes: peaks.iter().map(|peak| peak.load(SeqCst)).collect(),
            managed_bytes: self.layout.managed_bytes.load(SeqCst),
            pinned_bytes: self.layout.pinned_bytes.load(SeqCst),
            nccl_bytes: self.layout.nccl_bytes.load(SeqCst),
            was_shared: self.layout.was_shared.load(SeqCst) != 0,
            refusals: self.layout.refusals.load(SeqCst),
            ..Observations::default()
        };
        notes::read_into(&self.notes, &mut seen)?;
        Ok(seen)
    }

    pub fn folder(&self) -> &Path {
        &self.folder
    }

    pub fn spec(&self) -> CardSpec {
        self.layout.spec()
    }

    /// Adds to this process's share if that fits, and says whether it did.
    pub fn charge(&self, device: usize, bytes: u64) -> io::Result<bool> {
        let mut own = self.own_share();
        let _turn = Turn::wait(&self.file, ACCOUNTS_BYTE)?;
        let share = match *own {
            Some(share) => share,
            None => *own.insert(self.take_share()?),
        };
        if !self.is_current(share) {
            return Ok(false);
        }
        self.note_use();
        let wanted = self.used_by_jobs(device, *own).saturating_add(bytes);
        if wanted > self.room() && self.layout.overcommit.load(SeqCst) == 0 {
            self.layout.refusals.fetch_add(1, SeqCst);
            return Ok(false);
        }
        self.layout.shares[share.index][device].fetch_add(bytes, SeqCst);
        self.layout.peak_bytes[device].fetch_max(wanted, SeqCst);
        Ok(true)
    }

    /// Gives back what [`Self::charge`] took.
    pub fn refund(&self, device: usize, bytes: u64) {
        if let Some(share) = self.own_share().filter(|&share| self.is_current(share)) {
            let held = &self.layout.shares[share.index][device];
            held.update(SeqCst, SeqCst, |held| held.saturating_sub(bytes));
        }
    }

    pub fn free_bytes(&self, device: usize) -> u64 {
        self.room().saturating_sub(self.used_by_jobs(device, *self.own_share()))
    }

    pub fn holders(&self, device: usize) -> Vec<Holder> {
        self.live_holders(device, *self.own_share()).collect()
    }

    /// Records that the job made a context.
    pub fn note_use(&self) {
        self.layout.used_cuda.store(1, SeqCst);
    }

    /// What this process now holds that no device is charged for.
    pub fn note_uncharged(&self, managed_bytes: u64, pinned_bytes: u64) {
        self.layout.managed_bytes.fetch_max(managed_bytes, SeqCst);
        self.layout.pinned_bytes.fetch_max(pinned_bytes, SeqCst);
    }

    /// What NCCL holds, or wants to, of one device.
    pub fn note_nccl(&self, bytes: u64) {
        self.layout.nccl_bytes.fetch_max(bytes, SeqCst);
    }

    pub fn note_missing_function(&self, name: &str) -> io::Result<()> {
        notes::append(&self.notes, &[notes::MISSING, name])
    }

    pub fn note_guess(&self, guess: &Caveat) -> io::Result<()> {
        notes::append(&self.notes, &[notes::GUESS, &guess.code, &guess.message])
    }

    pub fn note_workspaces(&self, sizes: &[u64]) -> io::Result<()> {
        let sizes: Vec<String> = sizes.iter().map(u64::to_string).collect();
        notes::append(&self.notes, &[notes::WORKSPACES, &sizes.join(" ")])
    }

    pub fn note_refused_launch(&self, RefusedLaunch { what, asked, most }: &RefusedLaunch) -> io::Result<()> {
        notes::append(&self.notes, &[notes::LAUNCH, what, &asked.to_string(), &most.to_string()])
    }

    fn own_share(&self) -> MutexGuard<'_, Option<Share>> {
        self.share.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn is_current(&self, share: Share) -> bool {
        share.generation == self.layout.generation.load(SeqCst)
    }

    fn take_share(&self) -> io::Result<Share> {
        let index = (0..MAX_SHARES)
            .find(|&index| locks::claim(&self.file, index))
            .ok_or_else(|| io::Error::other(format!("more than {MAX_SHARES} processes use it at once")))?;
        for bytes in &self.layout.shares[index] {
            bytes.store(0, SeqCst);
        }
        if (0..self.layout.taken_shares().len()).any(|other| locks::other_owner(&self.file, other).is_some())
        {
            self.layout.was_shared.store(1, SeqCst);
        }
        self.layout.shares_taken.fetch_max(index as u32 + 1, SeqCst);
        Ok(Share { index, generation: self.layout.generation.load(SeqCst) })
    }

    fn room(&self) -> u64 {
        self.layout.total_bytes.load(SeqCst).saturating_sub(self.layout.held_bytes.load(SeqCst))
    }

    fn used_by_jobs(&self, device: usize, own: Option<Share>) -> u64 {
        self.live_holders(device, own).fold(0, |sum, holder| sum.saturating_add(holder.bytes))
    }

    fn live_holders(&self, device: usize, own: Option<Share>) -> impl Iterator<Item = Holder> {
        self.layout.taken_shares().iter().enumerate().filter_map(move |(index, share)| {
            let bytes = Some(share[device].load(SeqCst)).filter(|&bytes| bytes > 0)?;
            let is_own = own.is_some_and(|own| own.index == index);
            let process_id = if is_own { std::process::id() } else { locks::other_owner(&self.file, index)? };
            Some(Holder { process_id, bytes })
        })
    }
}
