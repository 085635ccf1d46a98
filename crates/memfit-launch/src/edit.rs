//! `--set FILE:KEY=VALUE`: a value that differs in the job's private view of a file.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use crate::Error;

#[derive(Clone, Debug)]
pub struct Edit {
    pub(crate) typed: PathBuf,
    /// Without links, so that the job sees the value under any of the file's names.
    pub(crate) file: PathBuf,
    /// Read once, so that all trials see the same.
    pub(crate) saved: Arc<Result<Vec<u8>, memfit_edit::Error>>,
    pub(crate) key: String,
    pub(crate) value: String,
}

impl Edit {
    /// A file's name may have `:` and `=` too, so each reading is tried.
    pub fn parse(typed: &str) -> Result<Self, String> {
        let readings = typed.match_indices(':').filter_map(|(at, _)| {
            let (key, value) = typed[at + 1..].split_once('=')?;
            // The shell leaves the tilde of `--set=~/a.yaml:...` alone.
            let in_home =
                typed[..at].strip_prefix("~/").zip(std::env::home_dir()).map(|(rest, home)| home.join(rest));
            Some((in_home.unwrap_or_else(|| typed[..at].into()), key.trim(), value))
        });
        let readings: Vec<_> = readings.collect();
        let (path, key, value) = (readings.iter().find(|(path, ..)| path.is_file()).or(readings.first()))
            .ok_or("give FILE:KEY=VALUE, such as config.yaml:train.batch_size={batch}")?;
        let unreadable = |error| format!("{} cannot be read ({error}); check its path", path.display());
        let file = path.canonicalize().map_err(unreadable)?;
        if !file.is_file() {
            return Err(format!("{} is not a plain file; name the one that holds the value", path.display()));
        }
        let saved = memfit_edit::read(path).into();
        Ok(Self { typed: path.clone(), file, saved, key: (*key).to_owned(), value: (*value).to_owned() })
    }

    pub fn file(&self) -> &Path {
        &self.file
    }

    /// The same edit to each file that gives the key its value. One that finds none stays, and is refused later.
    pub(crate) fn where_defined(self, words: &[String]) -> Vec<Self> {
        let holders = memfit_edit::holders(&self.typed, &self.key, words).into_iter();
        let of_holder = |(file, key): (PathBuf, String)| {
            if file == self.typed {
                return self.clone();
            }
            Self { saved: memfit_edit::read(&file).into(), typed: file.clone(), file, key, ..self.clone() }
        };
        let edits: Vec<_> = holders.map(of_holder).collect();
        if edits.is_empty() { vec![self] } else { edits }
    }

    pub(crate) fn is_to_a_library(&self) -> bool {
        self.file.iter().any(|folder| folder == "site-packages" || folder == "dist-packages")
    }
}

pub(crate) fn apply(edits: &[Edit]) -> Result<BTreeMap<PathBuf, Vec<u8>>, Error> {
    let mut files = BTreeMap::new();
    for edit in edits {
        let saved = (*edit.saved).as_ref().map_err(|error| refusal("bad-setting", &edit.typed, error))?;
        let contents = files.get(&edit.file).unwrap_or(saved);
        let edited = memfit_edit::set(&edit.typed, contents, &edit.key, &edit.value);
        files.insert(edit.file.clone(), edited.map_err(|error| refusal("bad-setting", &edit.typed, &error))?);
    }
    Ok(files)
}

/// The code cells of a notebook, which may be one of the `edited` files.
pub(crate) fn code_cells(notebook: &Path, edited: &BTreeMap<PathBuf, Vec<u8>>) -> Result<Vec<String>, Error> {
    let cells = match notebook.canonicalize().ok().and_then(|file| edited.get(&file)) {
        Some(contents) => memfit_edit::code_cells(contents),
        None => memfit_edit::read(notebook).and_then(|saved| memfit_edit::code_cells(&saved)),
    };
    cells.map_err(|error| refusal("bad-notebook", notebook, &error))
}

fn refusal(code: &str, file: &Path, error: &memfit_edit::Error) -> Error {
    Error::Refused { code: code.to_owned(), message: format!("{} {error}", file.display()) }
}
