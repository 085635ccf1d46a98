//! Copies and removes files and folders without ever following a symbolic link.

use std::fs::{self, File, Metadata, Permissions};
use std::io;
use std::os::unix::fs::{MetadataExt, PermissionsExt, lchown, symlink};
use std::path::{Path, PathBuf};

use rustix::fs::{AtFlags, CWD, Timespec, Timestamps};

/// Where the absolute `path` lies in a tree that mirrors the root at `root`.
pub fn beneath(root: &Path, path: &Path) -> PathBuf {
    root.join(path.strip_prefix("/").unwrap_or(path))
}

/// Removes a file or a whole folder, whatever its permissions. A missing one is not an error.
pub fn remove(path: &Path) -> io::Result<()> {
    match path.symlink_metadata() {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
        Err(error) => Err(error),
        Ok(metadata) if metadata.is_dir() => fs::remove_dir_all(path).or_else(|_| {
            unlock(path);
            fs::remove_dir_all(path)
        }),
        Ok(_) => fs::remove_file(path),
    }
}

fn unlock(folder: &Path) {
    let _ = fs::set_permissions(folder, Permissions::from_mode(0o700));
    for entry in fs::read_dir(folder).into_iter().flatten().flatten() {
        if entry.file_type().is_ok_and(|kind| kind.is_dir()) {
            unlock(&entry.path());
        }
    }
}

/// Copies a regular file or a symbolic link, with its attributes, to a name that is not in use.
pub fn copy(from: &Path, to: &Path) -> io::Result<()> {
    let metadata = from.symlink_metadata()?;
    if metadata.is_symlink() {
        symlink(fs::read_link(from)?, to)?;
    } else if metadata.is_file() {
        io::copy(&mut File::open(from)?, &mut File::create_new(to)?)?;
    } else {
        return Err(io::Error::from_raw_os_error(libc::EPERM));
    }
    copy_attributes(&metadata, to)
}

/// Gives `path` the mode and times in `metadata`, and the owner if that is allowed.
pub fn copy_attributes(metadata: &Metadata, path: &Path) -> io::Result<()> {
    let owned = lchown(path, Some(metadata.uid()), Some(metadata.gid())).is_ok();
    if !metadata.is_symlink() {
        // A copy that changes hands must still allow what the group or others could do.
        let mode = metadata.mode();
        let inherited = if owned { 0 } else { (mode << 3 | mode << 6) & 0o700 };
        fs::set_permissions(path, Permissions::from_mode(mode | inherited))?;
    }
    let times = Timestamps {
        last_access: Timespec { tv_sec: metadata.atime(), tv_nsec: metadata.atime_nsec() },
        last_modification: Timespec { tv_sec: metadata.mtime(), tv_nsec: metadata.mtime_nsec() },
    };
    Ok(rustix::fs::utimensat(CWD, path, &times, AtFlags::SYMLINK_NOFOLLOW)?)
}
