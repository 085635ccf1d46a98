//! The folder that holds everything a dry run writes, and the janitor process that removes it.

use std::fs::{self, File, Permissions};
use std::io::{self, BufReader, Write};
use std::net::Shutdown;
use std::os::unix::fs::PermissionsExt;
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Stdio};
use std::sync::Arc;

use rustix::fs::StatVfsMountFlags;

use crate::{Error, is_out_of_space, protocol, stage, sys, tree};

/// A Unix socket's whole path has 107 bytes at most.
const LONGEST_PARENT: usize = 48;
/// A disk with less is tried last, and with less than the second it counts as full.
const AMPLE_BYTES: u64 = 64 << 20;
const LEAST_BYTES: usize = 256 << 10;
/// NFS, Lustre, GPFS, BeeGFS, Ceph, SMB in three versions, 9P and FUSE. They cannot hold an overlay's upper layer,
/// and their locks and shared mappings are slow or missing.
const REMOTE_FILE_SYSTEMS: [i64; 10] = [
    0x6969,
    0x0bd0_0bd0,
    0x4750_4653,
    0x1983_0326,
    0x00c3_6400,
    0x517b,
    0xff53_4d42,
    0xfe53_4d42,
    0x0102_1997,
    0x6573_5546,
];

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
        let folder = Folder::create().map_err(|error| {
            if is_out_of_space(&error) {
                Error::DiskFull(std::env::temp_dir())
            } else {
                Error::Scratch(error)
            }
        })?;
        Ok(Self(Arc::new(folder)))
    }

    /// A folder that the launcher and its jobs see at the same short path, and really write.
    pub fn shared(&self) -> &Path {
        &self.0.shared
    }

    pub(crate) fn root(&self) -> &Path {
        &self.0.root
    }

    pub(crate) fn full_disk(&self) -> Error {
        Error::DiskFull(self.root().parent().unwrap_or(self.root()).to_owned())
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

fn free_bytes(folder: &Path) -> u64 {
    let is_root = rustix::process::geteuid().is_root();
    // A file system with no limit has no blocks.
    let mount = rustix::fs::statvfs(folder).ok().filter(|mount| mount.f_blocks > 0);
    mount.map_or(u64::MAX, |it| if is_root { it.f_bfree } else { it.f_bavail }.saturating_mul(it.f_frsize))
}

/// Quick enough to ask while a job runs.
pub(crate) fn looks_full(folder: &Path) -> bool {
    free_bytes(folder) < LEAST_BYTES as u64
}

/// Only a write shows that a quota or the inodes are used up.
pub(crate) fn is_full(folder: &Path) -> bool {
    let written = tempfile::tempfile_in(folder).and_then(|mut file| file.write_all(&vec![1; LEAST_BYTES]));
    written.is_err_and(|error| is_out_of_space(&error))
}

/// The temporary folders, best first: with room, a short path, where programs can run, on a local disk.
fn parents() -> Vec<PathBuf> {
    let named = [std::env::temp_dir(), "/tmp".into(), "/var/tmp".into(), "/dev/shm".into()];
    let mut parents: Vec<_> = named.iter().filter_map(|path| path.canonicalize().ok()).collect();
    parents.sort_by_cached_key(|path| {
        let forbids_programs =
            rustix::fs::statvfs(path).is_ok_and(|mount| mount.f_flag.contains(StatVfsMountFlags::NOEXEC));
        let kind = rustix::fs::statfs(path).map_or(0, |mount| mount.f_type);
        (
            free_bytes(path) < AMPLE_BYTES,
            path.as_os_str().len() > LONGEST_PARENT,
            forbids_programs,
            drawback(kind),
        )
    });
    parents
}

fn drawback(file_system: i64) -> (bool, bool) {
    (REMOTE_FILE_SYSTEMS.contains(&file_system), file_system == libc::TMPFS_MAGIC)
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_local_disk_goes_before_memory_and_memory_before_a_network() {
        assert!(
            [libc::EXT4_SUPER_MAGIC, libc::TMPFS_MAGIC, libc::NFS_SUPER_MAGIC]
                .map(drawback)
                .is_sorted_by(|a, b| a < b)
        );
    }
}
