//! The page: one file that fetches nothing. Without scripts it has no timeline, and lists in place of its trees.

mod changes;
mod contents;
mod device;
mod markup;
mod segments;
mod timeline;

use memfit_analysis::explain::{Explanation, Finding};
use memfit_device::Size;
use memfit_error_log::Cause;
use memfit_protocol::Judgement;
use memfit_trace::{Caveat, HostParts};

use self::markup::{Segment, each, escaped, prose, section, tile};
use super::{LogReport, Report, words};
use crate::text;

/// Near the start of every page, so that memfit knows its own files.
pub const PAGE_MARKER: &str = r#"<meta name="generator" content="memfit">"#;

// These keep the page small whatever the file held.
const MOST_DEVICES: usize = 32;
const MOST_FINDINGS: usize = 50;
const MOST_ROWS: usize = 40;

fn document(subject: &str, tone: &str, headline: &str, lead: &str, body: &str, caveats: &[Caveat]) -> String {
    let (subject, headline) = (escaped(subject), escaped(headline));
    let caveats = list("What this could not see", "", caveats.iter().map(|caveat| &caveat.message));
    format!(
        r#"<!doctype html>
<html lang="en"><head><meta charset="utf-8">{PAGE_MARKER}
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'; script-src 'unsafe-inline'; img-src data:">
<meta name="viewport" content="width=device-width, initial-scale=1">
<link rel="icon" href="data:,">
<title>memfit: {subject}</title>
<style>{style}</style></head>
<body><main>
<header><div class="top"><span class="brand"><i></i>memfit</span><code class="subject">{subject}</code>
<button id="theme" class="scripted" type="button">Light / dark</button></div>
<h1 class="{tone}">{headline}</h1><p class="lead">{lead}</p></header>
{body}{caveats}
<footer>Made by <code>memfit explain</code> {version}. Sizes are binary. This page works offline.</footer>
</main><script>{timeline}{tree}{contents}{controls}</script></body></html>
"#,
        lead = prose(lead),
        style = include_str!("page.css"),
        timeline = include_str!("timeline.js"),
        tree = include_str!("tree.js"),
        contents = include_str!("contents.js"),
        controls = include_str!("page.js"),
        version = env!("CARGO_PKG_VERSION"),
    )
}

