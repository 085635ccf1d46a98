//! `memfit explain`: its flags, and the report and files that they ask for.

use std::io::{IsTerminal, stdin};
use std::path::{Path, PathBuf};

use memfit_analysis::explain::compare;
use memfit_engine::explain::{self, STANDARD_INPUT, Subject};
use memfit_engine::{Failure, Job, Known};
use memfit_report::explain::{Against, LogReport, Report};

use crate::destination::{Destination, Kind, files_of};
use crate::exit::Exit;
use crate::job::{CardArguments, DeviceArguments, ExtentArguments, JobArguments};
use crate::output::{self, Format};
use crate::terminal::Terminal;

#[derive(clap::Args)]
#[command(override_usage = "memfit explain [OPTIONS] FILE\n       memfit explain [OPTIONS] -- COMMAND...")]
#[command(after_help = "Examples:\n  memfit explain --gpu t4 --html memory.html -- python train.py\n  \
    memfit explain snapshot.pickle\n  python train.py 2>&1 | memfit explain -")]
#[command(mut_arg("command", |command| command.trailing_var_arg(false).last(true)))]
pub struct Arguments {
    /// A PyTorch memory snapshot, a saved trace or an error log; - is standard input
    #[arg(value_name = "FILE")]
    files: Vec<PathBuf>,
    #[command(flatten)]
    extent: ExtentArguments,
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
    card: CardArguments,
    #[command(flatten)]
    device: DeviceArguments,
    #[command(flatten)]
    job: JobArguments,
}

impl Arguments {
    /// `None` for a command.
    fn file(&self) -> Result<Option<&Path>, Failure> {
        let file = match (self.files.as_slice(), self.job.command.is_empty()) {
            ([], false) => return Ok(None),
            ([file], true) => file.as_path(),
            ([], true) if !stdin().is_terminal() => Path::new(STANDARD_INPUT),
            ([], true) => {
                return Err(Failure::usage(
                    "nothing to explain; name a file, or give a command: -- python train.py",
                ));
            }
            (_, true) => {
                return Err(Failure::usage(
                    "give one file; a command goes after --, as in `-- python train.py`, and a second file after --against",
                ));
            }
            (_, false) => {
                return Err(Failure::usage(
                    "give a file or a command, not both; to compare them, use --against FILE",
                ));
            }
        };
        if self.extent.is_given() || self.device.is_cpu() {
            return Err(Failure::usage(
                "--steps, --effort and --device are for a command; leave them out to read a file",
            ));
        }
        if file == STANDARD_INPUT && self.against.as_deref() == Some(file) {
            return Err(Failure::usage("standard input can be read only once; name a file for --against"));
        }
        Ok(Some(file))
    }

    /// Checked before any long work.
    fn destinations(&self, file: Option<&Path>) -> Result<[Option<Destination>; 2], Failure> {
        let mut inputs = files_of(&self.job.command);
        inputs.extend(self.job.set.iter().map(|edit| edit.file().to_owned()));
        inputs.extend(file.into_iter().chain(self.against.as_deref()).map(Path::to_owned));
        let prepare = |path: &Option<PathBuf>, kind| {
            path.as_deref().map(|path| Destination::prepare(path, kind, &inputs, self.force)).transpose()
        };
        match [prepare(&self.save, Kind::Trace)?, prepare(&self.html, Kind::Page)?] {
            [Some(trace), Some(page)] if trace.is_same_as(&page) => {
                Err(Failure::usage("--save and --html name the same file; give each its own"))
            }
            destinations => Ok(destinations),
        }
    }

    fn print(&self, text: impl FnOnce() -> String, json: impl FnOnce() -> String) {
        output::print(&if self.format.json { json() + "\n" } else { text() });
    }
}

pub fn run(arguments: &Arguments) -> Result<Exit, Failure> {
    let file = arguments.file()?;
    let [save, page] = arguments.destinations(file)?;
    let job = Job {
        echo: arguments.extent.echo(),
        jobs: arguments.extent.jobs(),
        ..arguments.job.job(&arguments.card, arguments.device)
    };
    let baseline = arguments.against.as_deref().map(|path| match explain::read(path, None)? {
        Subject::Memory(explanation, _) => Ok((explain::name(path), explanation)),
        Subject::Log(_) => Err(Failure::usage(format!(
            "{} is an error log; --against needs a snapshot or a saved trace",
            explain::name(path)
        ))),
    });
    let baseline = baseline.transpose()?;
    let source = &file.map(explain::name).unwrap_or_default();
    let subject = match file {
        Some(file) => explain::read(file, Some(&job.card)),
        None => explain::record(&job, arguments.extent.extent(), &Terminal::default()),
    };
    let (subject, ended_by) = match subject {
        Ok(subject) => (subject, None),
        Err(mut failure) => match failure.known.take().map(|known| *known) {
            Some(Known::Explained(subject)) => (subject, Some(failure)),
            _ => return Err(failure),
        },
    };

    let explanation = match (subject, save) {
        (Subject::Memory(explanation, _), None) => explanation,
        (Subject::Memory(explanation, Some(trace)), Some(save)) => {
            save.write(|sink| memfit_trace::write(&trace, sink))?;
            explanation
        }
        (Subject::Memory(_, None), Some(_)) => {
            return Err(Failure::usage(
                "only a PyTorch job leaves a trace; leave out --save, and keep the --json report",
            ));
        }
        (Subject::Log(diagnosis), None) if baseline.is_none() => {
            let report = LogReport { source, diagnosis: &diagnosis };
            page.map(|page| page.write(|sink| sink.write_all(report.html().as_bytes()))).transpose()?;
            arguments.print(|| report.text(), || report.json());
            return Ok(Exit::Done);
        }
        (Subject::Log(_), _) => {
            return Err(Failure::usage(format!(
                "{source} is an error log, which holds no trace; leave out --save and --against"
            )));
        }
    };
    let comparison = baseline.map(|(source, before)| (source, compare(&explanation, &before)));
    let against = comparison.as_ref().map(|(source, comparison)| Against { source, comparison });
    let report = Report { source, explanation: &explanation, against };
    page.map(|page| page.write(|sink| sink.write_all(report.html().as_bytes()))).transpose()?;
    if let Some(failure) = ended_by {
        arguments
            .format
            .failure(&failure, Some(&if arguments.format.json { report.json() } else { report.text() }));
        return Ok(Exit::Failed(failure.fault));
    }
    arguments.print(|| report.text(), || report.json());
    Ok(Exit::of_check(!arguments.fail_on_findings || explanation.findings.is_empty()))
}
