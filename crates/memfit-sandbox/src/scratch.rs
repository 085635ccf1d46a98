//! The folder that holds everything a dry run writes, and the janitor process that removes it.

use std::fs::{self, File, Permissions};
use std::io::{self, BufReader};
use std::net::Shutdown;
use std::os::unix::fs::PermissionsExt;
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Stdio};
use std::sync::Arc;

use rustix::fs::StatVfsMountFlags;

use crate::{Error, protocol, stage, sys, tree};

/// A Unix socket's whole path has 107 bytes at most.
const LONGEST_PARENT: usize = 48;

/// Removed once it, its sandboxes and their jobs are dropped, or when this process is killed.
#[derive(Clone)]
pub struct Scratch(Arc<Folder>);

struct Folder {
    root: PathBuf,
    shared: PathBuf,
    janitor: Child,
    lifeline: UnixStream,
}

impl Scratch {
    pub fn create() -> Result<Self, Error> {
        Folder::create().map(|folder| Self(Arc::new(folder))).map_err(Error::Scratch)
    }

    /// A folder that the launcher and its jobs see at the same short path, and really write.
    pub fn shared(&self) -> &Path {
        &self.0.shared
    }

    pub(crate) fn root(&self) -> &Path {
        &self.0.root
    }
}

impl Folder {
    fn create() -> io::Result<Self> {
        let (janitor, lifeline) = stage::start(stage::JANITOR, |command| {
            command.process_group(0).current_dir("/");
            command.stdin(Stdio::null()).stdout(Stdio::null()).stderr(Stdio::null());
        })?;
        let mut made = Err(io::ErrorKind::NotFound.into());
        for parent in parents() {
            made = made.or_else(|_| private_folder("memfit-", &parent));
        }
        let root = made?;
        let folder = Self { shared: root.join("shared"), root, janitor, lifeline };
        protocol::send(&folder.lifeline, &folder.root)?;
        fs::create_dir(&folder.shared)?;
        Ok(folder)
    }
}

impl Drop for Folder {
    fn drop(&mut self) {
        let _ = self.lifeline.shutdown(Shutdown::Both);
        let _ = self.janitor.wait();
        // The janitor may have been killed.
        let _ = tree::remove(&self.root);
    }
}

pub(crate) fn private_folder(prefix: &str, parent: &Path) -> io::Result<PathBuf> {
    let mut builder = tempfile::Builder::new();
    builder.prefix(prefix).permissions(Permissions::from_mode(0o700));
    Ok(builder.tempdir_in(parent)?.keep())
}

/// The temporary folders, best first: a short path, where programs can run, on a disk.
fn parents() -> Vec<PathBuf> {
    let named = [std::env::temp_dir(), "/tmp".into(), "/var/tmp".into(), "/dev/shm".into()];
    let mut parents: Vec<_> = named.iter().filter_map(|path| path.canonicalize().ok()).collect();
    parents.sort_by_cached_key(|path| {
        let forbids_programs =
            rustix::fs::statvfs(path).is_ok_and(|mount| mount.f_flag.contains(StatVfsMountFlags::NOEXEC));
        let in_memory = rustix::fs::statfs(path).is_ok_and(|mount| mount.f_type == libc::TMPFS_MAGIC);
        (path.as_os_str().len() > LONGEST_PARENT, forbids_programs, in_memory)
    });
    parents
}

/// Waits for the launcher and its supervisors to end, then removes the scratch folder.
pub(crate) fn run_janitor(lifeline: UnixStream) -> io::Result<()> {
    sys::ignore_group_signals();
    let mut lifeline = BufReader::new(lifeline);
    let root: PathBuf = protocol::receive(&mut lifeline)?;
    let _ = io::copy(&mut lifeline, &mut io::sink());
    // Each supervisor holds a shared lock until its job is gone.
    let _ = File::open(&root)?.lock();
    tree::remove(&root)
}
