//! `memfit fit`: its flags, and the caveats that depend on them.

mod fitting;

use memfit_analysis::search::{Allocator, Candidates, LARGEST_BATCH};
use memfit_device::{Budget, Size};
use memfit_launch::{PLACEHOLDER, Run, Steps, Trials};
use memfit_trace::Caveat;

use crate::card::CardArguments;
use crate::failure::{Exit, Failure};
use crate::job::{JobArguments, parse_steps};
use crate::output::Format;
use crate::pool::DeviceArguments;
use fitting::Fitting;

#[derive(clap::Args)]
#[command(after_help = "Examples:\n  memfit fit --gpu rtx-4090 -- python train.py --batch-size {batch}\n  \
    memfit fit --gpu t4 -- python train.py --batch-size 32    # does it fit? exit code 0 or 1")]
pub struct Arguments {
    /// The share of the card to stay within
    #[arg(long, default_value_t = 0.9, value_parser = parse_fraction)]
    fraction: f64,
    /// Steps in each pass of a trial, or `all` to run the whole job [default: 5, and on to an evaluation]
    #[arg(long, value_name = "N|all", value_parser = parse_steps)]
    steps: Option<Steps>,
    /// The smallest size to try [default: 1]
    #[arg(long, value_name = "N", value_parser = parse_batch)]
    min: Option<u64>,
    /// The largest size to try
    #[arg(long, value_name = "N", value_parser = parse_batch)]
    max: Option<u64>,
    /// Try only multiples of this
    #[arg(long, value_name = "N", value_parser = parse_batch)]
    multiple_of: Option<u64>,
    /// Then run the answer for a few steps on the local card
    #[arg(long)]
    confirm: bool,
    #[command(flatten)]
    format: Format,
    #[command(flatten)]
    device: DeviceArguments,
    #[command(flatten)]
    card: CardArguments,
    #[command(flatten)]
    job: JobArguments,
}

fn parse_fraction(text: &str) -> Result<f64, &'static str> {
    let fraction = match text.strip_suffix('%') {
        Some(percent) => percent.parse().map(|percent: f64| percent / 100.0),
        None => text.parse(),
    };
    let fraction = fraction.ok().filter(|fraction| *fraction > 0.0 && *fraction <= 1.0);
    fraction.ok_or("give a share above 0 and up to 1, such as 0.9 or 90%")
}

fn parse_batch(text: &str) -> Result<u64, &'static str> {
    text.parse()
        .ok()
        .filter(|size| (1..=u64::from(u32::MAX)).contains(size))
        .ok_or("give a whole number from 1 to 2^32")
}

impl Arguments {
    /// `None` if the command has no size to search for.
    fn candidates(&self) -> Result<Option<Candidates>, Failure> {
        if self.job.command()?.placeholders() == 0 {
            if self.min.or(self.max).or(self.multiple_of).is_some() {
                let message =
                    format!("--min, --max and --multiple-of need {PLACEHOLDER} in the command; add it");
                return Err(Failure::bad_input("usage", message));
            }
            return Ok(None);
        }
        let (min, multiple) = (self.min.unwrap_or(1), self.multiple_of.unwrap_or(1));
        let max = self.max.unwrap_or(LARGEST_BATCH.max(min + multiple));
        Candidates::new(min, max, multiple).map(Some).ok_or_else(|| {
            let message =
                format!("no multiple of {multiple} lies from --min {min} to --max {max}; widen the range");
            Failure::bad_input("usage", message)
        })
    }
}

pub fn run(arguments: &Arguments) -> Result<Exit, Failure> {
    let candidates = arguments.candidates()?;
    if arguments.confirm && arguments.card.gpu.is_some() {
        return Err(Failure::bad_input("usage", "--confirm runs on the local card; leave out --gpu"));
    }
    if arguments.confirm && arguments.device.is_cpu() {
        return Err(Failure::bad_input("usage", "trials on the CPU are real already; leave out --confirm"));
    }
    let card = arguments.device.choose(&arguments.card)?;
    if arguments.confirm
        && let Err(reason) = memfit_device::LocalCard::first_visible()
    {
        return Err(Failure::bad_input("no-card", format!("{reason}; leave out --confirm")));
    }
    let budget = card.budget(arguments.fraction)?;
    if arguments.device.is_cpu() {
        check_ram_holds(budget)?;
    }
    let session = arguments.device.session(&arguments.job, &card.null_card(budget))?;
    let mut warnings = session.warnings();
    warnings.extend(arguments.device.allocator.caveat());
    let steps = arguments.steps.unwrap_or_default();

    let on_pool = arguments.device.is_cpu() || arguments.device.allocator.is_memfit();
    let allocator = if on_pool { Allocator::Pool } else { Allocator::Caching };
    let mut fitting = Fitting::new(Trials::new(session, steps), &card, budget, allocator);
    let mut answer = match candidates {
        Some(candidates) => fitting.search(candidates, arguments.min.is_some())?,
        None => fitting.check()?,
    };
    if arguments.confirm && answer.report.fits {
        fitting.confirm(&mut answer.report)?;
    }
    drop(fitting);

    let caveats = [coverage_caveats(&answer.run, steps), answer.run.caveats, card.caveats, warnings].concat();
    arguments.format.answer(&answer.report, &caveats);
    Ok(if answer.report.fits { Exit::Done } else { Exit::DoesNotFit })
}

/// Trials on the CPU really fill the budget.
fn check_ram_holds(budget: Budget) -> Result<(), Failure> {
    match memfit_launch::pool::available_ram_bytes() {
        Some(available) if available < budget.bytes() => Err(Failure::bad_input(
            "not-enough-ram",
            format!(
                "trials on the CPU are real, and this machine has {} available for a budget of {}; lower --memory",
                Size(available),
                Size(budget.bytes())
            ),
        )),
        _ => Ok(()),
    }
}

fn coverage_caveats(run: &Run, steps: Steps) -> Vec<Caveat> {
    let mut caveats = Vec::new();
    if steps == Steps::All {
        return caveats;
    }
    if !run.coverage.saw_evaluation {
        let message = if run.coverage.completed {
            "The job ended without an evaluation, which can need more than training. \
             If other arguments turn one on, give them, with --steps all if it comes late."
        } else {
            "The trial saw no evaluation, which can need more than training. --steps all runs the whole job."
        };
        caveats.push(Caveat::new("no-evaluation", message));
    }
    if run.shapes_varied {
        caveats.push(Caveat::new(
            "shapes-varied",
            "Batch shapes varied, and the largest may not have come up. --steps all runs every batch.",
        ));
    }
    caveats
}
