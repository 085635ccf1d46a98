//! Picks the best protection that this system offers, and starts jobs under it.

use std::fs::File;

use memfit_protocol::{Caveat, caveat, variable};

use crate::protocol::{Files, Mechanism, Namespaces, Plan, Policy};
use crate::{Error, Job, JobSpec, Scratch, Streams, environment, failure, scratch, sys};

pub struct Sandbox {
    scratch: Scratch,
    policy: Policy,
    mechanism: Mechanism,
}

impl Sandbox {
    /// Tries each mechanism for real, best first, and keeps the first that works.
    pub fn new(scratch: &Scratch, policy: Policy) -> Result<Self, Error> {
        let mut reason = String::new();
        let mut works_if_open = false;
        for mechanism in candidates(sys::landlock_version()) {
            let sandbox = Self { scratch: scratch.clone(), policy, mechanism };
            // The flag never gives up protection that is there.
            if mechanism.files == Files::Real && (works_if_open || !policy.unprotected) {
                break;
            }
            match sandbox.try_mechanism() {
                Ok(()) if mechanism.can_close_network() || policy.allow_network => return Ok(sandbox),
                Ok(()) => works_if_open = true,
                Err(_) if scratch::is_full(scratch.root()) => return Err(scratch.full_disk()),
                Err(Error::Setup(failure)) => reason = failure,
                Err(error @ (Error::Scratch(_) | Error::DiskFull(_))) => return Err(error),
                // Some filters kill a process that makes a forbidden call.
                Err(error) => reason = error.to_string(),
            }
        }
        if works_if_open {
            return Err(Error::OpenNetwork);
        }
        Err(Error::NoProtection(format!("ptrace is denied, and no overlay can be mounted: {reason}")))
    }

    /// What the protection cannot do, which the user should hear before the job starts.
    pub fn caveats(&self) -> Vec<Caveat> {
        let Mechanism { files, landlock, .. } = self.mechanism;
        let mut caveats = Vec::new();
        if files == Files::Real {
            caveats.push(caveat::unprotected());
        } else if files == Files::Redirect && !landlock {
            caveats.push(caveat::protected_by_tracing());
        }
        if self.policy.allow_network {
            caveats.push(caveat::network_allowed());
        }
        caveats
    }

    /// Whether downloads were kept since this was last asked. A job that began before may not see them.
    pub fn has_new_downloads(&self) -> bool {
        std::fs::remove_file(self.scratch.shared().join(crate::downloads::KEPT_SOME)).is_ok()
    }

    /// Whether two jobs can run at once without meeting in a file, a port or a download.
    pub fn keeps_jobs_apart(&self) -> bool {
        self.protects_files() && !self.policy.allow_network
    }

    pub fn protects_files(&self) -> bool {
        self.mechanism.files != Files::Real
    }

    /// Starts a job in a fresh private view of the files.
    pub fn spawn(&self, mut spec: JobSpec) -> Result<Job, Error> {
        if spec.command.is_empty() {
            return Err(Error::CommandNotFound("(none given)".to_owned()));
        }
        environment::add_switches(&mut spec.environment, self.policy, self.scratch.root());
        if matches!(spec.streams, Streams::Inherit) && !self.policy.allow_network {
            // Nobody reads this job's output for `explain_failure`, so the probe's guards say it.
            spec.environment
                .insert(variable::OFFLINE_HINT.into(), failure::network_closed(self.policy).into());
        }
        self.start(spec).map_err(|error| {
            if scratch::is_full(self.scratch.root()) { self.scratch.full_disk() } else { error }
        })
    }

    /// For a job that failed. It may have removed what filled the disk, and then only its output tells.
    pub fn check_for_full_disk(&self, output_tail: &str) -> Result<(), Error> {
        let is_full = self.protects_files() && failure::is_for_want_of_space(output_tail);
        if is_full { Err(self.scratch.full_disk()) } else { Ok(()) }
    }

    /// Says how the protection may have caused a failure, given the end of the job's output.
    pub fn explain_failure(&self, output_tail: &str) -> Option<String> {
        failure::explain(output_tail, self.policy, self.mechanism)
    }

    fn try_mechanism(&self) -> Result<(), Error> {
        let streams = Streams::Capture(File::options().write(true).open("/dev/null")?);
        let environment = std::env::vars_os().collect();
        match self
            .start(JobSpec { command: Vec::new(), environment, streams, replacements: Vec::new() })?
            .wait(None)?
        {
            Some(status) if !status.success() => Err(Error::Setup(format!("the test got {status}"))),
            _ => Ok(()),
        }
    }

    fn start(&self, spec: JobSpec) -> Result<Job, Error> {
        let plan = Plan {
            mechanism: self.mechanism,
            allow_network: self.policy.allow_network,
            no_weights: self.policy.no_weights,
            foreground: matches!(spec.streams, Streams::Inherit),
            command: spec.command,
            replacements: spec.replacements.into_iter().map(|(from, to)| (from.into(), to.into())).collect(),
            environment: spec.environment.into_iter().collect(),
            scratch: self.scratch.root().to_owned(),
            shared: self.scratch.shared().to_owned(),
            private: scratch::private_folder("", self.scratch.root()).map_err(Error::Scratch)?,
        };
        Job::start(&plan, spec.streams, self.scratch.clone())
    }
}

/// The mechanisms to try, best first.
fn candidates(landlock_version: i64) -> Vec<Mechanism> {
    // Landlock's first version forbids renames between folders, which only redirection works around.
    let overlay = |namespaces| Mechanism {
        files: Files::Overlay,
        namespaces,
        landlock: landlock_version > 1,
        has_own_network: true,
    };
    // In a user namespace, a privileged process would lose its rights over other users' files.
    let privileged = rustix::thread::capabilities(None).is_ok_and(|held| !held.effective.is_empty());
    let network = if privileged {
        [Namespaces::Privileged, Namespaces::None]
    } else {
        [Namespaces::User, Namespaces::None]
    };
    let with = |files, landlock| {
        network.map(|namespaces| Mechanism {
            files,
            namespaces,
            landlock,
            has_own_network: namespaces != Namespaces::None,
        })
    };

    let mut candidates = Vec::new();
    // An overlay in a user namespace can neither rename a folder nor copy up what belongs to
    // another user or group, so redirection goes before it.
    if landlock_version > 0 {
        candidates.extend(with(Files::Redirect, true));
    }
    let rank = if crate::overlay::has_automounts() { candidates.len() } else { 0 };
    candidates.insert(rank, overlay(Namespaces::Privileged));
    candidates.push(overlay(Namespaces::User));
    candidates.extend(with(Files::Redirect, false));
    // Nothing is left that could close the network, so these are for a job that is allowed it.
    candidates.extend(
        [Namespaces::Privileged, Namespaces::User]
            .map(|it| Mechanism { has_own_network: false, ..overlay(it) }),
    );
    candidates.extend(with(Files::Real, false));
    candidates
}
