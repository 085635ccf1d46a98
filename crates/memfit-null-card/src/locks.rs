//! POSIX record locks on single bytes. They belong to a process, and end with it.

use std::fs::File;
use std::io;
use std::os::fd::AsRawFd;

#[expect(unsafe_code)]
fn request(file: &File, command: i32, kind: i32, byte: usize) -> io::Result<libc::flock> {
    let l_start = byte.try_into().map_err(io::Error::other)?;
    let mut lock = libc::flock { l_type: kind as i16, l_whence: 0, l_start, l_len: 1, l_pid: 0 };
    // SAFETY: the lock commands read and write one `flock`, which outlives the call.
    while unsafe { libc::fcntl(file.as_raw_fd(), command, &raw mut lock) } != 0 {
        let error = io::Error::last_os_error();
        if error.kind() != io::ErrorKind::Interrupted {
            return Err(error);
        }
    }
    Ok(lock)
}

/// Takes the byte for the rest of this process's life, unless another process has it.
pub(crate) fn claim(file: &File, byte: usize) -> bool {
    request(file, libc::F_SETLK, libc::F_WRLCK, byte).is_ok()
}

/// The other process that has the byte. Its id is 0 if it lives in a PID namespace that we cannot see.
pub(crate) fn other_owner(file: &File, byte: usize) -> Option<u32> {
    let lock = request(file, libc::F_GETLK, libc::F_WRLCK, byte).ok()?;
    (i32::from(lock.l_type) != libc::F_UNLCK).then_some(lock.l_pid.max(0) as u32)
}

/// Keeps other processes off a byte until dropped.
pub(crate) struct Turn<'a>(&'a File, usize);

impl<'a> Turn<'a> {
    pub fn wait(file: &'a File, byte: usize) -> io::Result<Self> {
        request(file, libc::F_SETLKW, libc::F_WRLCK, byte).map(|_| Self(file, byte))
    }
}

impl Drop for Turn<'_> {
    fn drop(&mut self) {
        let _ = request(self.0, libc::F_SETLK, libc::F_UNLCK, self.1);
    }
}
