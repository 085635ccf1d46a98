//! The changes that `memfit fit --advise` tried, and what each reached.

use std::fmt;

use memfit_device::Size;
use memfit_trace::Peaks;
use serde::Serialize;

use crate::fit::FitReport;
use crate::text::printable;

#[derive(Clone, Debug, Serialize)]
pub struct Advice {
    pub kind: &'static str,
    pub title: &'static str,
    /// The line to add, and in words where it goes.
    pub code: String,
    pub place: String,
    pub file: Option<String>,
    pub line: Option<u32>,
    pub changes_numerics: bool,
    pub costs_compute: bool,
    pub fits: bool,
    pub batch_size: Option<u64>,
    #[serde(flatten)]
    pub peaks: Peaks,
    /// Why the job failed with this change.
    pub error: Option<String>,
}

impl Advice {
    fn outcome(&self, baseline: &FitReport) -> String {
        match (self.batch_size, self.error.is_some()) {
            (_, true) => "the job fails".to_owned(),
            (Some(batch), _) => {
                format!(
                    "batch {batch} ({:+})",
                    batch.cast_signed() - baseline.batch_size.unwrap_or(0).cast_signed()
                )
            }
            (None, _) => {
                let verdict = if self.fits { "fits" } else { "does not fit" };
                format!("{verdict}, {} allocated", Size(self.peaks.peak_allocated_bytes))
            }
        }
    }

    fn helps(&self, baseline: &FitReport) -> bool {
        let lowers_peak = self.peaks.peak_allocated_bytes < baseline.peaks.peak_allocated_bytes;
        self.error.is_none()
            && ((self.fits, self.batch_size) > (baseline.fits, baseline.batch_size)
                || (self.batch_size.is_none() && baseline.batch_size.is_none() && lowers_peak))
    }

    fn price(&self) -> &'static str {
        match (self.changes_numerics, self.costs_compute) {
            (true, true) => "changes numerics, and costs compute",
            (true, false) => "changes numerics; no more compute",
            (false, true) => "same numerics; costs compute",
            (false, false) => "same numerics; no more compute",
        }
    }
}

pub(crate) fn write(out: &mut fmt::Formatter<'_>, rows: &[Advice], baseline: &FitReport) -> fmt::Result {
    if rows.is_empty() {
        return writeln!(out, "\nNo advice: the script already has every change that memfit can try.");
    }
    writeln!(out, "\nChanges, each tried on its own:")?;
    for row in rows {
        writeln!(out, "\n  {}: {}", row.title, row.outcome(baseline))?;
        if let Some(error) = &row.error {
            writeln!(out, "    {}", printable(error))?;
        } else if row.helps(baseline) {
            writeln!(out, "    {} ({}):", printable(&row.place), row.price())?;
            for line in printable(&row.code).lines() {
                writeln!(out, "        {line}")?;
            }
        }
    }
    Ok(())
}
