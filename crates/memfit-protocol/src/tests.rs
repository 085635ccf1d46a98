//! Keeps the generated files current, and checks the registry and the records.

use std::collections::BTreeMap;
use std::fmt::Write;
use std::path::Path;

use serde_json::{Map, Value, json};

use crate::caveat::{self, ROWS, Severity, merge};
use crate::recording::{self, Tag};
use crate::{Caveat, ChangeKind, Order, Record, Settings, file, hub, pool, variable};

fn assert_current(path: &str, expected: &str) {
    let path = Path::new(env!("CARGO_MANIFEST_DIR")).join(path);
    if std::env::var_os("MEMFIT_REGENERATE").is_some() {
        std::fs::write(&path, expected).unwrap();
    }
    let is_current = std::fs::read_to_string(&path).is_ok_and(|found| found == expected);
    assert!(is_current, "{} is stale; run MEMFIT_REGENERATE=1 cargo test -p memfit-protocol", path.display());
}

fn schema<T: schemars::JsonSchema>() -> Value {
    let settings = schemars::generate::SchemaSettings::default().with(|it| it.inline_subschemas = true);
    settings.into_generator().into_root_schema_for::<T>().to_value()
}

/// Each field's name, with its own fields.
fn fields(schema: &Value) -> Map<String, Value> {
    let properties = schema["properties"].as_object().into_iter().flatten();
    properties.map(|(name, field)| (name.clone(), fields(field).into())).collect()
}

/// For each kind of a tagged enum, its fields and those that it cannot do without.
fn kinds(schema: &Value) -> Map<String, Value> {
    let describe = |variant: &Value| {
        let mut fields = fields(variant);
        fields.remove("kind");
        let required = variant["required"].as_array().unwrap().iter().filter(|name| *name != "kind");
        let kind = variant["properties"]["kind"]["const"].as_str().unwrap().to_owned();
        (kind, json!({"fields": fields, "required": required.collect::<Vec<_>>()}))
    };
    schema["oneOf"].as_array().unwrap().iter().map(describe).collect()
}

/// The names of a plain enum's variants. Those with a comment are listed apart.
fn variants(schema: &Value) -> Vec<Value> {
    let groups = schema["oneOf"].as_array().unwrap().iter();
    groups
        .flat_map(|it| it["enum"].as_array().cloned().unwrap_or_else(|| vec![it["const"].clone()]))
        .collect()
}

