//! `memfit explain`: its flags, and the way from any of its inputs to the report and the saved files.

mod destination;
mod files;
mod framework_pools;
mod recording;

use std::io::{IsTerminal, Write, stdin, stdout};
use std::path::{Path, PathBuf};

use memfit_analysis::explain::{Explanation, compare, explain};
use memfit_error_log::Diagnosis;
use memfit_launch::Steps;
use memfit_report::explain::{Against, LogReport, Report};
use memfit_trace::Trace;

use crate::card::CardArguments;
use crate::failure::{Exit, Failure};
use crate::job::{JobArguments, parse_steps};
use crate::output::Format;
use crate::pool::DeviceArguments;
use destination::{Destination, Kind};
use files::STANDARD_INPUT;
pub use recording::summary_of;

#[derive(clap::Args)]
#[command(override_usage = "memfit explain [OPTIONS] FILE\n       memfit explain [OPTIONS] -- COMMAND...")]
#[command(after_help = "Examples:\n  memfit explain --gpu t4 --html memory.html -- python train.py\n  \
    memfit explain snapshot.pickle\n  python train.py 2>&1 | memfit explain -")]
#[command(mut_arg("command", |command| command.trailing_var_arg(false).last(true)))]
pub struct Arguments {
    /// A PyTorch memory snapshot, a saved trace or an error log; - is standard input
    #[arg(value_name = "FILE")]
    files: Vec<PathBuf>,
    /// Steps to record, or `all` to run the whole job [default: 5, and on to an evaluation]
    #[arg(long, value_name = "N|all", value_parser = parse_steps)]
    steps: Option<Steps>,
    /// Keep the trace, for `memfit explain FILE` and --against
    #[arg(long, value_name = "FILE")]
    save: Option<PathBuf>,
    /// Write the report as one page that works offline
    #[arg(long, value_name = "FILE")]
    html: Option<PathBuf>,
    /// Let --save and --html replace a file that memfit did not write
    #[arg(long)]
    force: bool,
    /// Show what changed since this snapshot or saved trace
    #[arg(long, value_name = "FILE")]
    against: Option<PathBuf>,
    /// Exit with 1 if there is a finding
    #[arg(long)]
    fail_on_findings: bool,
    #[command(flatten)]
    format: Format,
    #[command(flatten)]
    pub card: CardArguments,
    #[command(flatten)]
    device: DeviceArguments,
    #[command(flatten)]
    pub job: JobArguments,
}

/// What an input turned out to be.
enum Subject {
    Trace(Box<Trace>),
    /// A TensorFlow or JAX job, of which only totals are known.
    Totals(Box<Explanation>),
    Log(Box<Diagnosis>),
}

fn usage(message: impl Into<String>) -> Failure {
    Failure::bad_input("usage", message)
}

impl Arguments {
    /// `None` for a command.
    fn file(&self) -> Result<Option<&Path>, Failure> {
        let file = match (self.files.as_slice(), self.job.command.is_empty()) {
            ([], false) => return Ok(None),
            ([file], true) => file.as_path(),
            ([], true) if !stdin().is_terminal() => Path::new(STANDARD_INPUT),
            ([], true) => {
                return Err(usage("nothing to explain; name a file, or give a command: -- python train.py"));
            }
            (_, true) => {
                return Err(usage(
                    "give one file; a command goes after --, as in `-- python train.py`, and a second file after --against",
                ));
            }
            (_, false) => {
                return Err(usage("give a file or a command, not both; to compare them, use --against FILE"));
            }
        };
        if self.steps.is_some() || self.device.is_cpu() {
            return Err(usage("--steps and --device are for a command; leave them out to read a file"));
        }
        if file == STANDARD_INPUT && self.against.as_deref() == Some(file) {
            return Err(usage("standard input can be read only once; name a file for --against"));
        }
        Ok(Some(file))
    }

