//! The `memfit` command: its subcommands, and how a result becomes output and an exit code.

mod calibrate;
mod destination;
mod exit;
mod explain;
mod fit;
mod job;
mod model;
mod output;
mod run;
mod terminal;
mod top;

use std::process::ExitCode;

use clap::builder::PossibleValuesParser;
use clap::error::ErrorKind;
use clap::{CommandFactory, Parser, Subcommand};
use memfit_device::{Card, Instance};
use memfit_engine::{Failure, Fault};
use memfit_report::GpusReport;

use exit::Exit;
use job::{AllocatorArgument, CardArguments, JobArguments};
use output::Format;
use terminal::Terminal;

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
    /// See whether a language model fits a card, to generate or to fine-tune, with no script and no download
    Model(model::Arguments),
    /// Show where memory goes and what to change, for a command, a snapshot, a trace or an error log
    Explain(explain::Arguments),
    /// Run a job to its end on the null GPU, leaving your files as they are
    #[command(after_help = "Example:\n  memfit dry-run --gpu t4 -- python train.py --batch-size 32")]
    DryRun {
        #[command(flatten)]
        allocator: AllocatorArgument,
        #[command(flatten)]
        card: CardArguments,
        #[command(flatten)]
        job: JobArguments,
    },
    /// Run a job for real within a limit, and report at its exit
    Run(run::Arguments),
    /// Show who uses how much of each card, against which limit
    Top(top::Arguments),
    /// Measure the local card, check memfit against it, and write a file that --gpu takes anywhere
    Calibrate(calibrate::Arguments),
    /// List the cards and cloud instances that memfit knows
    Gpus(Format),
    /// Print completions for a shell
    #[command(after_help = "Example:\n  source <(memfit completions bash)")]
    Completions { shell: clap_complete::Shell },
}

impl Command {
    fn run(&self) -> Result<Exit, Failure> {
        match self {
            Self::Fit(arguments) => fit::run(arguments),
            Self::Model(arguments) => model::run(arguments),
            Self::DryRun { allocator, card, job } => {
                memfit_engine::dry_run(&job.job(card, (*allocator).into()), &Terminal::default())
                    .map(Exit::Job)
            }
            Self::Explain(arguments) => explain::run(arguments),
            Self::Run(arguments) => run::run(arguments),
            Self::Calibrate(arguments) => calibrate::run(arguments),
            Self::Top(arguments) => top::run(arguments),
            Self::Completions { shell } => {
                let (mut command, mut script) = (with_card_names(Arguments::command()), Vec::new());
                clap_complete::generate(*shell, &mut command, "memfit", &mut script);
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
    let instances = || Instance::all().iter().map(|instance| instance.name.clone());
    let names = || PossibleValuesParser::new(Card::all().map(|card| card.name).chain(instances()));
    ["fit", "model", "explain", "dry-run"].into_iter().fold(command, |command, name| {
        command.mut_subcommand(name, |subcommand| {
            subcommand.mut_args(|flag| if flag.get_id() == "gpu" { flag.value_parser(names()) } else { flag })
        })
    })
}

/// Prints help and the version and exits; any other complaint of the parser becomes one line.
fn wrong_usage(error: &clap::Error) -> Failure {
    if matches!(
        error.kind(),
        ErrorKind::DisplayHelp
            | ErrorKind::DisplayVersion
            | ErrorKind::DisplayHelpOnMissingArgumentOrSubcommand
    ) {
        error.exit();
    }
    let rendered = error.render().to_string();
    let paragraphs = rendered.trim_start_matches("error: ").split("\n\n");
    let parts: Vec<String> = paragraphs
        .take_while(|part| !part.starts_with("Usage:") && !part.starts_with("For more"))
        .map(|part| part.split_whitespace().collect::<Vec<_>>().join(" "))
        .collect();
    let next_step = if error.kind() == ErrorKind::ValueValidation { "" } else { "; see --help" };
    Failure::usage(parts.join("; ") + next_step)
}

fn main() -> ExitCode {
    memfit_launch::run_stage_if_requested();
    let command = Arguments::try_parse().map(|arguments| arguments.command);
    let passes_jobs_code = matches!(command, Ok(Command::DryRun { .. } | Command::Run(_)));
    let result = command.map_err(|error| wrong_usage(&error)).and_then(|command| command.run());
    let exit = result.unwrap_or_else(|failure| {
        Format::from_raw_arguments().failure(&failure, None);
        match failure.fault {
            Fault::NoAnswer if passes_jobs_code => Exit::OwnFailure,
            fault => Exit::Failed(fault),
        }
    });
    exit.into()
}
