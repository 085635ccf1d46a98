//! What a process leaves for `memfit run`, in a folder of its own. The launcher's `pool/accounts.rs` reads it.

use std::ffi::CString;
use std::fs::{self, File};
use std::io::Write;
use std::os::fd::AsRawFd;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::sync::OnceLock;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use memfit_pool::Stats;

use crate::arena::{self, COUNT};

const REPORT_VARIABLE: &str = "MEMFIT_POOL_REPORT";
const LIMIT_VARIABLE: &str = "MEMFIT_HOST_LIMIT";

/// One pool's figures, in a mapped file, so that they outlive a process that is killed.
#[repr(C)]
pub struct Gauges {
    in_use: AtomicU64,
    limit_bytes: AtomicU64,
    live_bytes: AtomicU64,
    peak_live_bytes: AtomicU64,
    peak_held_bytes: AtomicU64,
    refusals: AtomicU64,
}

impl Gauges {
    /// Called under the arena's lock. The peaks here are the whole job's, whatever it resets.
    pub fn show(&self, stats: &Stats) {
        let raise = |peak: &AtomicU64, now: usize| peak.store(peak.load(Relaxed).max(now as u64), Relaxed);
        self.in_use.store(1, Relaxed);
        self.limit_bytes.store(stats.limit_bytes.map_or(u64::MAX, |bytes| bytes as u64), Relaxed);
        self.live_bytes.store(stats.live_bytes as u64, Relaxed);
        raise(&self.peak_live_bytes, stats.live_bytes);
        raise(&self.peak_held_bytes, stats.held_bytes);
        self.refusals.store(stats.refusals, Relaxed);
    }
}

struct Account {
    folder: PathBuf,
    folder_for_python: CString,
    gauges: &'static [Gauges; COUNT],
}

/// `None` outside `memfit run`, and in a forked worker.
fn account() -> Option<&'static Account> {
    static ACCOUNT: OnceLock<Option<Account>> = OnceLock::new();
    if arena::is_forked() { None } else { ACCOUNT.get_or_init(open).as_ref() }
}

fn open() -> Option<Account> {
    let accounts = PathBuf::from(std::env::var_os(REPORT_VARIABLE)?);
    // A process keeps its id through `exec`, and ids are used again.
    let mut names = (0..1000).map(|attempt| accounts.join(format!("{}-{attempt}", std::process::id())));
    let folder = names.find(|folder| fs::create_dir(folder).is_ok())?;
    let bytes = size_of::<[Gauges; COUNT]>();
    let mut file = File::create_new(folder.join("gauges")).ok()?;
    // Written and not merely sized, so that a full disk fails here and not at a later store.
    file.write_all(&vec![0; bytes]).ok()?;
    // SAFETY: a new mapping of a file of ours, never unmapped. Zeros are valid gauges.
    let gauges = unsafe {
        let access = libc::PROT_READ | libc::PROT_WRITE;
        let start = libc::mmap(std::ptr::null_mut(), bytes, access, libc::MAP_SHARED, file.as_raw_fd(), 0);
        (start != libc::MAP_FAILED).then(|| &*start.cast())?
    };
    Some(Account { folder_for_python: CString::new(folder.as_os_str().as_bytes()).ok()?, folder, gauges })
}

pub fn gauges(number: usize) -> Option<&'static Gauges> {
    account()?.gauges.get(number)
}

pub fn host_limit() -> Option<usize> {
    std::env::var(LIMIT_VARIABLE).ok()?.parse().ok()
}

pub fn complain(message: &str) {
    let _ = writeln!(std::io::stderr(), "memfit: {message}");
}

/// Lists what is live now, and at the process's very end what is left of that. Gives the folder.
pub fn script_ended() -> Option<&'static CString> {
    extern "C" fn list_survivors() {
        if let Some(account) = account() {
            let left = (0..COUNT).filter_map(|number| arena::lock(number)?.lingering.clone()).flatten();
            write_words(&account.folder.join("survivors"), left.map(|address| address as u64));
        }
    }
    let mut words = Vec::new();
    for (number, mut arena) in (0..COUNT).filter_map(|number| Some((number, arena::lock(number)?))) {
        let blocks = arena.live_blocks();
        arena.lingering = Some(blocks.iter().map(|block| block.address).collect());
        words.extend(
            blocks.iter().flat_map(|at| [number as u64, at.address as u64, at.bytes as u64, at.label]),
        );
    }
    let account = account()?;
    write_words(&account.folder.join("blocks"), words.into_iter());
    // SAFETY: the handler is ours, and this library is never unloaded. It runs once Python has shut down.
    unsafe { libc::atexit(list_survivors) };
    Some(&account.folder_for_python)
}

/// The launcher notices a file that is missing, and says so.
fn write_words(path: &Path, words: impl Iterator<Item = u64>) {
    let _ = fs::write(path, words.flat_map(u64::to_ne_bytes).collect::<Vec<_>>());
}
