//! YAML. As when the user edits it, a new value for an anchor reaches its aliases, and one for an alias or an
//! inherited key stands in that place alone.

use std::collections::{HashMap, HashSet};
use std::io::{Chain, Read};
use std::ops::Range;

use libyaml_safer::{Event, EventData, MappingStyle, Parser, ScalarStyle};

use crate::listing::Listing;
use crate::{Error, Place};

const MERGE: &str = "<<";

/// The parser is a port of the one that PyYAML follows, and so takes the files that jobs can read.
pub fn list(text: &str, listing: &mut Listing) -> Result<(), Error> {
    let mut parser = Parser::new();
    parser.set_input(text.as_bytes().chain(&b"\n"[..]));
    let mut reader = Reader { text, parser, anchored: HashMap::new(), listing };
    while let Some(event) = reader.next_before(&EventData::StreamEnd)? {
        reader.read(event, Vec::new())?;
    }
    Ok(())
}

struct Reader<'a> {
    text: &'a str,
    parser: Parser<Chain<&'a [u8], &'a [u8]>>,
    /// The keys of single values in each mapping that has an anchor.
    anchored: HashMap<String, Vec<String>>,
    listing: &'a mut Listing,
}

impl Reader<'_> {
    fn next_before(&mut self, end: &EventData) -> Result<Option<Event>, Error> {
        let event = self.parser.parse().map_err(|error| {
            let line =
                error.problem_mark().map_or(String::new(), |mark| format!(" on line {}", mark.line + 1));
            Error::Invalid { format: "YAML", reason: format!("{}{line}", error.problem()) }
        })?;
        Ok((event.data != *end).then_some(event))
    }

    fn range(&self, event: &Event) -> Range<usize> {
        let at = |index: u64| self.text.floor_char_boundary(index as usize);
        at(event.start_mark.index)..at(event.end_mark.index)
    }

    fn read(&mut self, event: Event, path: Vec<String>) -> Result<(), Error> {
        let mut place = Place { path, range: self.range(&event), ..Place::default() };
        let spelt = &self.text[place.range.clone()];
        match event.data {
            EventData::Scalar { anchor, tag, value, style, .. } => {
                // Any other tag could make code of the value, and goes with the old one.
                let is = |kind: &str| {
                    tag.as_deref().and_then(|tag| tag.strip_prefix("tag:yaml.org,2002:")) == Some(kind)
                };
                let is_quoted = matches!(style, ScalarStyle::SingleQuoted | ScalarStyle::DoubleQuoted);
                (place.is_float, place.text) =
                    (is("float"), (is("str") || is_quoted && tag.is_none()).then_some(value));
                // A block takes in the line ends that follow it, and a key with no value has no space after it.
                place.range.end = place.range.start + spelt.trim_end().len();
                let space = if spelt.is_empty() { " " } else { "" };
                place.around.0 = anchor.map_or(space.to_owned(), |anchor| format!("&{anchor} "));
                self.listing.add(place)
            }
            EventData::Alias { anchor } => {
                let Some(keys) = self.anchored.get(&anchor) else { return self.listing.add(place) };
                keys.iter().try_for_each(|key| {
                    let before = format!("{{{MERGE}: {spelt}, {}: ", serde_json::Value::from(key.as_str()));
                    let (path, range) = (self.listing.within(&place.path, key)?, place.range.clone());
                    self.listing.add(Place {
                        path,
                        range,
                        around: (before, "}".to_owned()),
                        ..Place::default()
                    })
                })
            }
            EventData::SequenceStart { .. } => {
                for index in 0.. {
                    let Some(item) = self.next_before(&EventData::SequenceEnd)? else { break };
                    let path = self.listing.within(&place.path, index)?;
                    self.read(item, path)?;
                }
                Ok(())
            }
            EventData::MappingStart { anchor, style, .. } => {
                let first = self.listing.places.len();
                self.read_mapping(&place.path, style == MappingStyle::Flow)?;
                if let Some(anchor) = anchor {
                    let direct = self.listing.places[first..]
                        .iter()
                        .filter(|it| it.path.len() == place.path.len() + 1);
                    self.anchored.insert(anchor, direct.filter_map(|it| it.path.last().cloned()).collect());
                }
                Ok(())
            }
            _ => Ok(()),
        }
    }

    /// Lists its own values, and those that it inherits.
    fn read_mapping(&mut self, path: &[String], is_flow: bool) -> Result<(), Error> {
        let (mut own, mut merges) = (HashSet::new(), Vec::new());
        while let Some(key) = self.next_before(&EventData::MappingEnd)? {
            let name =
                if let EventData::Scalar { value, .. } = &key.data { value.clone() } else { "?".to_owned() };
            let (count, at, column) =
                (self.listing.places.len(), self.range(&key).start, key.start_mark.column);
            let inner = self.listing.within(path, &name)?;
            self.read(key, inner.clone())?;
            self.listing.places.truncate(count);
            let Some(value) = self.next_before(&EventData::MappingEnd)? else { break };
            self.read(value, inner)?;
            if name == MERGE {
                let keys: Vec<String> =
                    self.listing.places.drain(count..).filter_map(|mut it| it.path.pop()).collect();
                merges.push((keys, at, column as usize));
            }
            own.insert(name);
        }
        for (keys, at, column) in merges {
            let between = if is_flow { ", ".to_owned() } else { format!("\n{}", " ".repeat(column)) };
            for key in keys.into_iter().filter(|key| own.insert(key.clone())) {
                let around = (format!("{}: ", serde_json::Value::from(key.as_str())), between.clone());
                let path = self.listing.within(path, key)?;
                self.listing.add(Place { path, range: at..at, around, ..Place::default() })?;
            }
        }
        Ok(())
    }
}
