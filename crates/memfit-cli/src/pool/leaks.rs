//! Sorts the blocks that were live at exit by label, and tells leaks from what lived to the end.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};

use memfit_report::pool::{Leak, LeakKind, LiveGroup, PoolReport};

use super::accounts::{Account, Block, Ending};

/// Less than this is scalars and PyTorch's own constants. The probe's search for holders has the same floor.
const LEAST_LEAK_BYTES: u64 = 64 * 1024;
/// A script's variables may hold blocks from its last few steps.
const LEAST_GROWTH_STEPS: usize = 4;
const MOST_LABELS: usize = 50;

/// `None` if the process never made this pool.
pub fn report(account: &Account, pool: usize) -> Option<PoolReport> {
    let gauges = (*account.gauges.get(pool)?)?;
    let mut report = PoolReport {
        limit_bytes: gauges.limit_bytes,
        peak_live_bytes: gauges.peak_live_bytes,
        peak_held_bytes: gauges.peak_held_bytes,
        live_at_exit_bytes: gauges.live_bytes,
        refusals: gauges.refusals,
        ..PoolReport::default()
    };
    let Some(ending) = &account.ending else { return Some(report) };

    let mut by_label: BTreeMap<_, Vec<Block>> = BTreeMap::new();
    for block in ending.blocks.iter().filter(|block| block.pool == pool) {
        let owner = ending.owners.get(&block.address);
        let holder = owner.map(|owner| owner.holder.as_str());
        let role = owner.and_then(|owner| owner.role.as_deref());
        let made_in = ending.labels.get(block.label).map_or("unlabelled", |label| &label.text);
        by_label.entry((role.unwrap_or(made_in), holder, role.is_some())).or_default().push(*block);
    }
    let mut suspects: BTreeMap<_, Vec<LiveGroup>> = BTreeMap::new();
    for ((label, holder, is_model), blocks) in by_label {
        let group = |blocks: &[Block]| LiveGroup {
            label: label.to_owned(),
            holder: holder.map(str::to_owned),
            bytes: blocks.iter().map(|block| block.bytes).sum(),
            blocks: blocks.len() as u64,
        };
        report.labels.push(group(&blocks));
        let (lost, kept): (Vec<_>, Vec<_>) = blocks.iter().partition(|block| was_never_freed(block, ending));
        suspects.entry((LeakKind::NeverFreed, holder)).or_default().push(group(&lost));
        if !is_model && grew(&kept, ending) {
            suspects.entry((LeakKind::Growth, holder)).or_default().push(group(&kept));
        }
    }
    report.leaks = suspects.into_iter().filter_map(|((kind, _), groups)| merge(kind, &groups)).collect();
    report.leaks.sort_by_key(|leak| Reverse(leak.group.bytes));
    report.leaked_bytes = report.leaks.iter().map(|leak| leak.group.bytes).sum();
    report.live_at_exit_bytes = report.labels.iter().map(|group| group.bytes).sum();
    report.labels.sort_by_key(|group| Reverse(group.bytes));
    report.labels.truncate(MOST_LABELS);
    Some(report)
}

fn was_never_freed(block: &Block, ending: &Ending) -> bool {
    ending.lost.contains(&block.address) && ending.survivors.contains(&block.address)
}

/// Whether blocks of one label date from steps all through the job. A cache that fills early does
/// not, and nor does a window over the last steps.
fn grew(blocks: &[Block], ending: &Ending) -> bool {
    let ticks: BTreeSet<u64> = blocks.iter().map(|block| block.tick).collect();
    let clock = blocks.first().and_then(|block| ending.clocks.get(ending.labels.get(block.label)?.clock));
    let (Some(first), Some(last), Some(&steps)) = (ticks.first(), ticks.last(), clock) else { return false };
    ticks.len() >= LEAST_GROWTH_STEPS && 2 * (last - first) >= steps && 4 * last >= 3 * steps
}

/// One kept graph spans many labels, so a holder's are one leak, under the largest label.
fn merge(kind: LeakKind, groups: &[LiveGroup]) -> Option<Leak> {
    let group = LiveGroup {
        bytes: groups.iter().map(|group| group.bytes).sum(),
        blocks: groups.iter().map(|group| group.blocks).sum(),
        ..groups.iter().max_by_key(|group| group.bytes)?.clone()
    };
    (group.bytes >= LEAST_LEAK_BYTES).then_some(Leak { kind, group })
}

#[cfg(test)]
mod tests {
    use super::super::accounts::{Gauges, HOST, Label, Owner};
    use super::*;

    /// The leaks of a 100-step job that ends with a 1 MiB block from each of `ticks`.
    fn leaks(ticks: impl Iterator<Item = u64>, owner: Option<&Owner>, survive: bool) -> Vec<LeakKind> {
        let blocks: Vec<_> =
            ticks.map(|tick| Block { pool: HOST, address: tick, bytes: 1 << 20, label: 0, tick }).collect();
        let ending = Ending {
            labels: vec![Label { text: "forward".to_owned(), clock: 0 }],
            clocks: vec![100],
            owners: blocks.iter().filter_map(|block| Some((block.address, owner?.clone()))).collect(),
            lost: blocks.iter().filter(|_| owner.is_none()).map(|block| block.address).collect(),
            searched_all: true,
            survivors: blocks.iter().filter(|_| survive).map(|block| block.address).collect(),
            blocks,
        };
        let account = Account { gauges: vec![Some(Gauges::default())], ending: Some(ending) };
        report(&account, HOST).unwrap().leaks.iter().map(|leak| leak.kind).collect()
    }

    #[test]
    fn growth_spans_the_job() {
        let list = Owner { role: None, holder: "kept".to_owned() };
        assert_eq!(leaks(1..=100, Some(&list), false), [LeakKind::Growth]);
        assert_eq!(leaks((1..=100).step_by(10), Some(&list), false), [LeakKind::Growth]);
        assert_eq!(leaks(91..=100, Some(&list), false), [], "a window");
        assert_eq!(leaks(1..=30, Some(&list), false), [], "a cache");
        let model = Owner { role: Some("parameters".to_owned()), ..list };
        assert_eq!(leaks(1..=100, Some(&model), false), []);
    }

    #[test]
    fn a_lost_block_is_out_of_reach_and_outlives_python() {
        let thread = Owner { role: None, holder: "a thread".to_owned() };
        assert_eq!(leaks(0..1, None, true), [LeakKind::NeverFreed]);
        assert_eq!(leaks(0..1, None, false), []);
        assert_eq!(leaks(0..1, Some(&thread), true), []);
    }
}
