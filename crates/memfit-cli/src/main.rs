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

use clap::builder::PossibleValuesParser;
use clap::{CommandFactory, Parser, Subcommand};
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
    /// Print completions for a shell
    #[command(after_help = "Example:\n  source <(memfit completions bash)")]
    Completions { shell: clap_complete::Shell },
}

impl Command {
    /// A distributed job shows its ranks as it starts. The command then begins again with them in mind.
    fn run_with_ranks(mut self) -> Result<Exit, Failure> {
        let result = self.run();
        let Some(ranks) = result.as_ref().err().and_then(|failure| failure.ranks) else { return result };
        let (card, job) = match &mut self {
            Self::Fit(arguments) => (&mut arguments.card, &mut arguments.job),
            Self::DryRun(arguments) => (&mut arguments.card, &mut arguments.job),
            Self::Explain(arguments) => (&mut arguments.card, &mut arguments.job),
            _ => return result,
        };
        (card.ranks, job.ranks) = (Some(ranks), Some(ranks));
        self.run()
    }

    fn run(&self) -> Result<Exit, Failure> {
        match self {
            Self::Fit(arguments) => fit::run(arguments),
            Self::DryRun(arguments) => dry_run::run(arguments).map_err(Failure::beside_jobs_code),
            Self::Explain(arguments) => explain::run(arguments),
            Self::Run(arguments) => run::run(arguments).map_err(Failure::beside_jobs_code),
            Self::Top(arguments) => top::run(arguments),
            Self::Completions { shell } => {
                let mut script = Vec::new();
                clap_complete::generate(
                    *shell,
                    &mut with_card_names(Arguments::command()),
                    "memfit",
                    &mut script,
                );
                output::print(&String::from_utf8_lossy(&script));
                Ok(Exit::Done)
            }
            Self::Gpus(format) => {
                format.answer(&GpusReport::new(Card::all()), &[]);
                Ok(Exit::Done)
            }
        }
    }
}

/// For completions only: the real parser takes any spelling of a card.
fn with_card_names(command: clap::Command) -> clap::Command {
    let names = || PossibleValuesParser::new(Card::all().map(|card| card.name));
    ["fit", "explain", "dry-run"].into_iter().fold(command, |command, name| {
        command.mut_subcommand(name, |subcommand| {
            subcommand.mut_args(|flag| if flag.get_id() == "gpu" { flag.value_parser(names()) } else { flag })
        })
    })
}

fn main() -> ExitCode {
    memfit_launch::run_stage_if_requested();
    let result = match Arguments::try_parse() {
        Ok(arguments) => arguments.command.run_with_ranks(),
        Err(error) => Err(Failure::from_usage(&error)),
    };
    let exit = result.unwrap_or_else(|failure| {
        Format::from_raw_arguments().failure(&failure);
        failure.exit
    });
    exit.into()
}
