//! The verdict. [`judge`] gives it, and every first line, table, JSON key and exit code reads that.

use serde::Serialize;

use crate::Coverage;
use crate::caveat::{
    Caveat, DATA_UNSEEN, EITHER_WAY, ENDED_BY_METRIC, HUB_KERNELS, KEPT_EVERYTHING, OFFLOADED, RUN_UNSEEN,
    Severity,
};

/// Best first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum Verdict {
    Fits,
    /// Over the budget, but within the card.
    Tight,
    /// A library moved weights off the card, for want of room.
    Offloaded,
    TooLarge,
    /// A real run would fail, whatever the card's memory allows.
    CannotRun,
}

/// Field names are keys of the JSON contract.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct Judgement {
    pub fits: bool,
    pub verdict: Verdict,
    /// Something went unseen that could change the verdict.
    pub provisional: bool,
    /// Why it cannot run, or else why it is provisional, each in a few words.
    pub reasons: Vec<String>,
}

/// `outcome` is what memory alone says, and `coverage` is `None` where no job was run.
pub fn judge(outcome: Verdict, coverage: Option<Coverage>, caveats: &[Caveat]) -> Judgement {
    let of = |severity| caveats.iter().filter(move |caveat| caveat.severity == severity);
    let briefly = |caveat: &Caveat| caveat.brief().to_owned();
    if of(Severity::Fatal).next().is_some() {
        return Judgement::new(Verdict::CannotRun, false, of(Severity::Fatal).map(briefly));
    }
    let has = |code: &str| caveats.iter().any(|caveat| caveat.code == code);
    let outcome = if has(OFFLOADED) { outcome.max(Verdict::Offloaded) } else { outcome };
    // More of a run that is too large already cannot make it fit.
    let has_room = outcome <= Verdict::Tight;
    let parts = coverage.filter(|_| has_room).map(|it| parts_seen(it, caveats)).unwrap_or_default();
    let (said, parts): (Vec<&[&str]>, Vec<String>) = parts.into_iter().unzip();
    let doubts = of(Severity::Unseen).filter(|caveat| {
        let code = caveat.code.as_str();
        (has_room || EITHER_WAY.contains(&code)) && !said.concat().contains(&code)
    });
    let overstated = [
        (KEPT_EVERYTHING, "a size depends on computed values"),
        (HUB_KERNELS, "the Hub's fused kernels may need less"),
    ];
    let is_short = outcome == Verdict::TooLarge;
    let overstated =
        overstated.into_iter().filter(|(code, _)| is_short && has(code)).map(|(_, why)| why.to_owned());
    let seen = (!parts.is_empty()).then(|| format!("memfit saw only {}", parts.join(" and ")));
    let reasons: Vec<String> = seen.into_iter().chain(doubts.map(briefly)).chain(overstated).collect();
    Judgement::new(outcome, !reasons.is_empty(), reasons)
}

impl Judgement {
    fn new(verdict: Verdict, provisional: bool, all: impl IntoIterator<Item = String>) -> Self {
        let mut reasons = Vec::new();
        for reason in all {
            if !reasons.contains(&reason) {
                reasons.push(reason);
            }
        }
        Self { fits: verdict == Verdict::Fits, verdict, provisional, reasons }
    }

    /// For a table: the verdict of its best row, and the doubts of all. With no rows, nothing ran.
    pub fn of_best<'a>(rows: impl Iterator<Item = &'a Self> + Clone) -> Self {
        let verdict = rows.clone().map(|row| row.verdict).min().unwrap_or(Verdict::CannotRun);
        let telling = rows.filter(|row| row.provisional || verdict == Verdict::CannotRun);
        let provisional = telling.clone().any(|row| row.provisional);
        Self::new(verdict, provisional, telling.flat_map(|row| row.reasons.clone()))
    }

    /// For an answer that also promises `other`, as one with a plan does.
    #[must_use]
    pub fn with_doubts_of(self, other: &Self) -> Self {
        if !other.provisional || self.verdict == Verdict::CannotRun {
            return self;
        }
        Self::new(self.verdict, true, self.reasons.into_iter().chain(other.reasons.clone()))
    }
}

