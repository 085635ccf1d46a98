//! The job's first process: starting it, passing signals on to it, and waiting for its end.

// Signal masks and `waitpid` on any child have no safe wrapper among our dependencies.
#![expect(unsafe_code)]

use std::ffi::OsString;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::{Command, ExitStatus};
use std::time::{Duration, Instant};
use std::{io, mem, ptr};

use super::RunError;
use crate::Environment;

const PASSED_ON: &[i32] = &[
    libc::SIGHUP,
    libc::SIGINT,
    libc::SIGQUIT,
    libc::SIGTERM,
    libc::SIGUSR1,
    libc::SIGUSR2,
    libc::SIGALRM,
    libc::SIGABRT,
    libc::SIGWINCH,
    libc::SIGXCPU,
    libc::SIGTSTP,
    libc::SIGCONT,
];

/// Signals that wait until memfit asks for them. Make this before any thread, since threads inherit it.
pub struct HeldSignals {
    held: libc::sigset_t,
    original: libc::sigset_t,
    ignored_children: bool,
}

impl HeldSignals {
    pub fn hold() -> Self {
        // SAFETY: the sets are plain data that these calls fill, and no handler is installed.
        unsafe {
            let (mut held, mut original) = (mem::zeroed(), mem::zeroed());
            libc::sigemptyset(&raw mut held);
            let real_time = libc::SIGRTMIN()..=libc::SIGRTMAX();
            for signal in PASSED_ON.iter().copied().chain(real_time).chain([libc::SIGCHLD]) {
                libc::sigaddset(&raw mut held, signal);
            }
            libc::pthread_sigmask(libc::SIG_BLOCK, &raw const held, &raw mut original);
            // While SIGCHLD is ignored, the kernel throws exit codes away.
            let ignored_children = libc::signal(libc::SIGCHLD, libc::SIG_DFL) == libc::SIG_IGN;
            Self { held, original, ignored_children }
        }
    }

    fn next(&self, patience: Duration) -> Option<libc::siginfo_t> {
        let timeout = libc::timespec {
            tv_sec: patience.as_secs().cast_signed(),
            tv_nsec: patience.subsec_nanos().into(),
        };
        // SAFETY: the three pointers outlive the call, and `info` is plain data.
        unsafe {
            let mut info = mem::zeroed();
            (libc::sigtimedwait(&raw const self.held, &raw mut info, &raw const timeout) > 0).then_some(info)
        }
    }

    /// Sleeps while there is no job yet. Fails on a signal that would have ended the job.
    pub fn pause(&self, time: Duration) -> Result<(), RunError> {
        match self.next(time).map(|info| info.si_signo) {
            None | Some(libc::SIGCHLD | libc::SIGWINCH | libc::SIGCONT) => {}
            Some(signal) if is_ignored(signal) => {}
            Some(libc::SIGTSTP) => stop_self(),
            Some(signal) => return Err(RunError::Interrupted(signal)),
        }
        Ok(())
    }

    /// Lets one signal through, so that memfit can end by it as the job did.
    pub fn release(&self, signal: i32) {
        // SAFETY: as in `hold`.
        unsafe {
            let mut only = mem::zeroed();
            libc::sigemptyset(&raw mut only);
            libc::sigaddset(&raw mut only, signal);
            // Ignoring it first drops a copy that is still pending.
            libc::signal(signal, libc::SIG_IGN);
            libc::pthread_sigmask(libc::SIG_UNBLOCK, &raw const only, ptr::null_mut());
        }
    }
}

/// As under `nohup`.
fn is_ignored(signal: i32) -> bool {
    // SAFETY: with no new action the call only fills `action`, which is plain data.
    unsafe {
        let mut action: libc::sigaction = mem::zeroed();
        libc::sigaction(signal, ptr::null(), &raw mut action) == 0 && action.sa_sigaction == libc::SIG_IGN
    }
}

fn send(process: i32, signal: i32) {
    // SAFETY: `kill` touches no memory.
    unsafe { libc::kill(process, signal) };
}

