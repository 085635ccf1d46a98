//! The terminal reports: the answer first, on one screen, in plain ASCII with no colour.

use memfit_analysis::explain::{
    Change, DeviceComparison, DeviceExplanation, Explanation, Finding, MOST_TENSORS,
};
use memfit_device::Size;
use memfit_trace::{Caveat, Device};
use textwrap::core::display_width;

use super::{Against, LogReport, Report, words};
use crate::text;

const WIDTH: usize = 100;
const HEIGHT: usize = 50;
const LEFT_COLUMN: usize = 48;
const NAME_WIDTH: usize = WIDTH - LEFT_COLUMN - 14;
const BAR_WIDTH: f64 = 10.0;
const FINDINGS_IN_FULL: usize = 3;
const SHORT_LIST: usize = 7;

#[derive(Default)]
struct Screen(String);

impl Screen {
    fn line(&mut self, line: &str) {
        self.0.push_str(line.trim_end());
        self.0.push('\n');
    }

    fn heading(&mut self, heading: &str) {
        self.line("");
        self.paragraph("", heading);
    }

    /// Later lines hang under the end of `lead`, and never at the margin, where a name could pass for a heading.
    fn paragraph(&mut self, lead: &str, text: &str) {
        let indent = " ".repeat(lead.len().max(2));
        let options = textwrap::Options::new(WIDTH)
            .initial_indent(lead)
            .subsequent_indent(&indent)
            .word_splitter(textwrap::WordSplitter::NoHyphenation)
            .break_words(false);
        if !text.is_empty() {
            self.line(&textwrap::fill(&words::one_line(text), options));
        }
    }

    fn more(&mut self, count: usize, shown: usize) {
        if count > shown {
            self.line(&format!("  and {} more, in --html and --json", count - shown));
        }
    }

    fn finish(mut self, caveats: &[Caveat]) -> String {
        let flat = |caveat: &Caveat| Caveat { message: words::one_line(&caveat.message), ..caveat.clone() };
        self.0.push_str(&text::caveats(&caveats.iter().map(flat).collect::<Vec<_>>()));
        self.0
    }
}

pub fn report(report: &Report) -> String {
    let explanation = report.explanation;
    if let Some(against) = report.against {
        let mut screen = Screen::default();
        comparison(&mut screen, report, against);
        return screen.finish(&explanation.caveats);
    }
    let mut longer = (2..=FINDINGS_IN_FULL).rev().map(|in_full| single_run(explanation, in_full));
    longer.find(|text| text.lines().count() <= HEIGHT).unwrap_or_else(|| single_run(explanation, 1))
}

fn single_run(explanation: &Explanation, in_full: usize) -> String {
    let mut screen = Screen::default();
    screen.paragraph("", &words::headline(explanation));
    screen.paragraph("", &words::lead(explanation));
    for refusal in explanation.devices.iter().filter_map(words::refusal).take(1) {
        screen.line(&refusal);
    }
    findings(&mut screen, "Findings", &explanation.findings, explanation, in_full);
    if !explanation.notes.is_empty() {
        screen.line("");
    }
    for note in explanation.notes.iter().take(in_full) {
        screen.paragraph("Note: ", note);
    }
    screen.more(explanation.notes.len(), in_full);
    if let Some(device) = explanation.main_device() {
        breakdown(&mut screen, explanation, device);
        largest(&mut screen, device, in_full + 1);
        other_devices(&mut screen, explanation, device);
        let replay = device.replay.map(|replay| ("Replay", words::replay_verdict(replay)));
        let seen = explanation.coverage.map(|coverage| ("Seen", text::coverage(coverage)));
        let host =
            explanation.host.map(|parts| ("Host", text::host(parts, explanation.host_memory_bytes, "")));
        let notes: Vec<_> = replay.into_iter().chain(host).chain(seen).collect();
        if !notes.is_empty() {
            screen.line("");
            screen.0.push_str(&text::labelled(&notes));
        }
    }
    screen.finish(&explanation.caveats)
}

/// What fills the fullest device, and the first findings. It opens with a blank line.
pub fn top(explanation: &Explanation) -> String {
    let mut screen = Screen::default();
    if let Some(device) = explanation.main_device() {
        breakdown(&mut screen, explanation, device);
    }
    findings(&mut screen, "Findings", &explanation.findings, explanation, 1);
    screen.0
}