/// Such as "25,000 of 1,000,000 steps", with the codes of the caveats that would say the same again.
fn parts_seen(coverage: Coverage, caveats: &[Caveat]) -> Vec<(&'static [&'static str], String)> {
    let has = |code: &str| caveats.iter().any(|caveat| caveat.code == code);
    let done = thousands(coverage.optimizer_steps);
    let steps = (!coverage.whole_run).then(|| match (coverage.optimizer_steps, coverage.total_steps) {
        (steps, Some(total)) if total > steps => format!("{done} of {} steps", thousands(total)),
        _ if has(ENDED_BY_METRIC) => format!("the {done} steps before it stopped early"),
        (0, _) => "the start of a longer run".to_owned(),
        (1, _) => "the first step of a longer run".to_owned(),
        _ => format!("{done} steps of a longer run"),
    });
    let samples = (coverage.samples_seen.zip(coverage.samples_total))
        .filter(|_| has(DATA_UNSEEN))
        .map(|(seen, total)| format!("{} of {} samples", thousands(seen), thousands(total)));
    let parts: [(&[&str], _); 2] = [(&[RUN_UNSEEN, ENDED_BY_METRIC], steps), (&[DATA_UNSEEN], samples)];
    parts.into_iter().filter_map(|(codes, part)| Some((codes, part?))).collect()
}

pub fn thousands(number: u64) -> String {
    match number {
        ..1000 => number.to_string(),
        _ => format!("{},{:03}", thousands(number / 1000), number % 1000),
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::caveat::{self, ROWS};

    const WHOLE: Coverage = Coverage {
        optimizer_steps: 7,
        saw_evaluation: true,
        completed: true,
        skipped_steps: 0,
        whole_run: true,
        total_steps: Some(5000),
        samples_seen: Some(10),
        samples_total: Some(2000),
    };

    #[test]
    fn every_row_has_the_verdict_of_its_severity() {
        for row in ROWS {
            let caveat = Caveat { code: row.code.into(), message: String::new(), severity: row.severity };
            let Judgement { fits, verdict, provisional, reasons } = judge(Verdict::Fits, None, &[caveat]);
            let expected = match row.severity {
                Severity::Fatal => (false, Verdict::CannotRun, false),
                Severity::Unseen => (true, Verdict::Fits, true),
                Severity::Note if row.code == OFFLOADED => (false, Verdict::Offloaded, false),
                Severity::Estimate | Severity::Note => (true, Verdict::Fits, false),
            };
            assert_eq!((fits, verdict, provisional), expected, "{}", row.code);
            assert_eq!(reasons.concat(), row.brief, "{}", row.code);
            assert_eq!(row.brief.is_empty(), row.severity != Severity::Fatal && !provisional, "{}", row.code);
        }
    }

    #[test]
    fn a_part_of_the_run_is_provisional_and_is_named_once() {
        let caveats = [caveat::run_unseen(10), caveat::data_unseen(10, 2000), caveat::cufft()];
        let judged = judge(Verdict::Fits, Some(Coverage { whole_run: false, ..WHOLE }), &caveats);
        let seen = "memfit saw only 7 of 5,000 steps and 10 of 2,000 samples";
        assert_eq!(judged.reasons, [seen, "cuFFT's workspace is not counted"]);
        assert!(judge(Verdict::Tight, Some(Coverage::default()), &[]).provisional);
        assert!(!judge(Verdict::Fits, Some(WHOLE), &[caveat::random_sizes(2000)]).provisional);
    }

    #[test]
    fn too_large_is_in_doubt_only_if_the_need_may_be_overstated() {
        let too_large = |caveat| judge(Verdict::TooLarge, Some(Coverage::default()), &[caveat]).provisional;
        assert!(!too_large(caveat::cufft()));
        assert!(too_large(caveat::data_dependent_size("nonzero", "a.py:1")));
    }

    #[test]
    fn a_table_has_its_best_verdict_and_every_doubt() {
        let rows = [
            judge(Verdict::Fits, None, &[caveat::no_kernels("2", "7.0", "8.0")]),
            judge(Verdict::Tight, None, &[caveat::cufft()]),
            judge(Verdict::Fits, None, &[]),
        ];
        let table = Judgement::of_best(rows.iter());
        assert_eq!((table.fits, table.provisional, &table.reasons), (true, true, &rows[1].reasons));
        assert_eq!(Judgement::of_best(rows[..1].iter()), rows[0]);
    }
}
