//! Keeps answers between commands. They depend on nothing but the question, the library and this program.

use std::fs;
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher, Hash};
use std::path::{Path, PathBuf};

/// The file of one answer. It begins with a digest, so a damaged or half-written one counts as missing.
pub struct Kept(PathBuf);

fn digest(value: impl Hash) -> String {
    format!("{:016x}", BuildHasherDefault::<DefaultHasher>::default().hash_one(value))
}

impl Kept {
    pub fn new(folder: &Path, library: &Path, question: &str) -> Option<Self> {
        let version =
            |path: &Path| fs::metadata(path).and_then(|file| Ok((file.len(), file.modified()?))).ok();
        Some(Self(folder.join(digest((version(library)?, version(Path::new("/proc/self/exe"))?, question)))))
    }

    pub fn read(&self) -> Option<String> {
        let saved = fs::read_to_string(&self.0).ok()?;
        let (seal, answer) = saved.split_once(' ')?;
        (seal == digest((self.0.file_name(), answer))).then(|| answer.to_owned())
    }

    /// What cannot be kept is only asked again.
    pub fn write(&self, answer: &str) {
        let _ = self.0.parent().map(fs::create_dir_all);
        let _ = fs::write(&self.0, format!("{} {answer}", digest((self.0.file_name(), answer))));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_answer_is_kept_until_it_is_damaged_or_the_library_changes() {
        let folder = tempfile::tempdir().unwrap();
        let library = folder.path().join("libcudnn.so.9");
        fs::write(&library, "old").unwrap();
        let kept = |question| Kept::new(&folder.path().join("kept"), &library, question).unwrap();
        kept("one").write("1024");
        assert_eq!((kept("one").read().as_deref(), kept("two").read()), (Some("1024"), None));
        fs::write(kept("one").0, fs::read_to_string(kept("one").0).unwrap().replace(" 1024", " 102"))
            .unwrap();
        assert_eq!(kept("one").read(), None);
        kept("one").write("1024");
        fs::write(&library, "newer").unwrap();
        assert_eq!(kept("one").read(), None);
    }
}
