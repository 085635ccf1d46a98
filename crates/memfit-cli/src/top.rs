//! `memfit top`: who uses how much of each card, live on a terminal and otherwise once.

use std::io::{IsTerminal, Read, Write, stdin, stdout};
use std::time::{Duration, Instant};

use memfit_device::{Machine, NoLocalCard};
use memfit_launch::{Error, Signals};
use memfit_ledger::Ledger;
use memfit_report::text;
use memfit_report::top::TopReport;
use memfit_trace::Caveat;
use rustix::termios::{self, LocalModes, OptionalActions, SpecialCodeIndex, Termios};

use crate::failure::{Exit, Failure};
use crate::output::Format;

const REFRESH: Duration = Duration::from_secs(1);
const KEY_POLL: Duration = Duration::from_millis(100);

#[derive(clap::Args)]
#[command(
    after_help = "In the bar, # is in use and + is promised to a job but not yet used. Press q to leave."
)]
pub struct Arguments {
    /// Print once, as when the output is not a terminal
    #[arg(long)]
    once: bool,
    #[command(flatten)]
    format: Format,
}

pub fn run(arguments: &Arguments) -> Result<Exit, Failure> {
    let first_look = Machine::open().and_then(|machine| Ok((look(&machine)?, machine)));
    let ((report, caveats), machine) = match first_look {
        Ok(first_look) => first_look,
        Err(error @ NoLocalCard::Unreadable(_)) => return Err(unreadable(&error)),
        Err(reason) => {
            let caveat = Caveat::new("no-card", format!("No card was found: {reason}."));
            arguments.format.answer(&TopReport::default(), &[caveat]);
            return Ok(Exit::Done);
        }
    };
    let is_dumb = std::env::var_os("TERM").is_some_and(|kind| kind == "dumb");
    if arguments.once || arguments.format.json || is_dumb || !stdout().is_terminal() {
        arguments.format.answer(&report, &caveats);
        return Ok(Exit::Done);
    }

    let mut signals = Signals::catch().map_err(Error::from)?;
    let screen = Screen::enter();
    loop {
        let (report, caveats) = look(&machine).map_err(|error| unreadable(&error))?;
        Screen::draw(&format!("{report}{}", text::caveats(&caveats)));
        let drawn = Instant::now();
        while drawn.elapsed() < REFRESH {
            if screen.key().is_some_and(|key| key.eq_ignore_ascii_case(&b'q')) {
                return Ok(Exit::Done);
            }
            if let Some(caught) = signals.pending() {
                return Ok(if caught.from_terminal { Exit::Done } else { Exit::Signal(caught.signal) });
            }
        }
    }
}

fn unreadable(error: &NoLocalCard) -> Failure {
    Failure::new(Exit::NoAnswer, "no-card", format!("{error}; check that nvidia-smi works"))
}

fn look(machine: &Machine) -> Result<(TopReport, Vec<Caveat>), NoLocalCard> {
    let report = TopReport::new(&machine.cards()?, &Ledger::of_this_machine().jobs());
    let message = "Some jobs' use is out of sight, as in another container, and counts as outside memfit.";
    let caveats = report.has_unseen_use().then(|| Caveat::new("use-unseen", message));
    Ok((report, caveats.into_iter().collect()))
}

/// The terminal's alternate screen, with keys read one at a time. Dropping it puts everything back.
struct Screen {
    keyboard: Option<Termios>,
}

impl Screen {
    fn enter() -> Self {
        let keyboard = termios::tcgetattr(stdin()).ok().filter(|original| {
            let mut settings = original.clone();
            settings.local_modes -= LocalModes::ICANON | LocalModes::ECHO;
            settings.special_codes[SpecialCodeIndex::VMIN] = 0;
            settings.special_codes[SpecialCodeIndex::VTIME] = (KEY_POLL.as_millis() / 100) as u8;
            // Ctrl-Z would leave the shell on this screen.
            settings.special_codes[SpecialCodeIndex::VSUSP] = 0;
            termios::tcsetattr(stdin(), OptionalActions::Now, &settings).is_ok()
        });
        // The alternate screen, no cursor, and no wrapping.
        Self::send("\x1b[?1049h\x1b[?25l\x1b[?7l");
        Self { keyboard }
    }

    /// Takes [`KEY_POLL`] if no key is pressed.
    fn key(&self) -> Option<u8> {
        let (asked, mut key) = (Instant::now(), [0]);
        if self.keyboard.is_some() && stdin().read(&mut key).is_ok_and(|count| count == 1) {
            return Some(key[0]);
        }
        std::thread::sleep(KEY_POLL.saturating_sub(asked.elapsed()));
        None
    }

    fn draw(text: &str) {
        let size = termios::tcgetwinsize(stdout()).ok().filter(|size| size.ws_row > 0 && size.ws_col > 0);
        let (rows, columns) =
            size.map_or((24, 80), |size| (usize::from(size.ws_row), usize::from(size.ws_col)));
        let room = rows.saturating_sub(2);
        let footer = match text.lines().count().saturating_sub(room) as u64 {
            0 => "q leaves".to_owned(),
            hidden => format!("q leaves; --once also shows {}", text::counted(hidden, "more line")),
        };
        let lines = text.lines().take(room).chain(["", &footer]);
        let lines: Vec<String> = lines.map(|line| line.chars().take(columns - 1).collect()).collect();
        Self::send(&format!("\x1b[H{}\x1b[J", lines.join("\x1b[K\r\n")));
    }

    fn send(text: &str) {
        let _ = stdout().write_all(text.as_bytes()).and_then(|()| stdout().flush());
    }
}

impl Drop for Screen {
    fn drop(&mut self) {
        Self::send("\x1b[?7h\x1b[?25h\x1b[?1049l");
        if let Some(original) = &self.keyboard {
            let _ = termios::tcsetattr(stdin(), OptionalActions::Now, original);
        }
    }
}
