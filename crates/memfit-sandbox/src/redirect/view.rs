//! The job's view of the file tree: where each path that it sees really lies.
//!
//! A *seen* path is one in the job's tree, with no symbolic link in it. Its *host* path is where
//! the file lies: at the same path, at the path it was renamed from, or in the private folder,
//! which mirrors the job's tree.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::io;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use crate::tree;

/// Where a file comes from, and with it everything beneath that has no origin of its own.
#[derive(Clone, PartialEq, Eq)]
pub enum Origin {
    /// The private folder. If nothing is there, the file was deleted.
    Private,
    Real(PathBuf),
    /// A folder whose own attributes are private, but whose entries are this real folder's.
    Restyled(PathBuf),
}

#[derive(Clone, Default)]
pub struct Node {
    pub origin: Option<Origin>,
    /// When the entries of this folder last came to differ from those of its host folder.
    pub changed: Option<SystemTime>,
    pub children: BTreeMap<OsString, Node>,
}

#[derive(Clone)]
pub struct View {
    pub upper: PathBuf,
    shared: PathBuf,
    root: Node,
    /// Whether a real file was ever renamed, so that it is seen under another path.
    pub has_moves: bool,
}

impl View {
    pub fn create(upper: PathBuf, shared: PathBuf) -> io::Result<Self> {
        std::fs::create_dir(&upper)?;
        Ok(Self { upper, shared, root: Node::default(), has_moves: false })
    }

    /// Whether calls on this path go to the kernel as they are, for Landlock to judge.
    pub fn is_direct(&self, seen: &Path) -> bool {
        self.is_shared(seen)
            || seen.starts_with("/proc")
            || seen.starts_with("/sys")
            || seen.starts_with("/dev") && !seen.starts_with("/dev/shm")
    }

    pub fn is_shared(&self, seen: &Path) -> bool {
        seen.starts_with(&self.shared)
    }

    pub fn private(&self, seen: &Path) -> PathBuf {
        tree::beneath(&self.upper, seen)
    }

    pub fn origin(&self, seen: &Path) -> Origin {
        let mut nearest = None;
        let mut names = seen.iter();
        names.next();
        let mut node = Some(&self.root);
        while let Some(current) = node {
            if let Some(origin) = &current.origin {
                nearest = Some((origin, names.as_path()));
            }
            node = names.next().and_then(|name| current.children.get(name));
        }
        match nearest {
            None => Origin::Real(seen.to_owned()),
            Some((Origin::Real(real) | Origin::Restyled(real), rest)) if rest != Path::new("") => {
                Origin::Real(real.join(rest))
            }
            Some((origin, _)) => origin.clone(),
        }
    }

    pub fn host(&self, seen: &Path) -> PathBuf {
        match self.origin(seen) {
            Origin::Real(real) => real,
            Origin::Private | Origin::Restyled(_) => self.private(seen),
        }
    }

    /// The path at which the job sees a file that it has open.
    pub fn seen(&self, host: &Path) -> PathBuf {
        if let Ok(rest) = host.strip_prefix(&self.upper) {
            return Path::new("/").iter().chain(rest).collect();
        }
        let moved = self.has_moves.then(|| self.root.find_move(Path::new("/"), host)).flatten();
        moved.map_or_else(|| host.to_owned(), |(_, seen)| seen)
    }

    pub fn node(&self, seen: &Path) -> Option<&Node> {
        seen.iter().skip(1).try_fold(&self.root, |node, name| node.children.get(name))
    }

    pub fn node_mut(&mut self, seen: &Path) -> &mut Node {
        let names = seen.iter().skip(1);
        names.fold(&mut self.root, |node, name| node.children.entry(name.to_owned()).or_default())
    }

    /// Removes all that is recorded at and beneath a path.
    pub fn take_node(&mut self, seen: &Path) -> Node {
        let place = seen.parent().zip(seen.file_name()).filter(|_| self.node(seen).is_some());
        place.and_then(|(parent, name)| self.node_mut(parent).children.remove(name)).unwrap_or_default()
    }
}

impl Node {
    /// Where `host` is seen through the renamed folder nearest to it, and how far below that it is.
    fn find_move(&self, seen: &Path, host: &Path) -> Option<(usize, PathBuf)> {
        let own = match &self.origin {
            Some(Origin::Real(real) | Origin::Restyled(real)) => host.strip_prefix(real).ok(),
            _ => None,
        };
        let own = own.map(|rest| (rest.iter().count(), seen.iter().chain(rest).collect()));
        let below = self.children.iter().filter_map(|(name, node)| node.find_move(&seen.join(name), host));
        below.chain(own).min()
    }
}
