//! Small pieces of HTML. Text from a file reaches the page only through [`escaped`] or [`prose`].

use memfit_analysis::explain::Categories;
use memfit_device::Size;
use memfit_trace::Category;

use crate::explain::words;

/// For text that is already safe to show, such as JSON.
pub fn entities(text: &str) -> String {
    text.replace('&', "&amp;").replace('<', "&lt;").replace('>', "&gt;").replace('"', "&quot;")
}

pub fn escaped(text: &str) -> String {
    entities(&words::one_line(text))
}

/// Sentences, in which pairs of backticks mark code.
pub fn prose(text: &str) -> String {
    let text = escaped(text);
    if text.matches('`').count() % 2 == 1 {
        return text;
    }
    each(text.split('`').enumerate(), |(index, part)| {
        if index % 2 == 1 { format!("<code>{part}</code>") } else { part.to_owned() }
    })
}

pub fn each<Item>(items: impl IntoIterator<Item = Item>, render: impl FnMut(Item) -> String) -> String {
    items.into_iter().map(render).collect()
}

pub fn section(heading: &str, aside: &str, body: &str) -> String {
    format!("<section><h2>{heading} <small>{}</small></h2>{body}</section>\n", escaped(aside))
}

pub fn tile(label: &str, value: &str, note: &str) -> String {
    format!(r#"<div class="tile"><span>{label}</span><b>{value}</b><small>{}</small></div>"#, escaped(note))
}

pub fn more(count: usize, shown: usize) -> String {
    if count <= shown {
        return String::new();
    }
    format!(r#"<p class="note">And {} more, in <code>--json</code>.</p>"#, count - shown)
}

/// A line's place and function, or what stands for the rest.
pub fn line_label(file: Option<&str>, line: Option<u32>, function: Option<&str>) -> String {
    let Some(place) = words::place(file, line) else { return "<small>All other lines</small>".to_owned() };
    let function = escaped(&words::name(function.unwrap_or("")));
    let short = escaped(&words::clip_start(words::file_name(&place), 32));
    format!(r#"<code title="{}">{short}</code> <small>{function}</small>"#, escaped(&place))
}

#[derive(Clone, Copy)]
pub struct Segment {
    /// Gives its colour.
    pub class: &'static str,
    pub label: &'static str,
    pub bytes: u64,
}

pub fn segments(categories: &Categories) -> Vec<Segment> {
    let segment = |(category, bytes): (Category, u64)| Segment {
        label: words::category(category),
        class: category.name(),
        bytes,
    };
    categories.iter().map(segment).collect()
}

/// As a CSS width.
pub fn share(bytes: u64, whole: u64) -> String {
    format!("{:.2}%", bytes as f64 * 100.0 / whole.max(bytes).max(1) as f64)
}

/// Segments side by side, in a bar whose full width stands for `whole`.
pub fn bar(segments: &[Segment], whole: u64) -> String {
    let parts =
        each(segments.iter().filter(|segment| segment.bytes > 0), |&Segment { class, label, bytes }| {
            format!(
                r#"<i class="{class}" style="width:{}" title="{label}: {}"></i>"#,
                share(bytes, whole),
                Size(bytes)
            )
        });
    format!(r#"<div class="bar">{parts}</div>"#)
}

/// A large bar with its legend, and a line at the size that it must stay under.
pub fn gauge(segments: &[Segment], limit: Option<(&str, u64)>) -> String {
    let used = segments.iter().fold(0, |sum: u64, segment| sum.saturating_add(segment.bytes));
    let whole = used.max(limit.map_or(0, |limit| limit.1));
    let line = limit.map_or(String::new(), |(label, bytes)| {
        let side = if bytes < whole / 3 { " early" } else { "" };
        let text = format!("{} {}", escaped(label), Size(bytes));
        format!(r#"<div class="limit{side}" style="left:{}"><span>{text}</span></div>"#, share(bytes, whole))
    });
    let legend =
        each(segments.iter().filter(|segment| segment.bytes > 0), |&Segment { class, label, bytes }| {
            format!(r#"<span><i class="swatch {class}"></i>{label} <b>{}</b></span>"#, Size(bytes))
        });
    format!(r#"<div class="gauge">{}{line}</div><div class="legend">{legend}</div>"#, bar(segments, whole))
}
