//! TOML.

use toml::Spanned;
use toml::de::{DeTable, DeValue};

use crate::listing::Listing;
use crate::{Error, Place};

pub fn list(text: &str, listing: &mut Listing) -> Result<(), Error> {
    let table = DeTable::parse(text).map_err(|error| {
        let line =
            error.span().map_or(0, |span| text.bytes().take(span.start).filter(|it| *it == b'\n').count());
        Error::Invalid { format: "TOML", reason: format!("{} on line {}", error.message(), line + 1) }
    })?;
    list_table(table.get_ref(), &[], listing)
}

fn list_table(table: &DeTable, path: &[String], listing: &mut Listing) -> Result<(), Error> {
    table.iter().try_for_each(|(key, value)| list_value(value, listing.within(path, key.get_ref())?, listing))
}

fn list_value(value: &Spanned<DeValue>, path: Vec<String>, listing: &mut Listing) -> Result<(), Error> {
    match value.get_ref() {
        DeValue::Table(table) => list_table(table, &path, listing),
        DeValue::Array(array) => array
            .iter()
            .enumerate()
            .try_for_each(|(index, it)| list_value(it, listing.within(&path, index)?, listing)),
        other => listing.add(Place {
            path,
            range: value.span(),
            text: other.as_str().map(str::to_owned),
            ..Place::default()
        }),
    }
}