#[test]
fn the_description_for_the_probes_test_is_current() {
    let values = |tables: &[&[(&str, &'static str)]]| -> Vec<&str> {
        tables.concat().into_iter().map(|(_, value)| value).collect()
    };
    let numbers = |table: &[(&'static str, u64)]| table.iter().copied().collect::<BTreeMap<_, _>>();
    let tags = Tag::ALL.map(|tag| {
        let name = format!("{tag:?}").replace("BuildsGraph", "Builds_Graph").to_uppercase();
        (name, (tag as u64) << recording::TAG_SHIFT)
    });
    let probes = ROWS.iter().filter(|row| row.section == "The probe");
    let description = json!({
        "settings": fields(&schema::<Settings>()),
        "change": fields(&schema::<crate::Change>()),
        "changes": variants(&schema::<ChangeKind>()),
        "records": kinds(&schema::<Record>()),
        "orders": kinds(&schema::<Order>()),
        "hub": {"request": fields(&schema::<hub::Request>()), "replies": kinds(&schema::<hub::Reply>())},
        "caveats": probes.map(|row| (row.code, row.details)).collect::<BTreeMap<_, _>>(),
        "files": values(&[file::OF_THE_PROBE, pool::FILES_OF_THE_PROBE]),
        "variables": values(&[variable::OF_THE_PROBE]),
        "words": values(&[variable::ROLES, recording::PARTS]),
        "layouts": {
            "requests": numbers(file::request::ALL),
            "marks": numbers(recording::mark::ALL),
            "tags": BTreeMap::from(tags),
            "events": numbers(recording::action::ALL),
            "devices": numbers(recording::DEVICES),
            "activities": numbers(recording::activity::ALL),
            "pool events": numbers(pool::EVENTS),
            "pool bounds": numbers(pool::BOUNDS),
        },
    });
    assert_current("protocol.json", &format!("{description:#}\n"));
}

const INTRODUCTION: &str = "\
# Caveats

An answer lists what it could not see: in JSON as `caveats`, each with a `code`, a `message` and a `severity`. A code
keeps its meaning, and its words may change. `{name}` below stands for a detail of the run.

| Severity | Meaning | [The verdict](fit.md#the-verdict) |
|---|---|---|
| fatal | A real run is known to fail | `cannot-run` |
| unseen | Part of the run or of its memory went unseen | Provisional |
| estimate | A figure rests on an estimate | Stands |
| note | For information | Stands |

This page is generated from `crates/memfit-protocol/src/caveat/rows.rs` by
`MEMFIT_REGENERATE=1 cargo test -p memfit-protocol`.
";

#[test]
fn the_manuals_page_is_current() {
    let mut page = INTRODUCTION.to_owned();
    for rows in ROWS.chunk_by(|one, next| one.section == next.section) {
        write!(page, "\n## {}\n\n| Code | Severity | Message |\n|---|---|---|\n", rows[0].section).unwrap();
        for row in rows {
            let severity = format!("{:?}", row.severity).to_lowercase();
            writeln!(page, "| `{}` | {severity} | {} |", row.code, row.words).unwrap();
        }
    }
    assert_current("../../docs/caveats.md", &page);
}

#[test]
fn a_saved_caveat_has_its_own_severity_or_else_its_codes() {
    let read = |saved: Value| serde_json::from_value::<Caveat>(saved).unwrap().severity;
    assert_eq!(read(json!({"code": "no-kernels", "message": ""})), Severity::Fatal);
    assert_eq!(read(json!({"code": "no-evaluation", "message": "", "severity": "note"})), Severity::Note);
    assert_eq!(read(json!({"code": "of-a-later-version", "message": ""})), Severity::Unseen);
    assert_eq!(read(json!({"code": "no-card", "message": "", "severity": "later"})), Severity::Unseen);
}

#[test]
fn the_probes_details_fill_the_holes_and_stay_text() {
    let details =
        |pairs: &[(&str, &str)]| pairs.iter().map(|&(name, text)| (name.into(), text.into())).collect();
    let caveat = caveat::from_details("memory-grows", &details(&[("unit", "step"), ("rate", "{unit}")]));
    assert!(caveat.unwrap().message.starts_with("Memory grew by {unit} with each step,"));
    assert_eq!(caveat::from_details("memory-grows", &details(&[("unit", "step")])), None);
    assert_eq!(caveat::from_details("two-pools", &details(&[("unit", "step")])), None);
    assert_eq!(caveat::from_details("unheard-of", &details(&[])), None);
}

#[test]
fn merging_keeps_the_first_of_a_code_and_each_skipped_hook() {
    let hook = |library| caveat::hook_skipped(library, "1.0", "ends passes", "KeyError");
    let all = [caveat::max_reached(8), hook("one"), caveat::max_reached(9), hook("two"), hook("one")];
    assert_eq!(merge(all), [caveat::max_reached(8), hook("one"), hook("two")]);
}

#[test]
fn unknown_kinds_and_fields_are_refused() {
    let parse = |record: Value| serde_json::from_value::<Record>(record);
    for mut record in [
        json!({"kind": "seen-enough"}),
        json!({"kind": "cut", "loader": "training"}),
        json!({"kind": "rank", "rank": 1, "device": 1}),
        json!({"kind": "out-of-memory"}),
    ] {
        parse(record.clone()).unwrap();
        record["extra"] = 1.into();
        assert!(parse(record).unwrap_err().to_string().contains("extra"));
    }
    assert!(parse(json!({"kind": "unheard-of"})).is_err());
}
