//! Tries sets of changes: for the mildest that makes the job fit, or the one that reaches the largest size.

use std::collections::HashMap;

use memfit_analysis::search::plan::{MOST_CHANGES, Planner, Set};
use memfit_protocol::{Change, ChangeKind, caveat};

use super::{Advising, words};
use crate::failure::Failure;
use crate::fit::report::FitReport;

/// A change that alone raises the peak by more than this is left out of every set.
const HARM: f64 = 1.01;

type Best = (Vec<Change>, FitReport);

/// Greater is better.
fn merit(report: &FitReport) -> (bool, Option<u64>, std::cmp::Reverse<Option<u64>>) {
    (report.has_room(), report.size, std::cmp::Reverse(report.shortfall_bytes))
}

fn does_harm(report: &FitReport, baseline: &FitReport) -> bool {
    match (report.size, baseline.size) {
        (size, Some(own)) => (size.unwrap_or(0) as f64) * HARM < own as f64,
        _ => {
            !report.has_room()
                && report.peaks.peak_allocated_bytes as f64
                    > baseline.peaks.peak_allocated_bytes as f64 * HARM
        }
    }
}

fn wants_unknown_ram(report: &FitReport) -> bool {
    report.caveats.iter().any(|it| it.code == caveat::RAM_UNKNOWN)
}

/// Autocast copies the weights, and accumulation keeps the gradients through the next forward pass. What
/// checkpointing computes again stays on the card, where offloading alone would have moved it.
fn adds_memory(change: &Change, all: &[Change]) -> bool {
    let offloads = all.iter().any(|other| other.kind == ChangeKind::OffloadActivations);
    offloads && change.kind == ChangeKind::ActivationCheckpointing
        || matches!(change.kind, ChangeKind::Bf16Autocast | ChangeKind::Fp16Autocast | ChangeKind::MicroBatch)
}

fn members(changes: &[Change], set: Set) -> (Set, Vec<Change>) {
    let chosen = || (0..).zip(changes).filter(move |(bit, _)| set >> bit & 1 == 1);
    let kept = || chosen().filter(|(_, change)| !chosen().any(|(_, other)| words::replaces(other, change)));
    (kept().map(|(bit, _)| 1 << bit).sum(), kept().map(|(_, change)| change.clone()).collect())
}

