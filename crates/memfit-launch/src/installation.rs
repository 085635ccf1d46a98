//! Finds the libraries and the probe that were installed with this program.

use std::path::{Path, PathBuf};

use crate::Error;

pub struct Installation {
    /// The folder of this program, where the libraries lie too.
    pub libraries: PathBuf,
    pub probe: PathBuf,
}

impl Installation {
    pub fn locate() -> Result<Self, Error> {
        let program = std::env::current_exe()?;
        let libraries = program.parent().unwrap_or(Path::new("/")).to_owned();
        let in_package = libraries.join("../_probe");
        let in_checkout = libraries.join("../../python/memfit/_probe");
        let probe = in_package.canonicalize().or_else(|_| in_checkout.canonicalize());
        Ok(Self { probe: probe.map_err(|_| Error::Incomplete(in_package))?, libraries })
    }

    pub fn library(&self, file: &str) -> Result<PathBuf, Error> {
        let path = self.libraries.join(file);
        if path.is_file() { Ok(path) } else { Err(Error::Incomplete(path)) }
    }
}
