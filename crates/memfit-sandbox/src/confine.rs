//! What the forked command does to itself before it executes.

use std::fs::{self, File};
use std::io;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::Command;
use std::time::{Duration, SystemTime};

use rustix::process::{Signal, getegid, geteuid};

use crate::error::Context;
use crate::protocol::{Files, Namespaces, Plan, StartFailure};
use crate::{overlay, redirect, sys, write_rules};

/// Enters the job's namespaces and, with an overlay, its view of the files.
pub fn isolate(plan: &Plan) -> io::Result<()> {
    if !plan.foreground {
        rustix::process::setsid()?;
    }
    let (user, group) = (geteuid().as_raw(), getegid().as_raw());
    let wanted = |condition, flag| if condition { flag } else { 0 };
    let closes_network = !plan.allow_network && plan.mechanism.has_own_network;
    let namespaces = wanted(plan.mechanism.files == Files::Overlay, libc::CLONE_NEWNS)
        | wanted(closes_network, libc::CLONE_NEWNET);
    if namespaces != 0 && plan.mechanism.namespaces != Namespaces::None {
        if plan.mechanism.namespaces == Namespaces::User {
            sys::unshare(libc::CLONE_NEWUSER).context("creating a user namespace")?;
            fs::write("/proc/self/setgroups", "deny")
                .and_then(|()| fs::write("/proc/self/uid_map", format!("{user} {user} 1")))
                .and_then(|()| fs::write("/proc/self/gid_map", format!("{group} {group} 1")))
                .context("entering a user namespace")?;
        }
        sys::unshare(namespaces).context("creating namespaces")?;
        if closes_network {
            sys::bring_loopback_up().context("starting the loopback interface")?;
        }
    }
    if plan.mechanism.files == Files::Overlay {
        overlay::enter(plan)?;
    }
    Ok(rustix::process::set_parent_process_death_signal(Some(Signal::KILL))?)
}

/// Gives up the right to write real files, and proves it on the real `canary`, which is empty.
pub fn lock_down(plan: &Plan, canary: &File) -> io::Result<()> {
    match plan.mechanism.files {
        Files::Real => return Ok(()),
        Files::Overlay if plan.mechanism.landlock => write_rules::allow_only(&[Path::new("/")])?,
        Files::Overlay => {}
        Files::Redirect => {
            if plan.mechanism.landlock {
                write_rules::allow_only(&[&plan.redirected_files(), &plan.shared])?;
            }
            redirect::install_filter().context("installing a seccomp filter")?;
        }
    }
    fs::write(plan.canary(), "junk").context("writing a test file")?;
    if fs::read(plan.canary())? != b"junk" || canary.metadata()?.len() != 0 {
        return Err(io::Error::other("a test write was not redirected"));
    }
    plan.replacements.iter().try_for_each(|(source, target)| {
        replace(source.as_ref(), target.as_ref())
            .context(format!("changing {} in the private view", target.display()))
    })
}

fn replace(source: &Path, target: &Path) -> io::Result<()> {
    let mut file = File::create(target)?;
    io::copy(&mut File::open(source)?, &mut file)?;
    // Python's bytecode is stale only if the second or the size differs.
    // Only the file's owner may set that.
    let _ = file.set_modified(SystemTime::now() + Duration::from_secs(2));
    Ok(())
}

/// Becomes the command, and returns only if that fails.
pub fn execute(plan: &Plan) -> StartFailure {
    let Some((program, arguments)) = plan.command.split_first() else { std::process::exit(0) };
    let environment = plan.environment.iter().cloned();
    let error = Command::new(program).args(arguments).env_clear().envs(environment).exec();
    // The search of PATH reports a folder that it may not enter even when no such program exists.
    let searched = !program.as_encoded_bytes().contains(&b'/');
    let mut folders = plan.variable("PATH").into_iter().flat_map(std::env::split_paths);
    let missing = searched && !folders.any(|folder| folder.join(program).is_file());
    let errno = if missing { libc::ENOENT } else { error.raw_os_error().unwrap_or(libc::EINVAL) };
    StartFailure::Execute { errno }
}
