//! A Jupyter notebook, whose code cells are counted from 1.

use std::ops::Range;

use serde::Deserialize;
use serde_json::value::RawValue;

use crate::listing::{Listing, MOST_LEVELS};
use crate::{Error, Format, choice, json, number_lines, python, spelt};

const MOST_CELLS: usize = 10_000;
const MOST_CODE_MIB: usize = 16;

/// Outputs, which are most of a file, are passed over.
#[derive(Deserialize)]
struct Notebook<'a> {
    #[serde(borrow)]
    cells: Vec<SavedCell<'a>>,
}

#[derive(Deserialize)]
struct SavedCell<'a> {
    cell_type: Kind,
    #[serde(borrow)]
    source: &'a RawValue,
}

#[derive(Deserialize, PartialEq)]
#[serde(rename_all = "lowercase")]
enum Kind {
    Code,
    #[serde(other)]
    Other,
}

pub struct Cell {
    pub code: String,
    /// Of its source in the file.
    range: Range<usize>,
}

pub fn code_cells(text: &str) -> Result<Vec<Cell>, Error> {
    let scanned = json::scan(text);
    if scanned.levels > MOST_LEVELS {
        return Err(Error::LargeNotebook(format!("{MOST_LEVELS} levels of nesting")));
    }
    let invalid = |error: serde_json::Error| Error::NoNotebook(error.to_string());
    let Notebook { cells } = serde_json::from_str(&scanned.text).map_err(invalid)?;
    let sources = cells.iter().filter(|cell| cell.cell_type == Kind::Code).map(|cell| cell.source.get());
    if cells.len() > MOST_CELLS || sources.clone().map(str::len).sum::<usize>() > MOST_CODE_MIB << 20 {
        return Err(Error::LargeNotebook(format!("10,000 cells and {MOST_CODE_MIB} MiB of code")));
    }
    let cell = |source: &str| {
        let lines = || serde_json::from_str::<Vec<String>>(source).map(|lines| lines.concat());
        let start = source.as_ptr().addr() - scanned.text.as_ptr().addr();
        let code = serde_json::from_str(source).or_else(|_| lines()).map_err(invalid)?;
        Ok(Cell { code, range: start..start + source.len() })
    };
    sources.map(cell).collect()
}

/// The range of the file to replace, and what goes there.
pub fn change(text: &str, key: &str, value: &str) -> Result<(Range<usize>, String), Error> {
    let (mut cells, mut listing) = (code_cells(text)?, Listing::default());
    Format::Python.check_size(cells.iter().map(|cell| cell.code.len() as u64).sum())?;
    for (number, cell) in (1..).zip(&cells) {
        let (first, code) = (listing.places.len(), without_magics(&cell.code));
        python::list(&code, &mut listing)?;
        number_lines(&mut listing.places[first..], &code);
        listing.places[first..].iter_mut().for_each(|place| place.cell = Some(number));
    }
    let place = choice::choose(listing.places, key)?;
    let Cell { mut code, range } = cells.swap_remove(place.cell.unwrap_or(1) - 1);
    code.replace_range(place.range.clone(), &spelt(&code, &place, value, Format::Python));
    Ok((range, serde_json::Value::from(code).to_string()))
}

/// They become comments of the same length.
fn without_magics(code: &str) -> String {
    let hide = |line: &str| {
        let is_magic = line.trim_start().starts_with(['%', '!']);
        if is_magic { line.replacen(['%', '!'], "#", 1) } else { line.to_owned() }
    };
    code.split_inclusive('\n').map(hide).collect()
}
