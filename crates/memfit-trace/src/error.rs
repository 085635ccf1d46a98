//! The ways in which a file can fail to be a trace, and the limits that readers enforce.

use std::io;

/// Far above any real file: ten million events take about 1 GiB.
pub(crate) const MOST_BYTES: u64 = 16 << 30;
pub(crate) const MOST_TEXT_BYTES: u64 = 1 << 30;
pub(crate) const MOST_EVENTS: usize = 100_000_000;
pub(crate) const MOST_DEVICES: usize = 1024;

/// Each message reads on from the file's name.
#[derive(Debug, thiserror::Error)]
pub enum ReadError {
    #[error("is empty; if a job was to write it, check that the job got that far")]
    Empty,
    #[error("is a directory; name a file in it")]
    Directory,
    #[error("is truncated: it ends before its data does; copy it again, or record it again")]
    Truncated,
    #[error("is damaged: {0}; copy it again, or record it again")]
    Damaged(String),
    #[error("is {0}, not a memory snapshot, a saved trace or an error log; {1}")]
    Foreign(String, &'static str),
    #[error("is past memfit's limit of {0}; record a shorter run")]
    TooLarge(&'static str),
    #[error("is a trace of format {0}, which a newer memfit wrote; upgrade memfit to read it")]
    Newer(u32),
    #[error("cannot be read: {0}")]
    Io(io::Error),
}

impl ReadError {
    /// For JSON.
    pub fn code(&self) -> &'static str {
        match self {
            Self::Empty => "empty-file",
            Self::Truncated => "truncated-file",
            Self::Damaged(_) => "damaged-file",
            Self::Directory | Self::Foreign(..) => "foreign-file",
            Self::TooLarge(_) => "file-too-large",
            Self::Newer(_) => "newer-trace",
            Self::Io(_) => "unreadable-file",
        }
    }

    pub(crate) fn damaged(what: impl Into<String>) -> Self {
        Self::Damaged(what.into())
    }

    pub(crate) fn foreign(what: impl Into<String>) -> Self {
        Self::Foreign(what.into(), "to explain a job, give its command: memfit explain -- python train.py")
    }
}

impl From<io::Error> for ReadError {
    fn from(error: io::Error) -> Self {
        match error.downcast::<Self>() {
            Ok(own) => own,
            Err(error) => match error.kind() {
                io::ErrorKind::UnexpectedEof => Self::Truncated,
                io::ErrorKind::IsADirectory => Self::Directory,
                io::ErrorKind::InvalidInput | io::ErrorKind::InvalidData => Self::damaged(error.to_string()),
                _ => Self::Io(error),
            },
        }
    }
}