fn breakdown(screen: &mut Screen, explanation: &Explanation, device: &DeviceExplanation) {
    let preposition = if device.device == Device::Host { "In" } else { "On" };
    screen.heading(&format!("{preposition} {} {}:", device.device, words::moment(explanation, device)));
    let tensors = device.peaks.peak_requested_bytes;
    let row = |label: &str, bytes: u64| format!("  {label:<17}{:>11}", Size(bytes));
    let mut left = Vec::new();
    for (category, bytes) in device.categories.iter().filter(|(_, bytes)| *bytes > 0) {
        let mark = if device.inferred_categories.contains(&category) { "*" } else { "" };
        let bar = "#".repeat((bytes as f64 / tensors.max(bytes) as f64 * BAR_WIDTH).round() as usize);
        let label = format!("{}{mark}", words::category(category));
        left.push(format!("{} {:>4} {bar}", row(&label, bytes), words::percent(bytes, tensors)));
    }
    left.push(row("= Tensors", tensors));
    left.extend(words::additions(device).map(|(label, bytes)| row(&format!("+ {label}"), bytes)));
    if device.total_bytes != tensors {
        left.push(row("= Total", device.total_bytes));
    }

    let lines = device
        .by_line
        .iter()
        .filter_map(|row| Some((words::place(row.file.as_deref(), row.line)?, row.bytes)));
    let modules =
        device.by_module.iter().filter_map(|row| Some((words::name(row.module.as_ref()?), row.bytes)));
    let modules: Vec<_> = modules.take(3).collect();
    let lines: Vec<_> = lines.take(if modules.is_empty() { SHORT_LIST } else { 4 }).collect();
    let mut right = Vec::new();
    for (heading, rows) in [("By line", lines), ("By module", modules)] {
        right.extend((!rows.is_empty()).then(|| heading.to_owned()));
        right.extend(rows.iter().map(|(name, bytes)| format!("{:>12}  {}", Size(*bytes), narrow(name))));
    }
    for index in 0..left.len().max(right.len()) {
        let cell = |column: &[String]| column.get(index).cloned().unwrap_or_default();
        screen.line(&format!("{:LEFT_COLUMN$}{}", cell(&left), cell(&right)));
    }
    if device.inferred_categories.iter().any(|&category| device.categories[category] > 0) {
        screen.line("  * inferred from stacks and lifetimes, not recorded");
    }
}

/// Without shapes, the lines say all that there is to say.
fn largest(screen: &mut Screen, device: &DeviceExplanation, rows: usize) {
    if device.tensors.iter().all(|tensor| tensor.shape.is_none()) {
        return;
    }
    screen.heading("Largest tensors:");
    for (count, tensor) in words::alike(&device.tensors).into_iter().take(rows) {
        // More of the same may lie beyond the end of the list.
        let is_cut = device.tensors.len() == MOST_TENSORS
            && device.tensors.last().is_some_and(|last| last.bytes == tensor.bytes);
        let times =
            if count > 1 { format!("x{count}{}", if is_cut { "+" } else { "" }) } else { String::new() };
        let form = words::clip_end(&words::form(tensor.dtype.as_deref(), tensor.shape.as_deref()), 32);
        let operator = words::clip_end(&words::name(tensor.operator.as_deref().unwrap_or("")), 22);
        let place = words::place(tensor.file.as_deref(), tensor.line).unwrap_or_default();
        let place = words::clip_start(words::file_name(&place), 24);
        screen.line(&format!("{:>12} {times:<4} {form:<32}  {operator:<22}  {place}", Size(tensor.bytes)));
    }
}

/// The end of a name, within its column even where characters are wide.
fn narrow(name: &str) -> String {
    let mut clipped = (8..=NAME_WIDTH).rev().map(|most| words::clip_start(name, most));
    clipped.find(|name| display_width(name) <= NAME_WIDTH).unwrap_or_default()
}

fn other_devices(screen: &mut Screen, explanation: &Explanation, main: &DeviceExplanation) {
    let others: Vec<_> = explanation.devices.iter().filter(|device| device.device != main.device).collect();
    if !others.is_empty() {
        screen.heading("Elsewhere, each at its own peak:");
    }
    for device in others.iter().take(SHORT_LIST) {
        let (tensors, total) = (Size(device.peaks.peak_requested_bytes), Size(device.total_bytes));
        let verdict = if device.fits == Some(false) { ", which does not fit" } else { "" };
        screen.line(&format!(
            "  {:<17}{tensors:>11} in tensors, {total} in all{verdict}",
            device.device.to_string()
        ));
    }
    screen.more(others.len(), SHORT_LIST);
}

