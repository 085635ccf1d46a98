//! Builds a private view of the whole file tree from overlay mounts, and enters it.
//!
//! The mounts exist only in the job's namespace, so whoever removes the private folder can never
//! reach a real file through one.

use std::collections::BTreeMap;
use std::ffi::{CString, OsString};
use std::fs::{self, File, Permissions};
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::ffi::OsStringExt;
use std::os::unix::fs::{MetadataExt, PermissionsExt, symlink};
use std::path::{Path, PathBuf};

use rustix::fs::{Access, Mode, OFlags};
use rustix::mount::{self, MountFlags, MountPropagationFlags};

use crate::error::Context;
use crate::protocol::{Namespaces, Plan};
use crate::snapshot::Layer;
use crate::{network, tree};

/// A file that is a mount of its own cannot be overlaid. Up to this size, it is copied.
const LARGEST_COPIED_FILE: u64 = 1 << 20;

/// File systems that show the kernel's state, or that would block when looked at.
const KERNEL_FILE_SYSTEMS: &[&str] = &["autofs", "devpts", "mqueue", "nsfs", "proc", "sysfs"];

struct Builder<'a> {
    plan: &'a Plan,
    root: PathBuf,
    /// The real mount points, with their file system types.
    mounts: BTreeMap<PathBuf, String>,
    /// The folders that a job most often writes to.
    favourites: Vec<PathBuf>,
    layers: Vec<Layer>,
    stores: usize,
}

/// The file in which the job leaves the list of its layers for the supervisor.
pub fn layer_list(plan: &Plan) -> PathBuf {
    plan.private.join("layers")
}

pub fn enter(plan: &Plan) -> io::Result<()> {
    let working_folder = std::env::current_dir().context("finding the working folder")?;
    // A mount that arrived from the host later would be real and writable.
    mount::mount_change("/", MountPropagationFlags::PRIVATE | MountPropagationFlags::REC)
        .context("making the mounts private")?;
    let named = ["HOME", "TMPDIR"].into_iter().filter_map(|name| plan.variable(name));
    let favourites = named
        .map(PathBuf::from)
        .chain([working_folder.clone(), "/var/tmp".into(), plan.private.clone()])
        .filter_map(|folder| folder.canonicalize().ok());
    let mut builder = Builder {
        plan,
        root: plan.private.join("root"),
        favourites: favourites.collect(),
        mounts: read_mounts()?,
        layers: Vec::new(),
        stores: 0,
    };
    fs::create_dir(&builder.root)?;
    builder.build()?;
    fs::write(layer_list(plan), serde_json::to_vec(&builder.layers)?)?;
    rustix::process::chroot(&builder.root).context("entering the private view")?;
    // The old working folder still leads to the real files.
    std::env::set_current_dir(&working_folder).context("entering the working folder")
}

