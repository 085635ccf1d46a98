//! Changes the job's view: creates, copies, removes and renames. Only the private folder is written.

use std::fs;
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use rustix::fs::{Access, AtFlags, CWD};

use super::errno;
use super::resolve::Place;
use super::view::{Origin, View};
use crate::tree;

fn parent(seen: &Path) -> io::Result<&Path> {
    seen.parent().ok_or_else(|| errno(libc::EBUSY))
}

/// Fails as the write would for real, when the user may not write to `host`.
pub fn check_writable(host: &Path) -> io::Result<()> {
    Ok(rustix::fs::accessat(CWD, host, Access::WRITE_OK, AtFlags::empty())?)
}

impl View {
    /// Gives the job a file of memfit's own in place of a real one.
    pub fn provide(&mut self, seen: &Path, contents: &[u8]) -> io::Result<()> {
        fs::write(self.private_name(seen)?, contents)?;
        self.node_mut(seen).origin = Some(Origin::Private);
        Ok(())
    }

    /// The private path of `seen`, with the folders that lead to it.
    fn private_name(&self, seen: &Path) -> io::Result<PathBuf> {
        fs::create_dir_all(self.private(parent(seen)?))?;
        Ok(self.private(seen))
    }

    fn check_folder_of(&self, seen: &Path) -> io::Result<()> {
        check_writable(&self.host(parent(seen)?))
    }

    /// Records that `seen` now comes from `origin`, or, if that is private, may be gone.
    fn record(&mut self, seen: &Path, origin: Origin) -> io::Result<()> {
        let folder = parent(seen)?;
        if origin != Origin::Private || self.origin(folder) != Origin::Private {
            self.node_mut(seen).origin = Some(origin);
            self.node_mut(folder).changed = Some(SystemTime::now());
        }
        Ok(())
    }

    /// Records that `seen` is gone.
    fn record_removal(&mut self, seen: &Path) -> io::Result<()> {
        self.record(seen, Origin::Private)?;
        self.take_node(seen);
        // Only a real file needs hiding, so short-lived files leave nothing behind.
        if self.host(seen).symlink_metadata().is_ok() {
            self.record(seen, Origin::Private)?;
        }
        Ok(())
    }

    /// Readies a name that is not in use, and returns the path at which to create it.
    pub fn make_room(&mut self, place: &Place) -> io::Result<PathBuf> {
        if place.metadata.is_some() {
            return Err(errno(libc::EEXIST));
        }
        self.check_folder_of(&place.seen)?;
        let private = self.private_name(&place.seen)?;
        self.record(&place.seen, Origin::Private)?;
        Ok(private)
    }

    /// Makes an existing file private, so that it may be changed, and returns its path.
    pub fn copy_up(&mut self, place: &Place, keep_contents: bool) -> io::Result<PathBuf> {
        let metadata = place.existing()?;
        let Origin::Real(real) = self.origin(&place.seen) else { return Ok(place.host.clone()) };
        let private = self.private_name(&place.seen)?;
        let mut origin = Origin::Private;
        if metadata.is_dir() {
            fs::create_dir_all(&private)?;
            tree::copy_attributes(metadata, &private)?;
            origin = Origin::Restyled(real);
        } else if !keep_contents {
            fs::File::create_new(&private)?;
            tree::copy_attributes(metadata, &private)?;
        } else if let Err(error) = tree::copy(&real, &private) {
            tree::remove(&private)?;
            return Err(error);
        }
        self.node_mut(&place.seen).origin = Some(origin);
        Ok(private)
    }

    /// Checks that an existing file may give way, to nothing or to another of its kind.
    fn check_removable(&self, place: &Place, as_folder: bool) -> io::Result<()> {
        let is_folder = place.existing()?.is_dir();
        self.check_folder_of(&place.seen)?;
        match (is_folder, as_folder) {
            (true, false) => Err(errno(libc::EISDIR)),
            (false, true) => Err(errno(libc::ENOTDIR)),
            (true, true) if !self.entries(&place.seen)?.is_empty() => Err(errno(libc::ENOTEMPTY)),
            _ => Ok(()),
        }
    }

    pub fn remove(&mut self, place: &Place, as_folder: bool) -> io::Result<()> {
        self.check_removable(place, as_folder)?;
        tree::remove(&self.private(&place.seen))?;
        self.record_removal(&place.seen)
    }

    /// Renames without copying: a real file is only recorded under its new name.
    pub fn rename(&mut self, from: &Place, to: &Place, flags: u32) -> io::Result<()> {
        let moving = from.existing()?;
        if flags & !libc::RENAME_NOREPLACE != 0 {
            return Err(errno(libc::EINVAL));
        }
        if let Some(replaced) = &to.metadata {
            if flags != 0 {
                return Err(errno(libc::EEXIST));
            } else if (moving.dev(), moving.ino()) == (replaced.dev(), replaced.ino()) {
                return Ok(());
            }
            self.check_removable(to, moving.is_dir())?;
        }
        if to.seen.starts_with(&from.seen) {
            return Err(errno(libc::EINVAL));
        } else if to.wants_folder && !moving.is_dir() {
            return Err(errno(libc::ENOTDIR));
        }
        self.check_folder_of(&from.seen)?;
        self.check_folder_of(&to.seen)?;

        let origin = self.origin(&from.seen);
        let (source, target) = (self.private(&from.seen), self.private_name(&to.seen)?);
        // A private file replaces another in one step, since other processes keep running.
        if moving.is_dir() || origin != Origin::Private {
            tree::remove(&target)?;
        }
        if source.symlink_metadata().is_ok() {
            fs::rename(source, target)?;
        }
        let node = self.take_node(&from.seen);
        self.take_node(&to.seen);
        if node.changed.is_some() || !node.children.is_empty() {
            *self.node_mut(&to.seen) = node;
        }
        self.has_moves |= origin != Origin::Private;
        self.record(&to.seen, origin)?;
        self.record_removal(&from.seen)
    }

    pub fn link(&mut self, from: &Place, to: &Place) -> io::Result<()> {
        if from.existing()?.is_dir() {
            return Err(errno(libc::EPERM));
        }
        let target = self.make_room(to)?;
        fs::hard_link(self.copy_up(from, true)?, target)
    }
}
