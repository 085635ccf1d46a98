//! A terminal for a job whose output is captured. Scripts ask it for the width of their progress bars.

use std::io::{self, IsTerminal, stdin};
use std::os::fd::OwnedFd;

use rustix::pty::{self, OpenptFlags};
use rustix::termios::{self, LocalModes, OptionalActions, SpecialCodeIndex};

/// As large as the user's own. Nobody types at it, so each read ends at once, as that of an empty file does.
pub struct Terminal {
    /// The terminal hangs up when this closes.
    pub keyboard: OwnedFd,
    pub of_job: OwnedFd,
}

impl Terminal {
    /// `None` if memfit was not started from a terminal.
    pub fn like_the_users() -> io::Result<Option<Self>> {
        if !stdin().is_terminal() {
            return Ok(None);
        }
        let flags = OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC;
        let keyboard = pty::openpt(flags)?;
        pty::unlockpt(&keyboard)?;
        let of_job = pty::ioctl_tiocgptpeer(&keyboard, flags)?;
        termios::tcsetwinsize(&of_job, termios::tcgetwinsize(stdin())?)?;
        let mut modes = termios::tcgetattr(&of_job)?;
        modes.local_modes.remove(LocalModes::ICANON);
        modes.special_codes[SpecialCodeIndex::VMIN] = 0;
        modes.special_codes[SpecialCodeIndex::VTIME] = 0;
        termios::tcsetattr(&of_job, OptionalActions::Now, &modes)?;
        Ok(Some(Self { keyboard, of_job }))
    }
}
