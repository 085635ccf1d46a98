//! Making, locking and reading files in folders that other users can write to.

#![expect(unsafe_code)]

use std::ffi::CStr;
use std::fs::{File, Metadata, OpenOptions, Permissions};
use std::io::{self, Read};
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd, RawFd};
use std::os::unix::fs::{MetadataExt, OpenOptionsExt, PermissionsExt};
use std::path::Path;
use std::time::{Duration, SystemTime};

/// Never 0.
pub fn random_id() -> io::Result<u64> {
    let mut bytes = [0; 8];
    // SAFETY: the call writes at most the 8 bytes that it is given.
    if unsafe { libc::getrandom(bytes.as_mut_ptr().cast(), bytes.len(), 0) } < 0 {
        return Err(io::Error::last_os_error());
    }
    Ok(u64::from_ne_bytes(bytes).max(1))
}

pub fn own_user() -> u32 {
    // SAFETY: `geteuid` has no preconditions.
    unsafe { libc::geteuid() }
}

/// The user's login name, or else the number.
pub fn user_name(user: u32) -> String {
    let (mut text, mut found) = (vec![0; 16 << 10], std::ptr::null_mut());
    // SAFETY: `entry` is plain data, and on success its name is a C string inside `text`.
    unsafe {
        let mut entry = std::mem::zeroed();
        libc::getpwuid_r(user, &raw mut entry, text.as_mut_ptr(), text.len(), &raw mut found);
        if found.is_null() {
            user.to_string()
        } else {
            CStr::from_ptr(entry.pw_name).to_string_lossy().into()
        }
    }
}

/// Asks about or takes a lock on the whole file. It belongs to the open file, and so is inherited with it.
fn lock(file: &File, command: i32, kind: i32) -> io::Result<i32> {
    let mut lock = libc::flock { l_type: kind as i16, l_whence: 0, l_start: 0, l_len: 0, l_pid: 0 };
    // SAFETY: the lock commands read and write one `flock`, which outlives the call.
    if unsafe { libc::fcntl(file.as_raw_fd(), command, &raw mut lock) } != 0 {
        return Err(io::Error::last_os_error());
    }
    Ok(lock.l_type.into())
}

/// Makes a file that all can read. It is locked first, so that nobody's read lock can get in the way.
pub fn create_locked(path: &Path) -> io::Result<File> {
    let file = OpenOptions::new().read(true).write(true).create_new(true).mode(0o600).open(path)?;
    lock(&file, libc::F_OFD_SETLK, libc::F_WRLCK)?;
    file.set_permissions(Permissions::from_mode(0o644))?;
    Ok(file)
}

/// Opens a regular file, whatever has been put in its place.
fn open_regular(path: &Path) -> io::Result<File> {
    let flags = libc::O_NOFOLLOW | libc::O_NONBLOCK | libc::O_NOCTTY;
    let file = OpenOptions::new().read(true).custom_flags(flags).open(path)?;
    if file.metadata()?.is_file() { Ok(file) } else { Err(io::ErrorKind::InvalidData.into()) }
}

/// Whether the file has a write lock. Read locks, which any user can take, do not show.
pub fn is_locked(path: &Path) -> bool {
    match open_regular(path).and_then(|file| lock(&file, libc::F_OFD_GETLK, libc::F_RDLCK)) {
        Ok(kind) => kind != libc::F_UNLCK,
        // Our own shortage says nothing about the holder.
        Err(error) => matches!(error.raw_os_error(), Some(libc::EMFILE | libc::ENFILE | libc::ENOMEM)),
    }
}

/// The start of a file of this user's, and what it was like after it was read.
pub fn read_owned(path: &Path, user: u32, at_most: usize) -> Option<(Vec<u8>, Metadata)> {
    let file = open_regular(path).ok()?;
    let mut bytes = Vec::with_capacity(1024);
    (&file).take(at_most as u64).read_to_end(&mut bytes).ok()?;
    Some((bytes, file.metadata().ok().filter(|metadata| metadata.uid() == user)?))
}

/// How far the last change is from now, in either direction.
pub fn age(metadata: &Metadata) -> Duration {
    let changed = metadata.modified().unwrap_or(SystemTime::UNIX_EPOCH);
    changed.elapsed().unwrap_or_else(|ahead| ahead.duration())
}

/// Whether the owner may be between making this and locking it.
pub fn is_being_made(metadata: &Metadata) -> bool {
    metadata.mode() & libc::S_IROTH == 0 && age(metadata) < Duration::from_mins(1)
}

/// A descriptor that survives `exec`, numbered from `lowest` if the process may have that many.
pub fn inheritable(file: &File, lowest: RawFd) -> io::Result<OwnedFd> {
    // SAFETY: `F_DUPFD` touches no memory, and gives a new descriptor that nothing else owns.
    unsafe {
        let copy = [lowest, 3].into_iter().map(|from| libc::fcntl(file.as_raw_fd(), libc::F_DUPFD, from));
        let copy = copy.into_iter().find(|&descriptor| descriptor >= 0);
        copy.map(|descriptor| OwnedFd::from_raw_fd(descriptor)).ok_or_else(io::Error::last_os_error)
    }
}
