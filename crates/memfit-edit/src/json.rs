//! JSON, with the comments and trailing commas that some readers take, and the numbers that only Python writes.

use std::borrow::Cow;

use jsonc_parser::ast::Value;
use jsonc_parser::common::Ranged;
use jsonc_parser::{CollectOptions, ParseOptions};

use crate::listing::{Listing, check_levels, check_values};
use crate::{Error, Place};

/// A text in which a parser finds each value where it was, and the extent of its tree.
pub struct Scanned<'a> {
    pub text: Cow<'a, str>,
    pub levels: usize,
    commas: usize,
    containers: usize,
}

/// Hides `NaN` and `Infinity` behind numbers of their length.
pub fn scan(original: &str) -> Scanned<'_> {
    let mut scanned = Scanned { text: original.into(), levels: 0, commas: 0, containers: 0 };
    let (bytes, mut at, mut level) = (original.as_bytes(), 0, 0_usize);
    let past =
        |from: usize, end: &str| original[from..].find(end).map_or(bytes.len(), |it| from + it + end.len());
    while at < bytes.len() {
        let (start, rest) = (at, &bytes[at..]);
        at += 1;
        match rest {
            [b'"', ..] => {
                while let Some(&byte) = bytes.get(at).filter(|byte| **byte != b'"') {
                    at += if byte == b'\\' { 2 } else { 1 };
                }
                at += 1;
            }
            [b'/', b'/', ..] => at = past(at, "\n"),
            [b'/', b'*', ..] => at = past(at + 1, "*/"),
            [b'[' | b'{', ..] => (level, scanned.containers) = (level + 1, scanned.containers + 1),
            [b']' | b'}', ..] => level = level.saturating_sub(1),
            [b',', ..] => scanned.commas += 1,
            [b'N', b'a', b'N', ..] => scanned.text.to_mut().replace_range(start..start + 3, "0.0"),
            [b'I', ..] if rest.starts_with(b"Infinity") => {
                scanned.text.to_mut().replace_range(start..start + 8, "0.000000");
            }
            _ => {}
        }
        scanned.levels = scanned.levels.max(level);
    }
    scanned
}

pub fn list(text: &str, listing: &mut Listing) -> Result<(), Error> {
    let Scanned { text, levels, commas, containers } = scan(text);
    check_levels(levels).and(check_values(commas.max(containers)))?;
    // Those counts then bound the tree.
    let options = ParseOptions { allow_missing_commas: false, ..ParseOptions::default() };
    let parsed = jsonc_parser::parse_to_ast(&text, &CollectOptions::default(), &options)
        .map_err(|error| Error::Invalid { format: "JSON", reason: error.to_string() })?;
    parsed.value.map_or(Ok(()), |value| list_value(&value, Vec::new(), listing))
}

fn list_value(value: &Value, path: Vec<String>, listing: &mut Listing) -> Result<(), Error> {
    match value {
        Value::Object(object) => (object.properties.iter())
            .try_for_each(|it| list_value(&it.value, listing.within(&path, it.name.as_str())?, listing)),
        Value::Array(array) => (array.elements.iter().enumerate())
            .try_for_each(|(index, it)| list_value(it, listing.within(&path, index)?, listing)),
        _ => listing.add(Place {
            path,
            range: value.start()..value.end(),
            text: value.as_string_lit().map(|text| text.value.to_string()),
            ..Place::default()
        }),
    }
}