impl Advising<'_> {
    /// `alone` has each change's own answer. `None` if no set helps, or none is needed.
    pub(super) fn best_set(
        &self,
        mut alone: Vec<(Change, FitReport)>,
        baseline: &FitReport,
    ) -> Result<Option<Best>, Failure> {
        alone.retain(|(_, report)| !does_harm(report, baseline) && !wants_unknown_ram(report));
        alone.sort_by_key(|(change, _)| (words::price(change), change.kind));
        alone.truncate(MOST_CHANGES);
        let is_searched = self.question.candidates.is_some();
        if alone.is_empty() || baseline.has_room() && !is_searched {
            return Ok(None);
        }
        let changes: Vec<Change> = alone.iter().map(|(change, _)| change.clone()).collect();
        let mut answers: HashMap<Set, FitReport> =
            (0..).zip(alone).map(|(bit, (_, report))| (1 << bit, report)).collect();
        let mixed = (0..)
            .zip(&changes)
            .filter(|(_, change)| adds_memory(change, &changes))
            .map(|(bit, _)| 1 << bit)
            .sum();
        let mut planner = Planner::new(changes.iter().map(words::price).collect(), mixed);

        // The size to reach is the largest that any set does.
        if is_searched || !answers.values().any(FitReport::has_room) {
            for set in planner.fullest() {
                let before = answers.values().map(merit).max();
                self.answer_for_most(&changes, set, &mut answers)?;
                let after = answers.values().max_by_key(|report| merit(report));
                if after.is_some_and(|report| report.has_room() && Some(merit(report)) > before) {
                    break;
                }
            }
        }
        if is_searched {
            self.leave_out_what_harms(&changes, mixed, &mut answers)?;
        }
        let harshness = |set: &Set| std::cmp::Reverse(planner.harshness(*set));
        let Some((&leader, leading)) =
            answers.iter().max_by_key(|(set, report)| (merit(report), harshness(set)))
        else {
            return Ok(None);
        };
        if merit(leading) <= merit(baseline) {
            return Ok(None);
        }
        if !leading.has_room() {
            return Ok(Some((members(&changes, leader).1, leading.clone())));
        }
        let size = leading.size;
        for (set, report) in &answers {
            planner.record(*set, report.has_room() && report.size >= size);
        }
        let mut fitted = HashMap::new();
        let set = planner.mildest(&mut |set| {
            let (set, chosen) = members(&changes, set);
            if let Some(known) =
                answers.get(&set).map(|it| it.has_room() && it.size >= size).or(fitted.get(&set).copied())
            {
                return Ok(known);
            }
            self.fits(&chosen, size).inspect(|fits| _ = fitted.insert(set, *fits))
        })?;
        let (set, mut chosen) = members(&changes, set.unwrap_or(leader));
        let was_eased = self.ease(&mut chosen, size)?;
        if let Some(report) = answers.remove(&set).filter(|_| !was_eased) {
            return Ok(Some((chosen, report)));
        }
        // The whole question, with every rank and the sizes above.
        let report = self.answer_from(&chosen, size)?.ok();
        Ok(match report.filter(|report| report.has_room() && report.size >= size) {
            Some(report) => Some((chosen, report)),
            None => answers.remove(&leader).map(|report| (members(&changes, leader).1, report)),
        })
    }

    /// Adds the answer for a set, or if the job fails with that, for all but the harshest few.
    fn answer_for_most(
        &self,
        changes: &[Change],
        all: Set,
        answers: &mut HashMap<Set, FitReport>,
    ) -> Result<(), Failure> {
        for dropped in 0..changes.len() {
            let (set, chosen) = members(changes, all & ((1 << (changes.len() - dropped)) - 1));
            if set == 0 || answers.contains_key(&set) {
                break;
            }
            if let Ok(report) = self.answer(&chosen)? {
                answers.insert(set, report);
                break;
            }
        }
        Ok(())
    }

    /// Tries the leading set at the next size without each of the `mixed` changes.
    fn leave_out_what_harms(
        &self,
        changes: &[Change],
        mixed: Set,
        answers: &mut HashMap<Set, FitReport>,
    ) -> Result<(), Failure> {
        for bit in (0..changes.len()).map(|place| 1 << place).filter(|bit| mixed & bit != 0) {
            let leading = answers.iter().max_by_key(|(set, report)| (merit(report), **set));
            let Some((leader, Some(size))) = leading.map(|(set, report)| (*set, report.size)) else {
                break;
            };
            let next = self.question.candidates.map(|sizes| sizes.above(size)).filter(|next| *next > size);
            let (set, chosen) = members(changes, leader & !bit);
            if set != 0 && next.is_some() && !answers.contains_key(&set) && self.fits(&chosen, next)? {
                answers.extend(self.answer_from(&chosen, next)?.ok().map(|report| (set, report)));
            }
        }
        Ok(())
    }

    fn fits(&self, changes: &[Change], size: Option<u64>) -> Result<bool, Failure> {
        Ok(self.with(changes, |fitting| fitting.fits_at(size))?.unwrap_or(false))
    }

    /// Gives each change that comes in degrees the mildest with which the set still fits.
    fn ease(&self, changes: &mut [Change], size: Option<u64>) -> Result<bool, Failure> {
        let mut was_eased = false;
        for index in 0..changes.len() {
            let mut open = std::mem::take(&mut changes[index].milder);
            while !open.is_empty() {
                let middle = open.len() / 2;
                let before = std::mem::replace(&mut changes[index], open[middle].clone());
                if self.fits(changes, size)? {
                    was_eased = true;
                    open.truncate(middle);
                } else {
                    changes[index] = before;
                    open.drain(..=middle);
                }
            }
        }
        Ok(was_eased)
    }
}
