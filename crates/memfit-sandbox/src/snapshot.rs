//! Remembers a job's private files, and later undoes what has happened to them since.

use std::collections::BTreeMap;
use std::fs::{self, File, Metadata};
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use crate::tree;

/// Copying more than this costs more than starting the job afresh.
const COPY_BUDGET: u64 = 256 << 20;

/// A folder or file that holds the job's writes to one part of the tree.
#[derive(Serialize, Deserialize)]
pub struct Layer {
    /// Where the job sees it.
    pub at: PathBuf,
    pub upper: PathBuf,
    /// Whether it is an overlay, where deleting a private copy also hides the real file.
    pub shows_real_files: bool,
}

/// A job's private files.
pub struct PrivateFiles {
    /// The root of the job's tree. Every change goes through it, never through a mounted layer.
    pub view: PathBuf,
    pub layers: Vec<Layer>,
}

struct Remembered {
    /// As it is in the layer.
    metadata: Metadata,
    /// A copy of a regular file, if it was within the budget.
    copy: Option<PathBuf>,
}

/// What each layer held, by the path that the job sees.
pub struct Snapshot(Vec<BTreeMap<PathBuf, Remembered>>);

impl Layer {
    /// What the layer holds at and beneath `start`, parents first, by the path that the job sees.
    pub fn contents(&self, start: &Path) -> io::Result<BTreeMap<PathBuf, Metadata>> {
        let mut contents = BTreeMap::new();
        let mut pending = vec![start.to_owned()];
        while let Some(path) = pending.pop() {
            let stored = self.stored(&path);
            let metadata = stored.symlink_metadata()?;
            if metadata.is_dir() {
                for entry in fs::read_dir(stored)? {
                    pending.push(path.join(entry?.file_name()));
                }
            }
            contents.insert(path, metadata);
        }
        Ok(contents)
    }

    pub fn stored(&self, path: &Path) -> PathBuf {
        self.upper.iter().chain(path.iter().skip(self.at.iter().count())).collect()
    }
}

impl Snapshot {
    /// Keeps its copies in the folder `store`, which it empties first.
    pub fn take(files: &PrivateFiles, store: &Path) -> io::Result<Self> {
        tree::remove(store)?;
        fs::create_dir(store)?;
        let (mut budget, mut copies) = (COPY_BUDGET, 0);
        let mut layers = Vec::new();
        for layer in &files.layers {
            let mut remembered = BTreeMap::new();
            for (path, metadata) in layer.contents(&layer.at)? {
                let mut copy = None;
                if metadata.is_file() && spend(&mut budget, &metadata).is_ok() {
                    copies += 1;
                    let name = store.join(copies.to_string());
                    copy = tree::copy(&tree::beneath(&files.view, &path), &name).ok().map(|()| name);
                }
                remembered.insert(path, Remembered { metadata, copy });
            }
            layers.push(remembered);
        }
        Ok(Self(layers))
    }

    /// Fails when it cannot be sure of the result.
    pub fn restore(&mut self, files: &PrivateFiles) -> io::Result<()> {
        let mut budget = COPY_BUDGET;
        for (layer, remembered) in files.layers.iter().zip(&mut self.0) {
            let now = layer.contents(&layer.at)?;
            // The job may hold a remembered file open, so a new one of that name is no substitute.
            for (path, old) in &*remembered {
                if now.get(path).is_none_or(|new| !is_same_file(&old.metadata, new)) {
                    return Err(unsure());
                }
            }
            let mut removed: Option<&Path> = None;
            for (path, metadata) in &now {
                if removed.is_some_and(|folder| path.starts_with(folder)) {
                    continue;
                }
                let seen = tree::beneath(&files.view, path);
                if let Some(old) = remembered.get_mut(path) {
                    if old.restore(metadata, &seen)? {
                        old.metadata = layer.stored(path).symlink_metadata()?;
                    }
                    continue;
                }
                let real = path.symlink_metadata().ok().filter(|_| layer.shows_real_files);
                match real {
                    Some(real) if real.is_dir() => {
                        if !metadata.is_dir() || is_detached(&layer.stored(path)) {
                            return Err(unsure());
                        }
                        tree::copy_attributes(&real, &seen)?;
                    }
                    _ => {
                        tree::remove(&seen)?;
                        removed = Some(path);
                        if let Some(real) = real {
                            spend(&mut budget, &real)?;
                            tree::copy(path, &seen)?;
                        }
                    }
                }
            }
            // Below a folder that was replaced or moved, the real file of a name is the wrong one.
            let detached =
                |path: &Path| layer.shows_real_files && path.is_dir() && is_detached(&layer.stored(path));
            let mut added = now.keys().filter(|path| !remembered.contains_key(*path));
            if added.any(|path| path.ancestors().any(|up| up.starts_with(&layer.at) && detached(up)))
                || remembered.keys().any(|path| is_moved(&layer.stored(path)))
            {
                return Err(unsure());
            }
        }
        Ok(())
    }
}

impl Remembered {
    /// Rewrites the file in place if it has changed, and says whether it had.
    fn restore(&self, now: &Metadata, seen: &Path) -> io::Result<bool> {
        let old = &self.metadata;
        let stamp = |file: &Metadata| (file.ctime(), file.ctime_nsec(), file.len());
        if old.is_dir() && old.mode() != now.mode() {
            fs::set_permissions(seen, old.permissions())?;
        }
        if !old.is_file() || stamp(old) == stamp(now) {
            return Ok(false);
        }
        let mut copy = File::open(self.copy.as_ref().ok_or_else(unsure)?)?;
        // Truncating first would break a process that has the file mapped.
        let mut file = File::options().write(true).open(seen)?;
        let length = io::copy(&mut copy, &mut file)?;
        file.set_len(length)?;
        tree::copy_attributes(old, seen)?;
        Ok(true)
    }
}

fn is_same_file(old: &Metadata, new: &Metadata) -> bool {
    // A freed inode number is soon used again, but not with the same birth time.
    let identity = |file: &Metadata| (file.ino(), file.file_type(), file.created().ok());
    identity(old) == identity(new)
}

/// Whether an overlay's folder no longer shows the real folder of the same name.
fn is_detached(stored: &Path) -> bool {
    has_overlay_mark(stored, "opaque") || is_moved(stored)
}

fn is_moved(stored: &Path) -> bool {
    has_overlay_mark(stored, "redirect")
}

fn has_overlay_mark(stored: &Path, mark: &str) -> bool {
    ["trusted", "user"]
        .iter()
        .any(|space| rustix::fs::lgetxattr(stored, format!("{space}.overlay.{mark}"), &mut [0u8; 0]).is_ok())
}

fn spend(budget: &mut u64, file: &Metadata) -> io::Result<()> {
    *budget = budget.checked_sub(file.len()).ok_or_else(unsure)?;
    Ok(())
}

fn unsure() -> io::Error {
    io::Error::other("the files cannot be restored surely and cheaply")
}
