//! The user's command and edits, and the placeholders in them.

use std::collections::BTreeMap;
use std::ffi::{OsStr, OsString};
use std::fs::File;
use std::io::Read;
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::{Path, PathBuf};

use crate::Error;
use crate::edit::Edit;

/// What stands in the place of each `{name}`.
pub type Values = BTreeMap<String, String>;

/// The probe's own module, which every Python of a job can import.
const NOTEBOOK_RUNNER: [&str; 3] = ["python", "-m", "_memfit_probe.notebook"];

#[derive(Clone, Debug)]
pub struct JobCommand {
    words: Vec<OsString>,
    edits: Vec<Edit>,
    /// The name of the size that a search looks for.
    pub searched: String,
    pub(crate) variant: Values,
}

/// The runs of a session all have the same edits.
impl PartialEq for JobCommand {
    fn eq(&self, other: &Self) -> bool {
        (&self.words, &self.variant) == (&other.words, &other.variant)
    }
}

impl JobCommand {
    /// `None` if there are no words.
    pub fn new(mut words: Vec<OsString>, edits: Vec<Edit>, searched: String) -> Option<Self> {
        if Path::new(words.first()?).extension().is_some_and(|ending| ending.eq_ignore_ascii_case("ipynb")) {
            words.splice(..0, NOTEBOOK_RUNNER.map(OsString::from));
        }
        let spelt: Vec<_> = words.iter().map(|word| word.to_string_lossy().into_owned()).collect();
        let edits = edits.into_iter().flat_map(|edit| edit.where_defined(&spelt)).collect();
        Some(Self { words, edits, searched, variant: Values::new() })
    }

    pub fn placeholders(&self) -> usize {
        self.uses(&self.searched)
    }

    /// How often `{name}` occurs.
    pub fn uses(&self, name: &str) -> usize {
        self.uses_in_words(name)
            + self.edits.iter().map(|edit| count(edit.value.as_ref(), name)).sum::<usize>()
    }

    pub(crate) fn uses_in_words(&self, name: &str) -> usize {
        self.words.iter().map(|word| count(word, name)).sum()
    }

    /// With those values written in for good.
    #[must_use]
    pub fn with(&self, values: &Values) -> Self {
        let edit = |edit: &Edit| Edit {
            value: fill(edit.value.as_ref(), values).to_string_lossy().into(),
            ..edit.clone()
        };
        Self { words: self.words(values), edits: self.edits.iter().map(edit).collect(), ..self.clone() }
    }

    pub(crate) fn under(&self, mut wrapper: Vec<OsString>) -> Self {
        wrapper.extend_from_slice(&self.words);
        Self { words: wrapper, ..self.clone() }
    }

    pub(crate) fn values(&self, size: Option<u64>) -> Values {
        self.variant
            .clone()
            .into_iter()
            .chain(size.map(|size| (self.searched.clone(), size.to_string())))
            .collect()
    }

    /// Other braces stay as they were typed.
    pub(crate) fn words(&self, values: &Values) -> Vec<OsString> {
        self.words.iter().map(|word| fill(word, values)).collect()
    }

    /// The contents that each edited file is to have.
    pub fn edited_files(&self, values: &Values) -> Result<BTreeMap<PathBuf, Vec<u8>>, Error> {
        crate::edit::apply(&self.with(values).edits)
    }

    /// The notebook that is the job, if one is.
    pub(crate) fn notebook(&self, values: &Values) -> Option<PathBuf> {
        let runner = self.words.iter().position(|word| word == NOTEBOOK_RUNNER[2])?;
        let name = fill(self.words.get(runner + 1)?, values);
        // A warm parent has no values yet, and runs no cell.
        self.variant.keys().all(|key| count(&name, key) == 0).then(|| name.into())
    }

    pub(crate) fn has_edits(&self) -> bool {
        !self.edits.is_empty()
    }

    /// Whether the program is Python or a Python script, with no shell to act on the values first, and no edit is
    /// to a library that a warm parent would have imported.
    pub(crate) fn can_be_forked(&self) -> bool {
        let program = Path::new(&self.words[0]);
        (is_python(program) || shebang(program).is_some_and(|line| line.split_whitespace().any(is_python)))
            && !self.edits.iter().any(Edit::is_to_a_library)
    }
}

fn count(word: &OsStr, name: &str) -> usize {
    word.to_string_lossy().matches(&format!("{{{name}}}")).count()
}

/// Works on bytes, since an argument need not be UTF-8.
fn fill(word: &OsStr, values: &Values) -> OsString {
    let (mut rest, mut filled) = (word.as_bytes(), Vec::new());
    while let Some((first, others)) = rest.split_first() {
        let mut named = values.iter().filter(|_| *first == b'{');
        if let Some((after, value)) = named.find_map(|(name, value)| {
            Some((others.strip_prefix(name.as_bytes())?.strip_prefix(b"}")?, value))
        }) {
            filled.extend(value.bytes());
            rest = after;
        } else {
            filled.push(*first);
            rest = others;
        }
    }
    OsString::from_vec(filled)
}

fn is_python(program: impl AsRef<Path>) -> bool {
    let name = program.as_ref().file_name().and_then(OsStr::to_str);
    name.and_then(|name| name.strip_prefix("python"))
        .is_some_and(|version| version.chars().all(|c| c.is_ascii_digit() || c == '.'))
}

fn shebang(program: &Path) -> Option<String> {
    let path: PathBuf = if program.components().count() > 1 {
        program.to_owned()
    } else {
        let folders = std::env::var_os("PATH")?;
        std::env::split_paths(&folders).map(|folder| folder.join(program)).find(|path| path.is_file())?
    };
    let mut start = Vec::new();
    File::open(path).ok()?.take(256).read_to_end(&mut start).ok()?;
    Some(String::from_utf8_lossy(&start).strip_prefix("#!")?.lines().next()?.to_owned())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn command(words: Vec<OsString>) -> JobCommand {
        JobCommand::new(words, Vec::new(), "batch".to_owned()).unwrap()
    }

    #[test]
    fn values_replace_their_placeholders_and_nothing_else() {
        let odd = OsString::from_vec(b"\xff{batch}x{batch}{batch".to_vec());
        let mut job = command(vec!["python3.11".into(), "{{mode}}={batch} {other}".into(), odd]);
        job.variant.insert("mode".to_owned(), "{batch}".to_owned());
        assert_eq!(job.placeholders(), 3);
        let words = job.words(&job.values(Some(12)));
        assert_eq!(
            (words[1].as_bytes(), words[2].as_bytes()),
            (&b"{{batch}}=12 {other}"[..], &b"\xff12x12{batch"[..])
        );
        assert!(job.can_be_forked());
        assert!(!command(vec!["sh".into(), "python".into()]).can_be_forked());
    }
}
