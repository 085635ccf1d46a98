//! The answer of `memfit fit`.

use std::collections::BTreeSet;
use std::fmt;

use memfit_device::{Budget, MIB, Size};
use memfit_trace::{Coverage, Peaks};
use serde::Serialize;

use crate::advice::{self, Advice};
use crate::text;

/// Stands in a card's place with `--device cpu`.
pub const HOST_NAME: &str = "cpu";

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum Verdict {
    Fits,
    /// Over the budget, but within the card.
    Tight,
    TooLarge,
}

/// What kept the answer from being larger.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum Limit {
    Memory,
    Max,
    Data,
}

#[derive(Clone, Debug, Serialize)]
pub struct TrialRow {
    pub batch_size: Option<u64>,
    /// Of a distributed job.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub rank: Option<u32>,
    pub fits: bool,
    /// The phase that ran out of memory, if known.
    pub failed_in: Option<String>,
    pub seconds: f64,
}

/// A run of the answer on the local card.
#[derive(Clone, Debug, Serialize)]
pub struct Confirmation {
    pub fits: bool,
    #[serde(flatten)]
    pub peaks: Peaks,
}

#[derive(Clone, Debug, Serialize)]
pub struct FitReport {
    pub gpu: String,
    pub fits: bool,
    pub verdict: Verdict,
    pub batch_size: Option<u64>,
    pub limited_by: Option<Limit>,
    pub budget_bytes: u64,
    #[serde(flatten)]
    pub budget: Budget,
    /// The budget's memory is what is free on a local card, and not a total.
    #[serde(skip)]
    pub memory_is_free: bool,
    /// Of the answer, or if nothing fits, of the smallest size on a card without limit.
    #[serde(flatten)]
    pub peaks: Peaks,
    pub shortfall_bytes: Option<u64>,
    pub coverage: Coverage,
    pub trials: Vec<TrialRow>,
    /// Runs that were forked from a warm parent.
    pub forked_runs: u32,
    pub world_size: u32,
    /// For a job that fits as it stands: the least `memfit run --limit` that it ran in, and how many the card holds.
    pub smallest_limit_bytes: Option<u64>,
    pub copies: Option<u64>,
    /// Where the memory goes, as text, when nothing fits.
    #[serde(skip)]
    pub explanation: Option<String>,
    /// Best first.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub advice: Option<Vec<Advice>>,
    pub confirmation: Option<Confirmation>,
}

impl FitReport {
    fn headline(&self) -> String {
        let failure = self.trials.iter().filter(|trial| !trial.fits).min_by_key(|trial| trial.batch_size);
        let phase = failure.and_then(|trial| trial.failed_in.as_ref());
        let phase = phase.map_or(String::new(), |phase| format!(" in {phase}"));
        let failed_size = failure.and_then(|trial| trial.batch_size);
        let subject = failed_size.map_or("The job".to_owned(), |size| format!("Even batch {size}"));
        let shortfall = Size(self.shortfall_bytes.unwrap_or(0));
        match (self.verdict, self.batch_size, self.limited_by) {
            (Verdict::Fits, None, _) => "The job fits.".to_owned(),
            (Verdict::Fits, Some(batch), Some(Limit::Max)) => {
                format!("Largest batch: {batch}, where --max ended the search. Larger ones may fit.")
            }
            (Verdict::Fits, Some(batch), Some(Limit::Data)) => {
                format!(
                    "Largest batch: {batch}, where the job's data ended the search. Memory grows no further."
                )
            }
            (Verdict::Fits, Some(batch), _) => {
                format!(
                    "Largest batch: {batch}. At {} the job runs out of memory{phase}.",
                    failed_size.unwrap_or(0)
                )
            }
            (Verdict::Tight, ..) => format!(
                "Tight. {subject} is about {shortfall} over the budget{phase}, but runs with no margin (--fraction 1)."
            ),
            (Verdict::TooLarge, ..) => {
                format!("Does not fit. {subject} runs out of memory{phase}, about {shortfall} short.")
            }
        }
    }

    fn trials_line(&self) -> String {
        let sizes = |fits: bool| {
            let sizes =
                self.trials.iter().filter(|trial| trial.fits == fits).filter_map(|trial| trial.batch_size);
            let mut sizes: Vec<_> = sizes.map(|size| size.to_string()).collect();
            sizes.dedup();
            sizes.join(", ")
        };
        let groups = [(sizes(true), "fitted"), (sizes(false), "did not fit")];
        let groups = groups.iter().filter(|(sizes, _)| !sizes.is_empty());
        groups.map(|(sizes, result)| format!("{sizes} {result}")).collect::<Vec<_>>().join("; ")
    }
}

fn peaks_line(peaks: Peaks) -> String {
    format!("{} allocated, {} reserved", Size(peaks.peak_allocated_bytes), Size(peaks.peak_reserved_bytes))
}

impl fmt::Display for FitReport {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Budget { memory_bytes, fraction, overhead_bytes } = self.budget;
        let memory = if self.memory_is_free { "free" } else { "memory" };
        let arithmetic = format!(
            "{} = {} {memory} × {fraction} − {} overhead",
            Size(self.budget_bytes),
            Size(memory_bytes),
            Size(overhead_bytes)
        );
        let unlimited = if self.verdict == Verdict::Fits { "" } else { ", with no limit" };
        let mut rows = vec![
            (if self.gpu == HOST_NAME { "Device" } else { "Card" }, self.gpu.clone()),
            ("Budget", arithmetic),
            ("Peak", peaks_line(self.peaks) + unlimited),
            ("Covered", text::coverage(self.coverage)),
            ("Trials", self.trials_line()),
        ];
        if self.world_size > 1 {
            let ranks: BTreeSet<u32> = self.trials.iter().filter_map(|trial| trial.rank).collect();
            let ranks: Vec<String> = ranks.iter().map(u32::to_string).collect();
            rows.push((
                "Ranks",
                format!("{} of {}; the batch is each rank's", ranks.join(" and "), self.world_size),
            ));
        }
        if let (Some(limit), Some(copies)) = (self.smallest_limit_bytes, self.copies) {
            let copies = if copies == 1 { "1 copy".to_owned() } else { format!("{copies} copies") };
            rows.push((
                "Sharing",
                format!("{copies} on this card, with `memfit run --limit {}MiB`", limit / MIB),
            ));
        }
        rows.retain(|(_, value)| !value.is_empty());
        let mut headline = self.headline();
        match &self.confirmation {
            Some(real) if real.fits => {
                rows.push(("Confirmed", format!("on this card: {}", peaks_line(real.peaks))));
            }
            Some(_) => {
                headline = format!(
                    "Not confirmed: this card ran out of memory. Lower --fraction, or set --workspace.\n\
                     The dry run said: {headline}"
                );
            }
            None => {}
        }
        write!(out, "{}\n\n{}", text::printable(&headline), text::labelled(&rows))?;
        if let Some(explanation) = &self.explanation {
            write!(out, "\n{explanation}")?;
        }
        self.advice.as_ref().map_or(Ok(()), |rows| advice::write(out, rows, self))
    }
}
