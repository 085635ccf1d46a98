//! Reads the file to explain, whatever its kind.

use std::fs::File;
use std::io::{ErrorKind, stdin};
use std::path::Path;

use memfit_error_log::{LogError, diagnose};
use memfit_trace::{Input, ReadError};

use super::Subject;
use crate::failure::Failure;

pub const STANDARD_INPUT: &str = "-";

/// For messages and reports.
pub fn name(path: &Path) -> String {
    if path == STANDARD_INPUT { "standard input".to_owned() } else { path.display().to_string() }
}

pub fn read(path: &Path) -> Result<Subject, Failure> {
    let input = if path == STANDARD_INPUT {
        memfit_trace::open(stdin().lock())
    } else {
        File::open(path).map_err(ReadError::from).and_then(memfit_trace::open)
    };
    let name = name(path);
    match input {
        Ok(Input::Trace(trace)) => Ok(Subject::Trace(trace)),
        Ok(Input::Other(content)) => match diagnose(&content) {
            Ok(diagnosis) => Ok(Subject::Log(Box::new(diagnosis))),
            Err(error) => Err(not_a_log(&name, &content, &error)),
        },
        Err(ReadError::Io(error)) if error.kind() == ErrorKind::NotFound => Err(Failure::bad_input(
            "no-such-file",
            format!(
                "{name} does not exist; check the path, or put a command after --, as in: -- python train.py"
            ),
        )),
        Err(error) => Err(Failure::bad_input(error.code(), format!("{name} {error}"))),
    }
}

fn not_a_log(name: &str, content: &[u8], error: &LogError) -> Failure {
    let head = String::from_utf8_lossy(&content[..content.len().min(4096)]);
    let (code, hint) = match error {
        LogError::Empty => ("empty-file", ""),
        LogError::NotText => ("foreign-file", "; nor is it a memory snapshot or a saved trace"),
        _ if head.lines().any(|line| line.starts_with("import ")) => {
            ("foreign-file", ". It looks like a script: to run it, use `memfit explain -- python SCRIPT`")
        }
        _ if head.trim_start().starts_with('{') => (
            "foreign-file",
            ". It looks like JSON: a snapshot is the pickle from torch.cuda.memory._dump_snapshot",
        ),
        _ => ("no-message", ""),
    };
    Failure::bad_input(code, format!("cannot explain {name}: {error}{hint}"))
}