impl Builder<'_> {
    fn build(&mut self) -> io::Result<()> {
        self.cover(Path::new("/")).context("mounting an overlay")?;
        for path in self.mounts.clone().into_keys().skip(1) {
            if path.starts_with("/dev/shm") || !is_kernel_tree(&path) || path.iter().count() == 2 {
                // A mount that cannot be shown, such as another user's, stays an empty folder.
                let _ = self.cover(&path).or_else(|_| self.show_read_only(&path));
            }
        }
        if !self.mounts.contains_key(Path::new("/dev/shm")) {
            let _ = self.cover(Path::new("/dev/shm"));
        }
        let shared = &self.plan.shared;
        mount::mount_bind(shared, self.target(shared)).context("mounting the shared folder")?;
        if !self.plan.allow_network
            && let Ok(hosts) = fs::canonicalize(network::HOSTS)
        {
            let copy = self.new_store()?.join("hosts");
            fs::write(&copy, network::hosts_file())?;
            mount::mount_bind(copy, self.target(&hosts)).context("mounting the hosts file")?;
        }
        // In a user namespace, the kernel copies up no file of another user. No overlay changes a read-only mount.
        for path in self.plan.replacements.iter().map(|(_, target)| Path::new(target)) {
            if File::options().write(true).open(self.target(path)).is_err() {
                self.cover_with_copy(path).context(format!("covering {}", path.display()))?;
            }
        }
        Ok(())
    }

    fn target(&self, path: &Path) -> PathBuf {
        tree::beneath(&self.root, path)
    }

    fn new_store(&mut self) -> io::Result<PathBuf> {
        self.stores += 1;
        let store = self.plan.private.join(self.stores.to_string());
        fs::create_dir(&store)?;
        Ok(store)
    }

    /// Shows the real `path` in the view, so that writes to it stay private.
    fn cover(&mut self, path: &Path) -> io::Result<()> {
        if path == Path::new("/proc") {
            return Ok(mount::mount_bind_recursive(path, self.target(path))?);
        }
        let kind = self.mounts.get(path).map_or("", String::as_str);
        if KERNEL_FILE_SYSTEMS.contains(&kind) || path == Path::new("/dev") {
            return self.show_read_only(path);
        }
        let metadata = path.metadata()?;
        if !metadata.is_dir() {
            let writable = rustix::fs::access(path, Access::WRITE_OK).is_ok();
            if !writable || !metadata.is_file() || metadata.len() > LARGEST_COPIED_FILE {
                return self.show_read_only(path);
            }
            return self.cover_with_copy(path);
        }
        // In a user namespace, the kernel refuses to overlay a folder that holds other mounts.
        if self.plan.mechanism.namespaces == Namespaces::User && self.mounts_in(path).count() > 0 {
            return self.cover_each_entry(path);
        }
        self.overlay(path)
    }

    fn cover_with_copy(&mut self, file: &Path) -> io::Result<()> {
        let copy = self.new_store()?.join("file");
        tree::copy(file, &copy)?;
        fs::set_permissions(&copy, Permissions::from_mode(file.metadata()?.mode() | 0o600))?;
        mount::mount_bind(&copy, self.target(file))?;
        self.layers.push(Layer { at: file.into(), upper: copy, shows_real_files: false });
        Ok(())
    }

    fn mounts_in<'a>(&'a self, folder: &'a Path) -> impl Iterator<Item = &'a PathBuf> {
        self.mounts.keys().filter(move |mount| *mount != folder && mount.starts_with(folder))
    }

    fn overlay(&mut self, path: &Path) -> io::Result<()> {
        let store = self.new_store()?;
        let (upper, work) = (store.join("upper"), store.join("work"));
        fs::create_dir(&upper)?;
        fs::create_dir(&work)?;
        let features: &[&str] = if self.plan.mechanism.namespaces == Namespaces::User {
            // The kernel cannot copy up another user's folder, such as /home, on the way to ours.
            for rest in self.favourites.iter().filter_map(|folder| folder.strip_prefix(path).ok()) {
                fs::create_dir_all(upper.join(rest))?;
                for folder in rest.ancestors() {
                    tree::copy_attributes(&path.join(folder).metadata()?, &upper.join(folder))?;
                }
            }
            &[",userxattr,volatile", ",userxattr", ""]
        } else {
            // Without `volatile` (Linux 5.10), unmounting flushes the whole disk. gVisor takes no features.
            &[",redirect_dir=on,metacopy=on,volatile", ",redirect_dir=on", ""]
        };
        tree::copy_attributes(&path.metadata()?, &upper)?;
        // Descriptors stand in for paths, in which commas and colons would split the options.
        let open = |folder: &Path| rustix::fs::open(folder, OFlags::PATH, Mode::empty());
        let folders = [open(path)?, open(&upper)?, open(&work)?];
        let [lower_name, upper_name, work_name] =
            folders.each_ref().map(|folder| format!("/proc/self/fd/{}", folder.as_raw_fd()));
        let mut mounted = Err(rustix::io::Errno::INVAL);
        for features in features {
            let options = CString::new(format!(
                "lowerdir={lower_name},upperdir={upper_name},workdir={work_name}{features}"
            ))?;
            let (target, flags) = (self.target(path), inherited_flags(path)?);
            mounted = mounted.or_else(|_| mount::mount("overlay", target, "overlay", flags, &*options));
        }
        mounted?;
        self.layers.push(Layer { at: path.into(), upper, shows_real_files: true });
        Ok(())
    }

    /// Stands a private folder in for `folder`, and covers what it holds one by one.
    fn cover_each_entry(&mut self, folder: &Path) -> io::Result<()> {
        let entries: Vec<_> = fs::read_dir(folder)?.flatten().collect();
        let upper = self.new_store()?;
        mount::mount_bind(&upper, self.target(folder))?;
        for entry in entries {
            let (path, stand_in) = (entry.path(), upper.join(entry.file_name()));
            let kind = entry.file_type()?;
            if kind.is_symlink() {
                symlink(fs::read_link(&path)?, stand_in)?;
                continue;
            } else if kind.is_dir() {
                fs::create_dir(stand_in)?;
            } else {
                File::create(stand_in)?;
            }
            if !self.mounts.contains_key(&path) {
                let _ = self.cover(&path).or_else(|_| self.show_read_only(&path));
            }
        }
        tree::copy_attributes(&folder.metadata()?, &upper)?;
        self.layers.push(Layer { at: folder.into(), upper, shows_real_files: false });
        Ok(())
    }

    fn show_read_only(&self, path: &Path) -> io::Result<()> {
        let target = self.target(path);
        mount::mount_bind_recursive(path, &target)?;
        let sealed = crate::sys::make_read_only(&target).or_else(|_| {
            // Before Linux 5.12, each mount takes a call of its own.
            self.mounts_in(path).map(PathBuf::as_path).chain([path]).try_for_each(|path| {
                let flags = MountFlags::BIND | MountFlags::RDONLY | inherited_flags(path)?;
                io::Result::Ok(mount::mount_remount(self.target(path), flags, "")?)
            })
        });
        if sealed.is_err() {
            mount::unmount(&target, mount::UnmountFlags::DETACH)?;
        }
        sealed
    }
}

