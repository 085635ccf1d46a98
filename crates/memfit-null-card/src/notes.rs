//! What the null GPU has to tell, as lines of tab-separated fields that any process may append.

use std::fs::{self, OpenOptions};
use std::io::{self, Write};
use std::path::Path;

use memfit_protocol::{Caveat, caveat};

use crate::{Observations, RefusedLaunch};

pub(crate) const MISSING: &str = "missing";
pub(crate) const GUESS: &str = "guess";
pub(crate) const WORKSPACES: &str = "workspaces";
pub(crate) const LAUNCH: &str = "launch";

pub(crate) fn append(path: &Path, fields: &[&str]) -> io::Result<()> {
    let fields: Vec<String> = fields.iter().map(|field| field.replace(['\t', '\n'], " ")).collect();
    // One write, so that lines from several processes do not mix.
    OpenOptions::new().append(true).open(path)?.write_all((fields.join("\t") + "\n").as_bytes())
}

/// Adds each function and each kind of guess once, in the order first seen.
pub(crate) fn read_into(path: &Path, seen: &mut Observations) -> io::Result<()> {
    for line in String::from_utf8_lossy(&fs::read(path)?).lines() {
        match line.split('\t').collect::<Vec<_>>()[..] {
            [MISSING, name] if !seen.missing_functions.iter().any(|known| known == name) => {
                seen.missing_functions.push(name.to_owned());
            }
            [GUESS, code, message] => {
                seen.guesses.push(Caveat::of_code(code, message));
            }
            [WORKSPACES, sizes] => seen.workspaces.extend(sizes.split(' ').flat_map(str::parse::<u64>)),
            [LAUNCH, what, asked, most] if seen.refused_launch.is_none() => {
                let figures = asked.parse().ok().zip(most.parse().ok());
                seen.refused_launch =
                    figures.map(|(asked, most)| RefusedLaunch { what: what.into(), asked, most });
            }
            _ => {}
        }
    }
    seen.guesses = caveat::merge(seen.guesses.drain(..));
    Ok(())
}
