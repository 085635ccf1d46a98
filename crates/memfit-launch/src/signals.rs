//! Catches the signals that would end memfit, so that it can end the job and clean up first.

use std::io;

use signal_hook::consts::{SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2};
use signal_hook::iterator::SignalsInfo;
use signal_hook::iterator::exfiltrator::WithRawSiginfo;

pub struct Caught {
    pub signal: i32,
    /// The terminal sent it to the whole foreground group, so the job has it already.
    pub from_terminal: bool,
}

pub struct Signals(SignalsInfo<WithRawSiginfo>);

impl Signals {
    pub fn catch() -> io::Result<Self> {
        // A signal that is ignored, as under nohup, stays ignored for memfit and for the job.
        let status = std::fs::read_to_string("/proc/self/status").unwrap_or_default();
        let ignored = status.lines().find_map(|line| line.strip_prefix("SigIgn:"));
        let ignored = ignored.and_then(|mask| u64::from_str_radix(mask.trim(), 16).ok()).unwrap_or(0);
        let wanted = [SIGINT, SIGTERM, SIGHUP, SIGQUIT, SIGUSR1, SIGUSR2];
        Ok(Self(SignalsInfo::new(wanted.into_iter().filter(|signal| ignored >> (signal - 1) & 1 == 0))?))
    }

    pub fn pending(&mut self) -> Option<Caught> {
        let info = self.0.pending().next()?;
        Some(Caught { signal: info.si_signo, from_terminal: info.si_code == libc::SI_KERNEL })
    }
}

/// Ends this process as the signal would have, so that a calling shell sees why.
pub fn die_by_signal(signal: i32) -> ! {
    // A core dump would be memfit's and not the job's, so those signals become a shell's code for them.
    if !matches!(signal, libc::SIGSEGV | libc::SIGABRT | libc::SIGBUS | libc::SIGILL | libc::SIGFPE | SIGQUIT)
    {
        let _ = signal_hook::low_level::emulate_default_handler(signal);
    }
    std::process::exit(128 + signal)
}
