//! The places of a file's values, gathered within limits. A small file can name a great many, through aliases or
//! nesting, so they are counted as they come.

use std::fmt::Display;

use crate::{Error, Place};

pub const MOST_VALUES: usize = 250_000;
pub const MOST_LEVELS: usize = 100;
const MOST_KEY_MIB: usize = 64;
/// What keeping one part of a key costs, beside its letters.
const PART_BYTES: usize = 56;

#[derive(Default)]
pub struct Listing {
    pub places: Vec<Place>,
    keys: usize,
    key_bytes: usize,
}

pub fn check_values(count: usize) -> Result<(), Error> {
    if count > MOST_VALUES { Err(Error::PastLimit("250,000 values".to_owned())) } else { Ok(()) }
}

pub fn check_levels(levels: usize) -> Result<(), Error> {
    if levels > MOST_LEVELS {
        Err(Error::PastLimit(format!("{MOST_LEVELS} levels of nesting")))
    } else {
        Ok(())
    }
}

impl Listing {
    /// The path of something inside `path`.
    pub fn within(&mut self, path: &[String], name: impl Display) -> Result<Vec<String>, Error> {
        let path: Vec<String> = path.iter().cloned().chain([name.to_string()]).collect();
        self.keys += 1;
        check_values(self.keys)?;
        check_levels(path.len())?;
        self.charge(path.iter().map(|part| part.len() + PART_BYTES).sum()).map(|()| path)
    }

    pub fn add(&mut self, place: Place) -> Result<(), Error> {
        self.charge(place.around.0.len() + place.around.1.len())?;
        // Only a short text can be a number.
        let place = Place { text: place.text.filter(|text| text.len() < 64), ..place };
        self.places.push(place);
        Ok(())
    }

    fn charge(&mut self, bytes: usize) -> Result<(), Error> {
        self.key_bytes += bytes;
        if self.key_bytes > MOST_KEY_MIB << 20 {
            return Err(Error::PastLimit(format!("{MOST_KEY_MIB} MiB for all its keys written out")));
        }
        Ok(())
    }
}
