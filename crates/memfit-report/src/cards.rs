//! The answer of `memfit fit` for a list of cards.

use std::fmt;

use memfit_device::Size;
use memfit_trace::Coverage;
use serde::Serialize;

use crate::ErrorReport;
use crate::fit::{FitReport, Limit, Verdict};
use crate::text::printable;

#[derive(Debug, Serialize)]
pub struct CardsReport {
    /// On at least one card.
    pub fits: bool,
    /// Of the first card that gave an answer.
    pub coverage: Coverage,
    pub cards: Vec<CardRow>,
}

#[derive(Debug, Serialize)]
#[serde(untagged)]
pub enum CardRow {
    Answered(Box<FitReport>),
    /// The job failed on this card, as one that needs bfloat16 does on an old one.
    Failed {
        gpu: String,
        fits: bool,
        batch_size: Option<u64>,
        error: ErrorReport,
    },
}

fn result(report: &FitReport) -> String {
    let shortfall = Size(report.shortfall_bytes.unwrap_or(0));
    match (report.verdict, report.batch_size, report.limited_by) {
        (Verdict::Fits, Some(batch), Some(Limit::Max)) => format!("{batch} (--max)"),
        (Verdict::Fits, Some(batch), Some(Limit::Data)) => format!("{batch} (all the data)"),
        (Verdict::Fits, Some(batch), _) => batch.to_string(),
        (Verdict::Fits, None, _) => "fits".to_owned(),
        (Verdict::Tight, ..) => format!("tight by {shortfall}"),
        (Verdict::TooLarge, ..) => format!("{shortfall} short"),
    }
}

impl fmt::Display for CardsReport {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let searched = |row: &CardRow| matches!(row, CardRow::Answered(report) if report.trials.iter().any(|trial| trial.batch_size.is_some()));
        let heading = if self.cards.iter().any(searched) { "Largest batch" } else { "Result" };
        writeln!(out, "{:13}{heading:>20}{:>16}{:>12}", "Card", "Peak allocated", "Budget")?;
        for row in &self.cards {
            match row {
                CardRow::Answered(report) => {
                    let (peak, budget) = (Size(report.peaks.peak_allocated_bytes), Size(report.budget_bytes));
                    writeln!(out, "{:13}{:>20}{peak:>16}{budget:>12}", report.gpu, result(report))?;
                }
                CardRow::Failed { gpu, error, .. } => {
                    writeln!(out, "{gpu:13}  fails: {}", printable(error.last_words()))?;
                }
            }
        }
        Ok(())
    }
}
