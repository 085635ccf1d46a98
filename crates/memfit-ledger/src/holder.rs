//! Holders: empty locked files in a job's folder, each the sign that some process of the job is alive.

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::io;
use std::os::fd::{IntoRawFd, RawFd};
use std::path::{Path, PathBuf};

use crate::files;

const PREFIX: &str = "holder-";
/// Bounds the work that somebody else's folder can cause.
const MOST_LISTED: usize = 16_384;

pub struct Holder {
    pub id: u64,
    pub file: File,
}

impl Holder {
    pub fn create(folder: &Path) -> io::Result<Self> {
        let id = files::random_id()?;
        Ok(Self { id, file: files::create_locked(&path(folder, id))? })
    }
}

pub fn path(folder: &Path, id: u64) -> PathBuf {
    folder.join(format!("{PREFIX}{id:016x}"))
}

pub fn is_alive(folder: &Path, id: u64) -> bool {
    files::is_locked(&path(folder, id))
}

fn list(folder: &Path) -> BTreeSet<u64> {
    let entries = fs::read_dir(folder).into_iter().flatten().take(MOST_LISTED).flatten();
    entries
        .filter_map(|entry| u64::from_str_radix(entry.file_name().to_str()?.strip_prefix(PREFIX)?, 16).ok())
        .collect()
}

pub fn any_alive(folder: &Path) -> bool {
    let first = list(folder);
    // A process may have made a holder after the listing, and its parent ended before the check.
    first.iter().any(|&id| is_alive(folder, id))
        || list(folder).difference(&first).any(|&id| is_alive(folder, id))
}

pub fn remove_dead(folder: &Path) {
    for path in list(folder).into_iter().map(|id| path(folder, id)) {
        if path.symlink_metadata().is_ok_and(|file| !files::is_being_made(&file)) && !files::is_locked(&path)
        {
            let _ = fs::remove_file(path);
        }
    }
}

/// Makes this process and its descendants keep the job in the ledger.
///
/// Most inherit a holder as `descriptor`. This replaces it where the parent closed it, as Python's
/// `subprocess` does.
pub fn keep_job_alive(folder: &Path, descriptor: RawFd) -> io::Result<()> {
    if !fs::read_link(format!("/proc/self/fd/{descriptor}")).is_ok_and(|file| file.starts_with(folder)) {
        let _open_for_life = files::inheritable(&Holder::create(folder)?.file, descriptor)?.into_raw_fd();
    }
    Ok(())
}