/// Whether folders are mounted on first use, which an overlay would hide.
pub fn has_automounts() -> bool {
    read_mounts()
        .is_ok_and(|mounts| mounts.iter().any(|(path, kind)| kind == "autofs" && !is_kernel_tree(path)))
}

/// Whether `path` lies in a tree that is shown whole, with the mounts in it.
fn is_kernel_tree(path: &Path) -> bool {
    ["/dev", "/proc", "/sys"].iter().any(|tree| path.starts_with(tree))
}

/// The restrictions of the real mount, which its stand-in keeps.
fn inherited_flags(path: &Path) -> io::Result<MountFlags> {
    let kept = MountFlags::RDONLY | MountFlags::NOSUID | MountFlags::NODEV | MountFlags::NOEXEC;
    Ok(MountFlags::from_bits_truncate(rustix::fs::statvfs(path)?.f_flag.bits() as u32) & kept)
}

fn read_mounts() -> io::Result<BTreeMap<PathBuf, String>> {
    let mut mounts = BTreeMap::from([("/".into(), String::new())]);
    for line in fs::read("/proc/self/mounts")?.split(|&byte| byte == b'\n') {
        if let [_, point, kind, ..] = line.split(|&byte| byte == b' ').collect::<Vec<_>>()[..] {
            mounts.insert(unescape(point), String::from_utf8_lossy(kind).into_owned());
        }
    }
    Ok(mounts)
}

/// Undoes the kernel's octal escapes, such as `\040` for a space.
fn unescape(mut text: &[u8]) -> PathBuf {
    let mut path = Vec::new();
    loop {
        let (byte, rest) = match text {
            [b'\\', a, b, c, rest @ ..] => ((a & 3) << 6 | (b & 7) << 3 | (c & 7), rest),
            [byte, rest @ ..] => (*byte, rest),
            [] => return OsString::from_vec(path).into(),
        };
        path.push(byte);
        text = rest;
    }
}
