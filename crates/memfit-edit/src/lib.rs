//! `--set`: changes one value of a file's contents, and leaves the rest as it was saved.
//!
//! Each format's parser only lists the [`Place`]s of its values. Choosing one and writing to it is the same for all.

mod choice;
mod inherit;
mod json;
mod listing;
mod notebook;
mod python;
mod toml;
mod value;
mod yaml;

use std::borrow::Cow;
use std::fs::File;
use std::io::{self, Read};
use std::ops::Range;
use std::path::Path;

use encoding_rs::{Encoding, UTF_8, UTF_16BE};

pub use inherit::holders;
use listing::Listing;

/// The words follow the file's name.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("cannot be read ({0}); check its path")]
    Unreadable(#[from] io::Error),
    #[error("is of no kind that --set knows; it takes .yaml, .yml, .json, .toml, .py and .ipynb")]
    UnknownFormat,
    #[error("is past memfit's limit of {0}; use a smaller file, or pass the value as an argument")]
    PastLimit(String),
    #[error("is past memfit's limit of {0} for a notebook; clear its outputs, or export it as a script")]
    LargeNotebook(String),
    #[error("is not valid {format} ({reason}); correct it first")]
    Invalid { format: &'static str, reason: String },
    #[error("is not a notebook ({0}); save it again from Jupyter")]
    NoNotebook(String),
    #[error("has no value `{key}`; {}", if candidates.is_empty() { "it has none at all".to_owned() } else { format!("give one of {}", candidates.join(", ")) })]
    Missing { key: String, candidates: Vec<String> },
    #[error("has `{key}` more than once; give one of {}", candidates.join(", "))]
    Ambiguous { key: String, candidates: Vec<String> },
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Format {
    Yaml,
    Json,
    Toml,
    Python,
    Notebook,
}

impl Format {
    fn of(name: &Path) -> Result<Self, Error> {
        match name.extension().unwrap_or_default().to_string_lossy().to_lowercase().as_str() {
            "yaml" | "yml" => Ok(Self::Yaml),
            "json" => Ok(Self::Json),
            "toml" => Ok(Self::Toml),
            "py" => Ok(Self::Python),
            "ipynb" => Ok(Self::Notebook),
            _ => Err(Error::UnknownFormat),
        }
    }

    /// A notebook has them by cell.
    fn places(self, text: &str) -> Result<Vec<Place>, Error> {
        let mut listing = Listing::default();
        match self {
            Self::Yaml => yaml::list(text, &mut listing),
            Self::Json => json::list(text, &mut listing),
            Self::Toml => toml::list(text, &mut listing),
            Self::Python => python::list(text, &mut listing),
            Self::Notebook => Ok(()),
        }?;
        number_lines(&mut listing.places, text);
        Ok(listing.places)
    }

    /// The parsers of TOML and Python hold a whole tree, which takes some hundred times the file.
    fn most_mib(self) -> u64 {
        match self {
            Self::Json | Self::Notebook => 100,
            Self::Yaml => 8,
            Self::Toml | Self::Python => 1,
        }
    }

    fn check_size(self, bytes: u64) -> Result<(), Error> {
        let past = if self == Self::Notebook { Error::LargeNotebook } else { Error::PastLimit };
        if bytes > self.most_mib() << 20 { Err(past(format!("{} MiB", self.most_mib()))) } else { Ok(()) }
    }
}

/// Where a value stands.
#[derive(Clone, Debug, Default)]
struct Place {
    path: Vec<String>,
    /// In bytes. What is there is replaced by the new value between the two texts of `around`.
    range: Range<usize>,
    around: (String, String),
    /// What it holds, if that is quoted text.
    text: Option<String>,
    /// A YAML tag says that it is a float, whatever it looks like.
    is_float: bool,
    /// How it may be named by the end of its path alone. Assignments come before arguments.
    shorthand: Option<Shorthand>,
    cell: Option<usize>,
    line: usize,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Shorthand {
    Assignment,
    Argument,
}

/// The contents of a file of one of the formats. One that is too large is refused unread.
pub fn read(path: &Path) -> Result<Vec<u8>, Error> {
    let (file, mut saved) = (File::open(path)?, Vec::new());
    let (format, bytes) = (Format::of(path)?, file.metadata()?.len());
    format.check_size(bytes)?;
    saved.reserve_exact(bytes as usize);
    file.take((format.most_mib() << 20) + 1).read_to_end(&mut saved)?;
    format.check_size(saved.len() as u64).map(|()| saved)
}

/// The sources of a notebook's code cells.
pub fn code_cells(saved: &[u8]) -> Result<Vec<String>, Error> {
    let cells = notebook::code_cells(&as_text(&Decoded::of(saved).bytes))?;
    Ok(cells.into_iter().map(|cell| cell.code).collect())
}

/// `name` gives the format. `value` is written as a number, a truth value or text, and never as code.
pub fn set(name: &Path, saved: &[u8], key: &str, value: &str) -> Result<Vec<u8>, Error> {
    let format = Format::of(name)?;
    let Decoded { encoding, mark, bytes } = Decoded::of(saved);
    let text = as_text(&bytes);
    let (range, new) = if format == Format::Notebook {
        notebook::change(&text, key, value)?
    } else {
        let place = choice::choose(format.places(&text)?, key)?;
        (place.range.clone(), spelt(&text, &place, value, format))
    };
    drop(text);
    let parts = [&bytes[..range.start], new.as_bytes(), &bytes[range.end..]];
    if encoding == UTF_8 {
        return Ok([mark, parts[0], parts[1], parts[2]].concat());
    }
    let unit = if encoding == UTF_16BE { u16::to_be_bytes } else { u16::to_le_bytes };
    let mut edited = mark.to_vec();
    for part in parts {
        edited.extend(String::from_utf8_lossy(part).encode_utf16().flat_map(unit));
    }
    Ok(edited)
}

/// A file's contents as UTF-8, and what it takes to save them as they were.
struct Decoded<'a> {
    encoding: &'static Encoding,
    mark: &'a [u8],
    bytes: Cow<'a, [u8]>,
}

impl<'a> Decoded<'a> {
    fn of(saved: &'a [u8]) -> Self {
        let (encoding, mark) = Encoding::for_bom(saved).unwrap_or((UTF_8, 0));
        let (mark, body) = saved.split_at(mark);
        let bytes = if encoding == UTF_8 {
            body.into()
        } else {
            encoding.decode(saved).0.into_owned().into_bytes().into()
        };
        Self { encoding, mark, bytes }
    }
}

/// A stray byte, as in a Latin-1 comment, keeps its place.
fn as_text(bytes: &[u8]) -> Cow<'_, str> {
    let parts = bytes.utf8_chunks().flat_map(|chunk| [chunk.valid(), &"????"[..chunk.invalid().len()]]);
    str::from_utf8(bytes).map_or_else(|_| parts.collect(), Cow::Borrowed)
}

fn number_lines(places: &mut [Place], text: &str) {
    places.sort_by_key(|place| place.range.start);
    let (mut line, mut counted) = (1, 0);
    for place in places {
        line += text[counted..place.range.start].matches('\n').count();
        (place.line, counted) = (line, place.range.start);
    }
}

/// What goes in the place's range.
fn spelt(text: &str, place: &Place, value: &str, format: Format) -> String {
    let (before, after) = &place.around;
    let literal = value::literal(value, place, format);
    // Later lines keep their numbers, which findings name.
    let lines = if format == Format::Python { text[place.range.clone()].matches('\n').count() } else { 0 };
    if lines > 0 { format!("({literal}{})", "\n".repeat(lines)) } else { format!("{before}{literal}{after}") }
}
