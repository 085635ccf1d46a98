//! Starts the process that asks the job's cuDNN for workspaces.

use std::os::fd::AsFd;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::Command;

use memfit_cudnn::Service;
use memfit_null_card::{CardSpec, NullCard};
use memfit_protocol::variable;

use crate::cache;

/// Some thousands of answers.
const MOST_KEPT_BYTES: u64 = 16 << 20;
const PROGRAM_NAME: &str = "dry-run-cudnn";

pub fn serve(folder: &Path, spec: &CardSpec) -> std::io::Result<Service> {
    // cuDNN links to the driver, and gets the null GPU. What it does there must not count as the job's.
    let own_card = folder.join("card");
    NullCard::create(&own_card, spec)?;
    let kept = cache::folder("cudnn");
    // A cache that cannot be trimmed still serves.
    let _ = kept.as_ref().map(|kept| cache::trim(kept, MOST_KEPT_BYTES));
    Service::start(folder, kept, move || {
        let mut command = Command::new("/proc/self/exe");
        // Without the variables that would have it write logs.
        command.arg0(PROGRAM_NAME).env_clear().env(variable::NULL_CARD, &own_card).current_dir(&own_card);
        command
    })
}

pub fn run_if_requested() {
    if std::env::args_os().next().is_some_and(|name| name == PROGRAM_NAME) {
        let launcher = std::io::stdin().as_fd().try_clone_to_owned();
        let served = launcher.and_then(|launcher| memfit_cudnn::answer_until_closed(&launcher.into()));
        std::process::exit(served.is_err().into());
    }
}
