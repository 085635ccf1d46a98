//! What changed against a baseline, on the page.

use memfit_analysis::explain::{Change, Comparison, DeviceComparison, Explanation};
use memfit_device::Size;

use super::markup::{self, each, section};
use super::{MOST_DEVICES, findings};
use crate::explain::words;

const MOST_LINES: usize = 10;

pub fn sections(comparison: &Comparison, explanation: &Explanation) -> String {
    each(comparison.devices.iter().take(MOST_DEVICES), device)
        + &findings("Findings that are gone", &comparison.resolved_findings, explanation)
        + &findings("New findings", &comparison.new_findings, explanation)
        + r#"<p class="divider">The newer run in full</p>"#
}

fn device(device: &DeviceComparison) -> String {
    let categories = device.categories.iter().filter(|row| row.change != Change::default());
    let mut categories: Vec<_> = categories
        .map(|row| {
            let label =
                format!(r#"<i class="swatch {}"></i>{}"#, row.category.name(), words::category(row.category));
            (label, row.change)
        })
        .collect();
    categories.push(("<b>Tensors</b>".to_owned(), device.peak_requested));
    categories.push(("<b>Reserved</b>".to_owned(), device.peak_reserved));
    let lines: Vec<_> = (device.lines.iter().take(MOST_LINES))
        .map(|row| (markup::line_label(row.file.as_deref(), row.line, row.function.as_deref()), row.change))
        .collect();
    let more = markup::more(device.lines.len(), MOST_LINES);
    let cards = [table("By category", &categories, ""), table("By line", &lines, &more)].concat();
    section(
        "What changed",
        &format!("{} at the peak", device.device),
        &format!(r#"<div class="grid">{cards}</div>"#),
    )
}

fn table(heading: &str, rows: &[(String, Change)], footer: &str) -> String {
    if rows.is_empty() {
        return String::new();
    }
    let rows = each(rows, |(label, change)| {
        let tone = ["good", "same", "bad"][(change.change_bytes.signum() + 1) as usize];
        let (before, after) = (Size(change.before_bytes), Size(change.after_bytes));
        let signed = words::signed(*change).replace('-', "&minus;");
        format!(
            r#"<tr><td>{label}</td><td>{before}</td><td>{after}</td><td class="{tone}">{signed}</td></tr>"#
        )
    });
    let head = format!("<tr><th>{heading}</th><th>Before</th><th>After</th><th>Change</th></tr>");
    format!(r#"<div class="card"><table>{head}{rows}</table>{footer}</div>"#)
}