pub fn report(report: &Report) -> String {
    let explanation = report.explanation;
    let main = explanation.main_device();
    let mut body = String::new();
    let (tone, headline, lead) = if let Some(against) = report.against {
        body += &changes::sections(against.comparison, explanation);
        let lead = format!(
            "Against {}. {}",
            words::name(words::file_name(against.source)),
            words::headline(explanation)
        );
        ("", words::comparison_headline(against.comparison), lead)
    } else {
        let tone = match explanation.judge() {
            Judgement { fits: false, .. } => "bad",
            _ if main.is_none_or(|device| device.fits.is_none()) => "",
            Judgement { provisional: true, .. } => "doubtful",
            _ => "good",
        };
        (tone, words::headline(explanation), words::lead(explanation))
    };

    let mut devices: Vec<_> = explanation.devices.iter().collect();
    devices.sort_by_key(|device| Some(device.device) != main.map(|main| main.device));
    devices.truncate(MOST_DEVICES);
    let shown = devices.first().map(|device| device.device);
    devices.sort_by_key(|device| device.device);
    if devices.len() > 1 {
        let tabs = each(devices.iter().enumerate(), |(index, device)| {
            let (name, total, pressed) =
                (device.device, Size(device.total_bytes), Some(device.device) == shown);
            format!(
                r#"<button type="button" data-tab="{index}" aria-pressed="{pressed}">{name} <b>{total}</b></button>"#
            )
        });
        let more = markup::more(explanation.devices.len(), MOST_DEVICES);
        body += &[r#"<nav class="tabs scripted">"#, &tabs, "</nav>", &more].concat();
    }
    let panels = |render: &dyn Fn(&_) -> String| {
        each(devices.iter().enumerate(), |(index, &device)| {
            format!(r#"<div data-device="{index}">{}</div>"#, render(device))
        })
    };
    body += &panels(&|device| {
        device::overview(explanation, device) + &timeline::chart(explanation, device, devices.len())
    });
    body += &findings("Findings", &explanation.findings, explanation);
    body += &list("Worth knowing", "", &explanation.notes);
    body += &panels(&|device| contents::panel(device) + &device::details(explanation, device));
    body += &explanation.host.map_or(String::new(), |parts| host(parts, explanation.host_memory_bytes));
    if let Some(coverage) = explanation.coverage {
        let framework =
            explanation.framework.as_deref().map_or(String::new(), |name| format!(" with {name}"));
        let seen = format!("A dry run{framework}, of {}.", text::coverage(coverage));
        body += &[r#"<p class="note">"#, &escaped(&seen), "</p>"].concat();
    }
    document(&words::subject(report.source, explanation), tone, &headline, &lead, &body, &explanation.caveats)
}

fn host(parts: HostParts, limit: Option<u64>) -> String {
    let segments = [
        ("parameters", "Main processes", parts.process_bytes),
        ("context", "Libraries", parts.library_bytes),
        ("activations", "Loader workers", parts.worker_bytes),
        ("inputs", "/dev/shm", parts.shared_bytes),
        ("optimizer", "Pinned", parts.pinned_bytes),
    ];
    let segments = segments.map(|(class, label, bytes)| Segment { class, label, bytes });
    let gauge = markup::gauge(&segments, limit.map(|bytes| ("The host", bytes)));
    let aside = format!("about {} in a real run", Size(parts.total()));
    section("The machine's RAM", &aside, &format!(r#"<div class="card">{gauge}</div>"#))
}

/// A section of sentences, or nothing if there are none.
fn list<'a>(heading: &str, aside: &str, items: impl IntoIterator<Item = &'a String>) -> String {
    let items = each(items.into_iter().take(MOST_ROWS), |item| format!("<li>{}</li>", prose(item)));
    if items.is_empty() {
        items
    } else {
        section(heading, aside, &format!(r#"<ul class="card list">{items}</ul>"#))
    }
}

fn findings(heading: &str, findings: &[Finding], explanation: &Explanation) -> String {
    if findings.is_empty() {
        return String::new();
    }
    let cards = each(findings.iter().take(MOST_FINDINGS), |finding| {
        let code = |class: &str, text: Option<String>| {
            text.map_or(String::new(), |text| format!(r#"<code class="{class}">{}</code>"#, escaped(&text)))
        };
        let holder = code("holder", finding.holder.as_deref().map(words::name));
        let place = code("place", words::place(finding.file.as_deref(), finding.line));
        let pins = each(finding.pins.iter().take(8), |pin| format!("<li>{}</li>", escaped(&words::pin(pin))));
        let map = segments::map(&finding.segments);
        let saving = match finding.peak_saving_bytes {
            0 => format!("<span>The fix {}</span>", words::saving(finding, explanation)),
            bytes => {
                let reserved = finding
                    .reserved_saving_bytes
                    .map(|it| format!("<small>{} with the cache</small>", Size(it)));
                format!(
                    "<b>&minus;{}</b><span>off the peak</span>{}",
                    Size(bytes),
                    reserved.unwrap_or_default()
                )
            }
        };
        format!(
            r#"<article class="card finding"><div><h3><span class="kind">{}</span>{holder}{place}</h3>
<p>{}</p><ul>{pins}</ul>{map}<p class="fix"><b>Fix</b> <span>{}</span></p></div>
<div class="saving">{saving}<small>holds {}</small></div></article>"#,
            words::kind(finding.kind),
            prose(&words::message(finding)),
            prose(&finding.fix),
            words::holding(finding),
        )
    });
    section(heading, "largest first", &(cards + &markup::more(findings.len(), MOST_FINDINGS)))
}

pub fn log(report: &LogReport) -> String {
    let diagnosis = report.diagnosis;
    let figures = words::log_figures(diagnosis);
    let tiles = each(&figures, |(label, bytes)| tile(label, &Size(*bytes).to_string(), ""));
    let mut body = format!(r#"<div class="tiles">{tiles}</div>"#);
    if let (Some(total), Some(_)) = (diagnosis.total_bytes, diagnosis.allocated_bytes) {
        let parts = [
            ("parameters", "Tensors", diagnosis.allocated_bytes),
            ("cache", "Unused cache", diagnosis.cached_bytes),
            ("optimizer", "Outside the allocator", diagnosis.outside_bytes),
            ("request", "The request", diagnosis.requested_bytes),
        ];
        let segments: Vec<_> = parts
            .iter()
            .filter_map(|&(class, label, bytes)| Some(Segment { class, label, bytes: bytes? }))
            .collect();
        let line = diagnosis.limit_bytes.map_or(("Total", total), |limit| ("Allowed", limit));
        body += &[r#"<div class="card">"#, &markup::gauge(&segments, Some(line)), "</div>"].concat();
    }
    body += &list("Why", diagnosis.cause.code(), &diagnosis.arithmetic);
    body += &list("What to do", "", &diagnosis.next_steps);
    body +=
        r#"<p class="note">A log shows one moment, so there is no timeline, and no holder can be named.</p>"#;
    let tone = if matches!(diagnosis.cause, Cause::Unknown | Cause::NotMemory) { "" } else { "bad" };
    document(
        &words::name(words::file_name(report.source)),
        tone,
        &diagnosis.summary,
        &words::failure(diagnosis),
        &body,
        &report.caveats(),
    )
}
