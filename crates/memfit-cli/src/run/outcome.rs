//! The report of a real run: on standard error, since standard output is the job's, and in `--report`.

use std::fs::{File, OpenOptions};
use std::io::{self, Write, stderr};
use std::path::{Path, PathBuf};

use memfit_launch::limit::Booking;
use memfit_report::run::{DeviceUse, RunReport};
use memfit_report::to_json;
use memfit_trace::Caveat;

use crate::failure::{Exit, Failure};
use crate::output::note;

/// The line for each card already says this.
const ROUTINE_CAVEAT: &str = "overhead-estimated";

#[derive(Default)]
pub struct Outcome {
    pub report: RunReport,
    pub caveats: Vec<Caveat>,
}

impl Outcome {
    /// Gives the job's share back, and keeps what it did with it.
    pub fn add_cards(&mut self, booking: Booking, is_overhead_estimated: bool) {
        let usage = booking.usage();
        for (share, usage) in booking.cards.iter().zip(usage.iter().flatten()) {
            if share.is_visible() || usage.peak_bytes > 0 || usage.refusals > 0 {
                self.report.devices.push(DeviceUse {
                    device: share.card.index,
                    name: share.card.card.name.clone(),
                    uuid: share.card.uuid.clone(),
                    limit_bytes: share.terms.limit_bytes,
                    overhead_bytes: share.terms.overhead_bytes,
                    peak_bytes: usage.peak_bytes,
                    refusals: usage.refusals,
                });
            }
        }
        let is_limited = booking.cards.iter().any(|share| share.terms.limit_bytes.is_some());
        let was_used = self.used_cards().next().is_some();
        let lives_on = booking.close();
        let caveats = [
            (
                usage.is_none(),
                "accounts-lost",
                "The job's accounts were removed while it ran, so its use is unknown.",
            ),
            (
                lives_on,
                "still-running",
                "Processes of the job are still running. They keep its share, and their further use is not in this report.",
            ),
            (
                is_limited && !was_used && !lives_on && usage.is_some(),
                "limit-unused",
                "The job took no GPU memory through the limit. If it did use a card, it ran without the limit: \
                 a container, sudo or a cleared environment leaves it behind.",
            ),
            (
                was_used && is_overhead_estimated,
                ROUTINE_CAVEAT,
                "The memory of each CUDA context is an estimate. --overhead sets another.",
            ),
        ];
        let applying = caveats.into_iter().filter(|(applies, ..)| *applies);
        self.caveats.extend(applying.map(|(_, code, message)| Caveat::new(code, message)));
    }

    fn used_cards(&self) -> impl Iterator<Item = &DeviceUse> {
        self.report.devices.iter().filter(|device| device.peak_bytes > 0 || device.refusals > 0)
    }

    pub fn print(&self) {
        self.used_cards().for_each(|device| note(&device.to_string()));
        if let Some(host) = &self.report.host {
            let _ = write!(stderr(), "{host}");
        }
        let caveats = self.caveats.iter().filter(|caveat| caveat.code != ROUTINE_CAVEAT);
        caveats.for_each(|caveat| note(&caveat.message));
    }
}

/// Opened before the job starts, so that a wrong path costs no run.
pub struct ReportFile(File, PathBuf);

impl ReportFile {
    pub fn create(path: &Path) -> Result<Self, Failure> {
        // `/dev/stdout` and its like may lead to a log that holds the job's output too.
        let is_stream =
            ["/dev/stdout", "/dev/stderr", "/dev/fd", "/proc"].iter().any(|start| path.starts_with(start));
        let file = if is_stream { OpenOptions::new().append(true).open(path) } else { File::create(path) };
        file.map(|file| Self(file, path.to_owned())).map_err(|error| unwritable(Exit::BadInput, path, &error))
    }

    pub fn write(mut self, outcome: &Outcome) -> Result<(), Failure> {
        let json = to_json(&outcome.report, &outcome.caveats) + "\n";
        self.0.write_all(json.as_bytes()).map_err(|error| unwritable(Exit::OwnFailure, &self.1, &error))
    }
}

fn unwritable(exit: Exit, path: &Path, error: &io::Error) -> Failure {
    let message =
        format!("the report cannot be written to {} ({error}); give --report another file", path.display());
    Failure::new(exit, "unwritable-report", message)
}