fn stop_self() {
    send(std::process::id().cast_signed(), libc::SIGSTOP);
}

/// A terminal signals its whole foreground group, but tells only the session's leader that it hung up.
fn job_has_it_too(info: &libc::siginfo_t) -> bool {
    // SAFETY: neither call touches memory.
    let leads_session = unsafe { libc::getsid(0) == libc::getpid() };
    let is_for_memfit = match info.si_signo {
        libc::SIGHUP | libc::SIGCONT => leads_session,
        signal => signal == libc::SIGALRM,
    };
    info.si_code == libc::SI_KERNEL && !is_for_memfit
}

pub struct Job<'a> {
    process: i32,
    status: Option<ExitStatus>,
    signals: &'a HeldSignals,
}

impl<'a> Job<'a> {
    /// The job gets memfit's standard streams and process group.
    pub fn start(
        command: &[OsString],
        environment: &Environment,
        signals: &'a HeldSignals,
    ) -> Result<Self, RunError> {
        let (program, arguments) = command.split_first().ok_or(RunError::NoCommand)?;
        let (mask, ignored_children) = (signals.original, signals.ignored_children);
        let memfit = std::process::id().cast_signed();
        let mut launch = Command::new(program);
        launch.args(arguments).env_clear().envs(&environment.0);
        // SAFETY: these are all plain system calls, which are safe between `fork` and `exec`.
        unsafe {
            // Orphans stay memfit's descendants, so that it can tell which processes are the job's.
            libc::prctl(libc::PR_SET_CHILD_SUBREAPER, 1);
            launch.pre_exec(move || {
                // The only way to pass SIGKILL on.
                libc::prctl(libc::PR_SET_PDEATHSIG, libc::SIGKILL);
                if libc::getppid() != memfit {
                    libc::_exit(128 + libc::SIGKILL);
                }
                if ignored_children {
                    libc::signal(libc::SIGCHLD, libc::SIG_IGN);
                }
                libc::pthread_sigmask(libc::SIG_SETMASK, &raw const mask, ptr::null_mut());
                Ok(())
            });
        }
        let child = launch.spawn().map_err(|cause| match cause.kind() {
            io::ErrorKind::NotFound => RunError::CommandNotFound(program.clone()),
            _ => RunError::CannotExecute { program: program.clone(), cause },
        })?;
        Ok(Self { process: child.id().cast_signed(), status: None, signals })
    }

    /// Passes signals on until the job ends or the time is up.
    pub fn wait(&mut self, patience: Duration) -> Option<ExitStatus> {
        let deadline = Instant::now() + patience;
        loop {
            self.reap();
            let left = deadline.saturating_duration_since(Instant::now());
            if self.status.is_some() || left.is_zero() {
                return self.status;
            }
            let Some(info) = self.signals.next(left) else { continue };
            if info.si_signo != libc::SIGCHLD && !job_has_it_too(&info) {
                send(self.process, info.si_signo);
            }
            if info.si_signo == libc::SIGTSTP && !is_ignored(libc::SIGTSTP) {
                stop_self();
            }
        }
    }

    /// Collects the children that have ended, and says whether any is left.
    fn reap(&mut self) -> bool {
        loop {
            let mut status = 0;
            // SAFETY: `status` outlives the call.
            match unsafe { libc::waitpid(-1, &raw mut status, libc::WNOHANG) } {
                ended if ended == self.process => self.status = Some(ExitStatus::from_raw(status)),
                ended if ended <= 0 => return ended == 0,
                _ => {}
            }
        }
    }

    /// Gives the processes that the job left behind a moment to end.
    pub fn wait_for_orphans(&mut self, patience: Duration) {
        let deadline = Instant::now() + patience;
        while self.reap() && Instant::now() < deadline {
            self.signals.next(deadline.saturating_duration_since(Instant::now()));
        }
    }

    /// Ends the job, and one of its descendants.
    pub fn kill_with(&mut self, descendant: u32) {
        send(descendant.cast_signed(), libc::SIGKILL);
        if self.status.is_none() {
            send(self.process, libc::SIGKILL);
        }
    }
}