fn findings(
    screen: &mut Screen,
    heading: &str,
    findings: &[Finding],
    explanation: &Explanation,
    in_full: usize,
) {
    if !findings.is_empty() {
        screen.heading(&format!("{heading}:"));
    }
    let shown = in_full + 3;
    for (index, finding) in findings.iter().enumerate().take(shown) {
        let holder = finding.holder.as_deref().map(words::name);
        let place = words::place(finding.file.as_deref(), finding.line);
        let what: Vec<_> = holder.into_iter().chain(place).collect();
        let what = if what.is_empty() { String::new() } else { format!("{}, ", what.join(" at ")) };
        let title = format!("{}: {what}{}", words::kind(finding.kind), words::holding(finding));
        let saving = words::saving(finding, explanation);
        let number = format!("  {}. ", index + 1);
        if index >= in_full {
            screen.paragraph(&number, &format!("{title}; the fix {saving}"));
            continue;
        }
        screen.paragraph(&number, &title);
        screen.paragraph("     ", &words::message(finding));
        for pin in finding.pins.iter().take(2) {
            screen.paragraph("     - ", &words::pin(pin));
        }
        screen.paragraph("     ", &format!("Fix ({saving}): {}", finding.fix));
    }
    screen.more(findings.len(), shown);
}

fn comparison(screen: &mut Screen, report: &Report, against: Against) {
    let comparison = against.comparison;
    screen.paragraph("", &words::comparison_headline(comparison));
    screen.paragraph("  Before  ", &words::path(against.source));
    let after = if report.source.is_empty() {
        words::subject("", report.explanation)
    } else {
        words::path(report.source)
    };
    screen.paragraph("  After   ", &after);
    let mut devices: Vec<_> = comparison.devices.iter().collect();
    devices.sort_by_key(|device| std::cmp::Reverse(device.peak_requested.change_bytes.unsigned_abs()));
    for (index, device) in devices.iter().enumerate().take(SHORT_LIST) {
        if index == 0 {
            changes(screen, device);
        } else {
            screen.line(&change_row(&format!("Tensors, {}", device.device), device.peak_requested));
        }
    }
    screen.more(devices.len(), SHORT_LIST);
    findings(screen, "New findings", &comparison.new_findings, report.explanation, 2);
    findings(screen, "Findings that are gone", &comparison.resolved_findings, report.explanation, 0);
    let lasting = report.explanation.findings.len().saturating_sub(comparison.new_findings.len());
    if lasting > 0 {
        screen.heading(&format!(
            "In both: {}. Run without --against for details.",
            text::counted(lasting as u64, "finding")
        ));
    }
}

fn change_row(label: &str, change: Change) -> String {
    let (before, after) = (Size(change.before_bytes), Size(change.after_bytes));
    format!("  {:<NAME_WIDTH$}{before:>12}{after:>12}{:>13}", narrow(label), words::signed(change))
}

fn changes(screen: &mut Screen, device: &DeviceComparison) {
    screen.line("");
    let heading = format!("At the peak, {}:", device.device);
    screen.line(&format!("{heading:<NAME_WIDTH$}  {:>12}{:>12}{:>13}", "before", "after", "change"));
    for row in device.categories.iter().filter(|row| row.change != Change::default()) {
        screen.line(&change_row(words::category(row.category), row.change));
    }
    screen.line(&change_row("= Tensors", device.peak_requested));
    screen.line(&change_row("Reserved", device.peak_reserved));
    if !device.lines.is_empty() {
        screen.heading("By line:");
    }
    for row in device.lines.iter().take(SHORT_LIST) {
        let place = words::place(row.file.as_deref(), row.line);
        screen.line(&change_row(place.as_deref().unwrap_or("all other lines"), row.change));
    }
    screen.more(device.lines.len(), SHORT_LIST);
}

pub fn log(report: &LogReport) -> String {
    let diagnosis = report.diagnosis;
    let mut screen = Screen::default();
    screen.paragraph("", &format!("{} (cause: {})", diagnosis.summary, diagnosis.cause.code()));
    screen.line(&words::failure(diagnosis));
    screen.line("");
    let figures = words::log_figures(diagnosis);
    for (label, bytes) in &figures {
        screen.line(&format!("  {label:<22}{:>12}", Size(*bytes)));
    }
    if !figures.is_empty() {
        screen.line("");
    }
    for sum in &diagnosis.arithmetic {
        screen.paragraph("", sum);
    }
    screen.heading("What to do:");
    for step in &diagnosis.next_steps {
        screen.paragraph("  - ", step);
    }
    screen.finish(&report.caveats())
}
