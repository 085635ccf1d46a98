//! What changed between two explanations, by category and by line.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use memfit_trace::{Category, Peaks};

use super::{
    CategoryChange, Change, Comparison, DeviceComparison, DeviceExplanation, Explanation, Finding,
    LineChange, LineShare,
};

const MOST_ROWS: usize = 200;

pub fn compare(after: &Explanation, before: &Explanation) -> Comparison {
    let mut pairs: BTreeMap<_, [Option<&DeviceExplanation>; 2]> = BTreeMap::new();
    if let ([before], [after]) = (before.devices.as_slice(), after.devices.as_slice()) {
        // The same job may have been given another GPU.
        pairs.insert(after.device, [Some(before), Some(after)]);
    } else {
        for (side, explanation) in [before, after].into_iter().enumerate() {
            for device in &explanation.devices {
                pairs.entry(device.device).or_default()[side] = Some(device);
            }
        }
    }
    let absent = DeviceExplanation::default();
    let devices = pairs.into_iter().map(|(device, pair)| {
        let [before, after] = pair.map(|side| side.unwrap_or(&absent));
        let peak = |of: fn(Peaks) -> u64| Change::new(of(before.peaks), of(after.peaks));
        let category = |category| CategoryChange {
            category,
            change: Change::new(before.categories[category], after.categories[category]),
        };
        DeviceComparison {
            device,
            peak_requested: peak(|peaks| peaks.peak_requested_bytes),
            peak_allocated: peak(|peaks| peaks.peak_allocated_bytes),
            peak_reserved: peak(|peaks| peaks.peak_reserved_bytes),
            categories: Category::ALL.map(category).into(),
            lines: changed_lines(&before.every_line, &after.every_line),
        }
    });
    Comparison {
        devices: devices.collect(),
        new_findings: only_in(&after.findings, &before.findings),
        resolved_findings: only_in(&before.findings, &after.findings),
    }
}

/// Two runs may come from different folders or machines.
fn file_name(path: Option<&String>) -> Option<&str> {
    path?.rsplit(['/', '\\']).next()
}

fn changed_lines(before: &[LineShare], after: &[LineShare]) -> Vec<LineChange> {
    let mut lines: BTreeMap<_, (&LineShare, [u64; 2])> = BTreeMap::new();
    for (side, rows) in [before, after].into_iter().enumerate() {
        for row in rows {
            let (shown, bytes) =
                lines.entry((file_name(row.file.as_ref()), row.line, &row.function)).or_insert((row, [0; 2]));
            *shown = row;
            bytes[side] += row.bytes;
        }
    }
    let mut rest = lines.remove(&(None, None, &None)).map_or([0; 2], |(_, bytes)| bytes);
    lines.retain(|_, (_, [before, after])| before != after);

    // An edit moves the lines below it. The same bytes in the same function, at another number, are no change.
    let mut moves: BTreeMap<_, [Vec<_>; 2]> = BTreeMap::new();
    for (key, (_, bytes)) in &lines {
        for side in [0, 1].into_iter().filter(|side| bytes[*side] > 0) {
            moves.entry((key.0, key.2, bytes[side])).or_default()[side].push(*key);
        }
    }
    for [from, to] in moves.into_values() {
        for (side, key) in from.into_iter().zip(to).flat_map(|(from, to)| [(0, from), (1, to)]) {
            lines.entry(key).and_modify(|(_, bytes)| bytes[side] = 0);
        }
    }

    let mut rows: Vec<LineChange> = (lines.into_values())
        .filter(|(_, [before, after])| before != after)
        .map(|(row, [before, after])| LineChange {
            file: row.file.clone(),
            line: row.line,
            function: row.function.clone(),
            change: Change::new(before, after),
        })
        .collect();
    rows.sort_by_key(|row| Reverse(row.change.change_bytes.unsigned_abs()));
    for small in rows.split_off(rows.len().min(MOST_ROWS)) {
        rest = [rest[0] + small.change.before_bytes, rest[1] + small.change.after_bytes];
    }
    if rest[0] != rest[1] {
        rows.push(LineChange { change: Change::new(rest[0], rest[1]), ..LineChange::default() });
    }
    rows
}

fn only_in(findings: &[Finding], others: &[Finding]) -> Vec<Finding> {
    let same = |one: &Finding, other: &Finding| {
        (one.kind, &one.holder, file_name(one.file.as_ref()))
            == (other.kind, &other.holder, file_name(other.file.as_ref()))
    };
    findings.iter().filter(|finding| !others.iter().any(|other| same(finding, other))).cloned().collect()
}
