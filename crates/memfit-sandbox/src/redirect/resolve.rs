//! Follows a path through the job's view, one name at a time, as the kernel would.

use std::ffi::{OsStr, OsString};
use std::fs::{self, Metadata};
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use super::errno;
use super::tracee::Tracee;
use super::view::View;

const MOST_LINKS: usize = 40;

/// Where a path leads. Its folder exists; the file itself may not.
pub struct Place {
    pub seen: PathBuf,
    pub host: PathBuf,
    pub metadata: Option<Metadata>,
    /// Whether the kernel, given the original path, might end up elsewhere.
    pub diverted: bool,
    /// Whether the path ends in a slash.
    pub wants_folder: bool,
}

impl Place {
    pub fn existing(&self) -> io::Result<&Metadata> {
        match &self.metadata {
            None => Err(errno(libc::ENOENT)),
            Some(metadata) if self.wants_folder && !metadata.is_dir() => Err(errno(libc::ENOTDIR)),
            Some(metadata) => Ok(metadata),
        }
    }
}

impl View {
    pub fn resolve(&self, tracee: Tracee, folder: i32, path: &OsStr, follow: bool) -> io::Result<Place> {
        if path.is_empty() {
            return Err(errno(libc::ENOENT));
        }
        let wants_folder = path.as_bytes().ends_with(b"/");
        let (mut seen, mut diverted) = (PathBuf::from("/"), false);
        if !path.as_bytes().starts_with(b"/") {
            let start = tracee.path_of(folder)?;
            if !start.is_absolute() {
                return Err(errno(libc::ENOTDIR));
            }
            seen = self.seen(&start);
            diverted = seen != start || self.host(&seen) != start;
        }
        let mut pending = Vec::new();
        push_names(&mut pending, path);
        let mut links = 0;
        while let Some(name) = pending.pop() {
            if name == ".." {
                seen.pop();
                continue;
            } else if name == "." {
                continue;
            }
            seen.push(name);
            if seen.as_os_str() == self.upper.as_os_str() {
                // A private path that the job has learnt, as a script does from its own name.
                (seen, diverted) = ("/".into(), true);
                continue;
            }
            let host = self.host(&seen);
            diverted |= host.as_os_str() != seen.as_os_str();
            let last = pending.is_empty();
            let metadata = match host.symlink_metadata() {
                Err(error) if last && error.kind() == io::ErrorKind::NotFound => None,
                other => Some(other?),
            };
            if metadata.as_ref().is_some_and(Metadata::is_symlink) && (follow || !last) {
                links += 1;
                if links > MOST_LINKS {
                    return Err(errno(libc::ELOOP));
                }
                if let Some(mut target) = link_target(tracee, &host)? {
                    if host.starts_with("/proc") && target.is_absolute() {
                        let open = std::mem::take(&mut target);
                        target = self.seen(&open);
                        diverted |= target != open;
                    }
                    seen.pop();
                    if target.is_absolute() {
                        seen = "/".into();
                    }
                    push_names(&mut pending, target.as_os_str());
                    continue;
                }
            }
            if last {
                return Ok(Place { seen, host, metadata, diverted, wants_folder });
            } else if !metadata.is_some_and(|metadata| metadata.is_dir()) {
                return Err(errno(libc::ENOTDIR));
            }
        }
        let host = self.host(&seen);
        diverted |= host != seen;
        Ok(Place { metadata: Some(host.symlink_metadata()?), seen, host, diverted, wants_folder })
    }
}

/// Adds a path's names to a stack, so that the first comes off first.
fn push_names(pending: &mut Vec<OsString>, path: &OsStr) {
    let names = path.as_bytes().rsplit(|&byte| byte == b'/').filter(|name| !name.is_empty());
    pending.extend(names.map(|name| OsStr::from_bytes(name).to_owned()));
}

/// Where a link leads, or `None` for a link in `/proc` that only the kernel can follow.
fn link_target(tracee: Tracee, link: &Path) -> io::Result<Option<PathBuf>> {
    if !link.starts_with("/proc") {
        return fs::read_link(link).map(Some);
    }
    if link == Path::new("/proc/self") || link == Path::new("/proc/thread-self") {
        return Ok(Some(tracee.0.to_string().into()));
    }
    if link.parent() == Some(Path::new("/proc")) {
        return fs::read_link(link).map(Some);
    }
    // The job's output really goes where the user sent it.
    let is_output = link.ends_with("fd/1") || link.ends_with("fd/2");
    Ok(named_file(link).filter(|_| !is_output))
}

/// The path of the open file behind a link in `/proc`, unless it is a pipe, deleted or the like.
pub fn named_file(link: &Path) -> Option<PathBuf> {
    let path = fs::read_link(link).ok().filter(|path| path.is_absolute())?;
    let (open, named) = (link.metadata().ok()?, path.symlink_metadata().ok()?);
    (open.dev() == named.dev() && open.ino() == named.ino()).then_some(path)
}
