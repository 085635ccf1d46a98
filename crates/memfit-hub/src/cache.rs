//! Answers of the Hub, kept between commands. An entry is a digest of the rest, a line of JSON and then bytes.

use std::fmt::Write as _;
use std::fs;
use std::io::{self, Write};
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use ring::digest::{self, SHA256, SHA256_OUTPUT_LEN};
use serde::Serialize;
use serde::de::DeserializeOwned;

/// Changes with the entries' form, and with what a hollow file holds.
const VERSION: &str = "2";

/// `None` for a user who has no home.
pub struct Cache(pub Option<PathBuf>);

pub struct Entry<T> {
    pub label: T,
    pub bytes: Vec<u8>,
    pub age: Duration,
}

/// A file's name that stands for these words.
pub fn key(words: &[&str]) -> String {
    let digest = digest::digest(&SHA256, format!("{VERSION}{words:?}").as_bytes());
    digest.as_ref().iter().fold(String::new(), |mut name, byte| {
        let _ = write!(name, "{byte:02x}");
        name
    })
}

impl Cache {
    /// A damaged entry counts as none.
    pub fn get<T: DeserializeOwned>(&self, key: &str) -> Option<Entry<T>> {
        let path = self.0.as_ref()?.join(key);
        let saved = fs::read(&path).ok()?;
        let (sealed, rest) = saved.split_at_checked(SHA256_OUTPUT_LEN)?;
        let (line, bytes) = rest.split_at(rest.iter().position(|byte| *byte == b'\n')? + 1);
        let label =
            serde_json::from_slice(line).ok().filter(|_| sealed == seal(key, line, bytes).as_ref())?;
        let age = path.metadata().ok()?.modified().ok()?.elapsed().unwrap_or_default();
        Some(Entry { label, bytes: bytes.to_vec(), age })
    }

    /// What cannot be kept is only fetched again.
    pub fn put(&self, key: &str, label: &impl Serialize, bytes: &[u8]) {
        let _ = self.0.as_ref().map(|folder| write(folder, key, label, bytes));
    }
}

fn seal(key: &str, line: &[u8], bytes: &[u8]) -> digest::Digest {
    let mut digest = digest::Context::new(&SHA256);
    for part in [key.as_bytes(), line, bytes] {
        digest.update(part);
    }
    digest.finish()
}

fn write(folder: &Path, key: &str, label: &impl Serialize, bytes: &[u8]) -> io::Result<()> {
    fs::DirBuilder::new().recursive(true).mode(0o700).create(folder)?;
    let mut file = tempfile::NamedTempFile::new_in(folder)?;
    let line = serde_json::to_string(label)? + "\n";
    [seal(key, line.as_bytes(), bytes).as_ref(), line.as_bytes(), bytes]
        .iter()
        .try_for_each(|part| file.write_all(part))?;
    file.persist(folder.join(key)).map(drop).map_err(|failure| failure.error)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_entry_that_was_cut_changed_or_renamed_is_none() {
        let folder = tempfile::tempdir().unwrap();
        let cache = Cache(Some(folder.path().to_owned()));
        cache.put("a", &7, b"one\ntwo");
        assert_eq!(cache.get::<u32>("a").map(|it| (it.label, it.bytes)), Some((7, b"one\ntwo".to_vec())));
        let saved = fs::read(folder.path().join("a")).unwrap();
        for length in 0..saved.len() {
            fs::write(folder.path().join("a"), &saved[..length]).unwrap();
            assert!(cache.get::<u32>("a").is_none());
            let mut changed = saved.clone();
            changed[length] ^= 1;
            fs::write(folder.path().join("a"), changed).unwrap();
            assert!(cache.get::<u32>("a").is_none());
        }
        fs::write(folder.path().join("b"), saved).unwrap();
        assert!(cache.get::<u32>("b").is_none());
    }
}
