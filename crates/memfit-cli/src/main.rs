//! The `memfit` command: its subcommands, and how a result becomes output and an exit code.

mod card;
mod dry_run;
mod explain;
mod failure;
mod fit;
mod job;
mod output;
mod pool;
mod run;
mod top;

use std::process::ExitCode;

use clap::{Parser, Subcommand};
use memfit_device::Card;
use memfit_report::gpus::GpusReport;

use failure::{Exit, Failure};
use output::Format;

/// Will this job fit a GPU, at what batch size, and where does its memory go? Needs no GPU.
#[derive(Parser)]
#[command(name = "memfit", version, max_term_width = 110, arg_required_else_help = true)]
#[command(after_help = "Example:\n  memfit fit --gpu rtx-4090 -- python train.py --batch-size {batch}")]
struct Arguments {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Find the largest batch that fits a card, or check that a job fits
    Fit(fit::Arguments),
    /// Show where memory goes and what to change, for a command, a snapshot, a trace or an error log
    Explain(explain::Arguments),
    /// Run a job to its end on the null GPU, leaving your files as they are
    DryRun(dry_run::Arguments),
    /// Run a job for real within a limit, and report at its exit
    Run(run::Arguments),
    /// Show who uses how much of each card, against which limit
    Top(top::Arguments),
    /// List the cards that memfit knows
    Gpus(Format),
}

impl Command {
    fn run(self) -> Result<Exit, Failure> {
        match self {
            Self::Fit(arguments) => fit::run(&arguments),
            Self::DryRun(arguments) => dry_run::run(&arguments).map_err(Failure::beside_jobs_code),
            Self::Explain(arguments) => explain::run(&arguments),
            Self::Run(arguments) => run::run(&arguments).map_err(Failure::beside_jobs_code),
            Self::Top(arguments) => top::run(&arguments),
            Self::Gpus(format) => {
                format.answer(&GpusReport::new(Card::all()), &[]);
                Ok(Exit::Done)
            }
        }
    }
}

fn main() -> ExitCode {
    memfit_launch::run_stage_if_requested();
    let result = match Arguments::try_parse() {
        Ok(arguments) => arguments.command.run(),
        Err(error) => Err(Failure::from_usage(&error)),
    };
    let exit = result.unwrap_or_else(|failure| {
        Format::from_raw_arguments().failure(&failure);
        failure.exit
    });
    exit.into()
}
