//! Keeps the models that a job downloaded, by adding them to the real caches.
//!
//! The job writes the caches privately, like everything else. Only finished files with new names
//! are copied out, so nothing that exists is ever replaced.
//!
//! The Hub's library names a file only once it is whole. Anything may write to `torch.hub`'s folder, so a file there
//! counts as finished if the probe saw its download return, or else if the job ended well by itself.

use std::fs::{self, Metadata};
use std::io;
use std::path::{Path, PathBuf};

use memfit_protocol::file;

use crate::protocol::Plan;
use crate::snapshot::PrivateFiles;
use crate::tree;

/// Appears in the shared folder.
pub const KEPT_SOME: &str = "kept-downloads";
const UNFINISHED: &[&str] = &["incomplete", "lock", "partial", "tmp"];
const HUB_REPOSITORIES: &[&str] = &["models--", "datasets--"];
const HUB_FOLDERS: &[&str] = &["blobs", "snapshots", "refs", "trees", ".no_exist"];

pub fn keep(plan: &Plan, files: &PrivateFiles, ended_well: bool) {
    if !plan.allow_network {
        return;
    }
    let variable = |name| plan.variable(name).map(|value| expand_home(plan, Path::new(value)));
    let caches = variable("XDG_CACHE_HOME").or_else(|| Some(variable("HOME")?.join(".cache")));
    let home = |name, default| variable(name).or_else(|| Some(caches.as_ref()?.join(default)));
    let hub = ["HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE", "TRANSFORMERS_CACHE"].map(variable);
    let default_hub = home("HF_HOME", "huggingface").map(|home| home.join("hub"));
    for cache in hub.into_iter().chain([default_hub]).flatten() {
        let is_wanted = if plan.no_weights { is_hub_data_set } else { is_hub_download };
        copy_out(plan, files, &cache, |_, relative, _| is_wanted(relative));
    }
    if let Some(torch) = home("TORCH_HOME", "torch") {
        let notes = fs::read(plan.shared.join(file::DOWNLOADED)).unwrap_or_default();
        let finished: Vec<(PathBuf, u64)> =
            serde_json::Deserializer::from_slice(&notes).into_iter().map_while(Result::ok).collect();
        copy_out(plan, files, &torch.join("hub"), |path, _, file| {
            ended_well || finished.iter().any(|(noted, bytes)| noted == path && *bytes == file.len())
        });
    }
}

fn expand_home(plan: &Plan, path: &Path) -> PathBuf {
    match (path.strip_prefix("~"), plan.variable("HOME")) {
        (Ok(rest), Some(home)) => Path::new(home).join(rest),
        _ => path.to_owned(),
    }
}

fn is_hub_data_set(relative: &Path) -> bool {
    is_hub_download(relative) && relative.as_os_str().as_encoded_bytes().starts_with(b"datasets--")
}

fn is_hub_download(relative: &Path) -> bool {
    let mut names = relative.iter().map(|name| name.to_str().unwrap_or_default());
    let first = names.next().unwrap_or_default();
    // Newer caches keep large files in one store for all repositories.
    first == "blobs"
        || HUB_REPOSITORIES.iter().any(|prefix| first.starts_with(prefix))
            && names.next().is_some_and(|folder| HUB_FOLDERS.contains(&folder))
}

/// `wanted` gets a file's whole path, and the part of it below `cache`.
fn copy_out(
    plan: &Plan,
    files: &PrivateFiles,
    cache: &Path,
    wanted: impl Fn(&Path, &Path, &Metadata) -> bool,
) {
    let Some(cache) = resolve(cache) else { return };
    for layer in files.layers.iter().filter(|layer| cache.starts_with(&layer.at)) {
        let mut contents: Vec<_> = layer.contents(&cache).into_iter().flatten().collect();
        // Links come last, so that none dangles if this is cut short.
        contents.sort_by_key(|(_, metadata)| metadata.is_symlink());
        for (path, metadata) in contents {
            let unfinished = path.extension().is_some_and(|end| UNFINISHED.iter().any(|u| end == *u));
            if (metadata.is_file() || metadata.is_symlink())
                && !unfinished
                && path.strip_prefix(&cache).is_ok_and(|relative| wanted(&path, relative, &metadata))
                && path.symlink_metadata().is_err()
            {
                // A file that cannot be kept is only downloaded again.
                let _ = add(&tree::beneath(&files.view, &path), &path);
                let _ = fs::write(plan.shared.join(KEPT_SOME), "");
            }
        }
    }
}

/// The path without symbolic links, of which only the start need exist.
fn resolve(path: &Path) -> Option<PathBuf> {
    let path = std::path::absolute(path).ok()?;
    path.ancestors().find_map(|start| Some(start.canonicalize().ok()?.join(path.strip_prefix(start).ok()?)))
}

/// Makes `real` appear whole, unless something has that name.
fn add(private: &Path, real: &Path) -> io::Result<()> {
    let folder = real.parent().ok_or(io::ErrorKind::InvalidInput)?;
    fs::create_dir_all(folder)?;
    if private.is_symlink() {
        return tree::copy(private, real);
    }
    let mut copy = tempfile::Builder::new().suffix(".incomplete").tempfile_in(folder)?;
    io::copy(&mut fs::File::open(private)?, copy.as_file_mut())?;
    copy.as_file().set_permissions(private.metadata()?.permissions())?;
    copy.persist_noclobber(real).map(drop).map_err(|failure| failure.error)
}
