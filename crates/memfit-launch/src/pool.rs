//! The variables that put a job on memfit's pool, and the RAM that a run on it may take.

use std::fs;
use std::os::unix::fs::symlink;
use std::path::Path;

use memfit_protocol::variable;

use crate::{Environment, Error, Installation};

pub(crate) const LIBRARY_FILE: &str = "libmemfit_hooks.so";

/// Puts each PyTorch process of a real run on the host pool. `scratch` gets links, and each process
/// leaves its account in a folder of its own under `accounts`.
pub fn add_to_real_run(
    environment: &mut Environment,
    scratch: &Path,
    accounts: &Path,
    host_limit: Option<u64>,
    cuda: bool,
) -> Result<(), Error> {
    let installation = Installation::locate()?;
    // Links give plain paths, which LD_PRELOAD and PYTHONPATH need.
    let (library, probe) = (scratch.join(LIBRARY_FILE), scratch.join("probe"));
    symlink(installation.library(LIBRARY_FILE)?, &library)?;
    symlink(&installation.probe, &probe)?;
    fs::create_dir(accounts)?;
    environment.prepend("PYTHONPATH", &probe.join("boot"));
    environment.set(variable::POOL_LIBRARY, &library);
    environment.set(variable::POOL_REPORT, accounts);
    if let Some(limit) = host_limit {
        environment.set(variable::HOST_LIMIT, limit.to_string());
        // The limit then holds in processes that the probe cannot enter, such as `python -I`.
        environment.append("LD_PRELOAD", &library);
    }
    if cuda {
        environment.set(variable::POOL_CUDA, "1");
    }
    Ok(())
}

/// The host limit of a `memfit run` that this process is itself inside.
pub fn inherited_host_limit() -> Option<u64> {
    std::env::var(variable::HOST_LIMIT).ok()?.parse().ok()
}

/// What this machine, and this process's control group, could give a job now.
pub fn available_ram_bytes() -> Option<u64> {
    let machine = field(&fs::read_to_string("/proc/meminfo").ok()?, "MemAvailable:")? * 1024;
    let groups = fs::read_to_string("/proc/self/cgroup").unwrap_or_default();
    Some(left_in_groups(&groups, Path::new("/sys/fs/cgroup")).map_or(machine, |left| left.min(machine)))
}

fn field(text: &str, name: &str) -> Option<u64> {
    text.lines().find_map(|line| line.strip_prefix(name)?.split_whitespace().next()?.parse().ok())
}

/// The least that a group or one above it has left, in either version of control groups. Cached files count against a
/// group too, and give way. Shared memory does not.
fn left_in_groups(groups: &str, mount: &Path) -> Option<u64> {
    let left = groups.lines().filter_map(|line| {
        let (controllers, own) = line.split_once(':')?.1.split_once(":/")?;
        let (root, limit, held) = match controllers {
            "" => (mount.to_owned(), "memory.max", ["anon ", "shmem "]),
            _ if controllers.split(',').any(|name| name == "memory") => {
                (mount.join("memory"), "memory.limit_in_bytes", ["total_rss ", "total_shmem "])
            }
            _ => return None,
        };
        let left_in = |group: &Path| {
            let read = |file| fs::read_to_string(root.join(group).join(file)).ok();
            let (limit, figures) = (field(&read(limit)?, "")?, read("memory.stat").unwrap_or_default());
            Some(limit.saturating_sub(held.iter().filter_map(|name| field(&figures, name)).sum()))
        };
        Path::new(own).ancestors().filter_map(left_in).min()
    });
    left.min()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn both_versions_of_control_groups_limit_and_shared_memory_is_not_free() -> std::io::Result<()> {
        let mount = tempfile::tempdir()?;
        for (file, text) in [
            ("job/memory.max", "1000"),
            ("job/memory.stat", "anon 100\nfile 700\nshmem 200\nshmem_thp 0"),
            ("job/step/memory.max", "max"),
            ("memory/slurm/memory.limit_in_bytes", "2000"),
            ("memory/slurm/memory.stat", "rss 1\ntotal_rss 300\ntotal_rss_huge 9\ntotal_shmem 500"),
        ] {
            let path = mount.path().join(file);
            fs::create_dir_all(path.with_file_name(""))?;
            fs::write(path, text)?;
        }
        assert_eq!(left_in_groups("0::/job/step", mount.path()), Some(700));
        assert_eq!(left_in_groups("5:cpu:/job\n4:memory:/slurm/task\n0::/", mount.path()), Some(1200));
        assert_eq!(left_in_groups("0::/", mount.path()), None);
        Ok(())
    }
}