    /// Checked before any long work.
    fn destinations(&self, file: Option<&Path>) -> Result<[Option<Destination>; 2], Failure> {
        let words = self.job.command.iter().map(Path::new);
        let inputs: Vec<&Path> = file.into_iter().chain(self.against.as_deref()).chain(words).collect();
        let prepare = |path: &Option<PathBuf>, kind| {
            path.as_deref().map(|path| Destination::prepare(path, kind, &inputs, self.force)).transpose()
        };
        match [prepare(&self.save, Kind::Trace)?, prepare(&self.html, Kind::Page)?] {
            [Some(trace), Some(page)] if trace.is_same_as(&page) => {
                Err(usage("--save and --html name the same file; give each its own"))
            }
            destinations => Ok(destinations),
        }
    }

    /// A snapshot does not say how large its card was, so the flags can. The local card is no default here.
    fn mark_card(&self, trace: &mut Trace) -> Result<(), Failure> {
        let chosen = match self.card.choose() {
            Ok(chosen) if chosen.free_bytes.is_none() => chosen,
            Err(failure) if !self.card.gpu.is_empty() => return Err(failure),
            _ => return Ok(()),
        };
        let card = recording::card_of(&chosen, !self.card.gpu.is_empty());
        trace.about.card = Some(card);
        trace.about.caveats.retain(|caveat| caveat.code != "overhead-estimated");
        trace
            .about
            .caveats
            .extend(chosen.caveats.into_iter().filter(|caveat| caveat.code == "overhead-estimated"));
        Ok(())
    }

    fn print(&self, text: impl FnOnce() -> String, json: impl FnOnce() -> String) {
        let answer = if self.format.json { json() + "\n" } else { text() };
        // A reader that closed its pipe has had enough.
        let _ = stdout().write_all(answer.as_bytes());
    }
}

pub fn run(arguments: &Arguments) -> Result<Exit, Failure> {
    let file = arguments.file()?;
    let [save, page] = arguments.destinations(file)?;
    let baseline = arguments.against.as_deref().map(|path| match files::read(path)? {
        Subject::Trace(trace) => Ok((files::name(path), explain(&trace))),
        _ => Err(usage(format!(
            "{} is an error log; --against needs a snapshot or a saved trace",
            files::name(path)
        ))),
    });
    let baseline = baseline.transpose()?;
    let source = &file.map(files::name).unwrap_or_default();

    let explanation = match file.map_or_else(|| recording::record(arguments), files::read)? {
        Subject::Trace(mut trace) => {
            if file.is_some() {
                arguments.mark_card(&mut trace)?;
            }
            save.map(|save| save.write(|sink| memfit_trace::write(&trace, sink))).transpose()?;
            explain(&trace)
        }
        Subject::Totals(_) if save.is_some() => {
            return Err(usage(
                "only a PyTorch job leaves a trace; leave out --save, and keep the --json report",
            ));
        }
        Subject::Totals(explanation) => *explanation,
        Subject::Log(_) if save.is_some() || baseline.is_some() => {
            return Err(usage(format!(
                "{source} is an error log, which holds no trace; leave out --save and --against"
            )));
        }
        Subject::Log(diagnosis) => {
            let report = LogReport { source, diagnosis: &diagnosis };
            page.map(|page| page.write(|sink| sink.write_all(report.html().as_bytes()))).transpose()?;
            arguments.print(|| report.text(), || report.json());
            return Ok(Exit::Done);
        }
    };

    let comparison = baseline.map(|(source, before)| (source, compare(&explanation, &before)));
    let against = comparison.as_ref().map(|(source, comparison)| Against { source, comparison });
    let report = Report { source, explanation: &explanation, against };
    page.map(|page| page.write(|sink| sink.write_all(report.html().as_bytes()))).transpose()?;
    arguments.print(|| report.text(), || report.json());
    Ok(if arguments.fail_on_findings && !explanation.findings.is_empty() {
        Exit::DoesNotFit
    } else {
        Exit::Done
    })
}
