//! The end of what a failed job printed, which is where its traceback is.

use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom};
use std::path::Path;

const MOST_BYTES: u64 = 256 << 10;
const MOST_LINES: usize = 120;
const LINES_WITHOUT_TRACEBACK: usize = 30;

/// `probe` is the folder whose frames are left out, so that the traceback is the job's own.
pub fn tail(path: &Path, probe: &Path) -> io::Result<String> {
    let mut file = File::open(path)?;
    file.seek(SeekFrom::Start(file.metadata()?.len().saturating_sub(MOST_BYTES)))?;
    let mut bytes = Vec::new();
    file.read_to_end(&mut bytes)?;
    let lines =
        relevant_lines(&without_leak_reports(&String::from_utf8_lossy(&bytes)), &probe.to_string_lossy());
    Ok(memfit_secrets::hide(&lines))
}

/// A trial skips Python's last collection, so extensions such as Triton's list what it left, at length.
pub fn is_of_leak_report(line: &str) -> bool {
    ["nanobind: ", " - leaked ", " - ... skipped remainder"].iter().any(|start| line.starts_with(start))
        || line.trim_end().ends_with("/refleaks.html")
}

fn without_leak_reports(output: &str) -> String {
    // The report's last line has no end, so whatever comes next is on it.
    let output = output.replace("/refleaks.html", "/refleaks.html\n");
    output.split_inclusive('\n').filter(|line| !is_of_leak_report(line)).collect()
}

/// A progress bar redraws its line, and only its last state stays on the screen.
pub fn as_drawn(line: &str) -> &str {
    line.rsplit('\r').find(|part| !part.is_empty()).unwrap_or("")
}

fn relevant_lines(output: &str, probe: &str) -> String {
    let mut lines = Vec::new();
    // What a line of source under a frame of the probe starts with. A rank or a process may be named in front.
    let mut in_probe_frame: Option<String> = None;
    for line in output.lines() {
        let line = as_drawn(line);
        if !in_probe_frame.as_ref().is_some_and(|start| line.starts_with(start)) {
            let frame = line.split_once("  File ").filter(|(_, file)| file.contains(probe));
            in_probe_frame = frame.map(|(prefix, _)| format!("{prefix}    "));
        }
        if in_probe_frame.is_none() {
            lines.push(line);
        }
    }
    let is_start = |line: &&str| line.contains("Traceback (most recent call last)");
    // vLLM's first process only says that its engine failed.
    if let Some(pointer) = lines.iter().position(|line| line.contains("See root cause above"))
        && let Some(own) = lines[..pointer].iter().rposition(is_start)
    {
        lines.truncate(own);
    }
    let recent = lines.len().saturating_sub(MOST_LINES);
    let start = match lines[recent..].iter().position(is_start) {
        Some(offset) => recent + offset,
        None => {
            lines.iter().rposition(is_start).unwrap_or(lines.len().saturating_sub(LINES_WITHOUT_TRACEBACK))
        }
    };
    lines[start..].join("\n")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_traceback_is_kept_without_the_probes_frames() {
        let output = "epoch 1\nTraceback (most recent call last):\n  File \"a.py\", line 1\n    f()\n  \
            File \"/s/probe/cycle.py\", line 9\n    call()\n    ^^^^^^\n  File \"b.py\", line 2\nValueError: x\n";
        let expected = "Traceback (most recent call last):\n  File \"a.py\", line 1\n    f()\n  \
            File \"b.py\", line 2\nValueError: x";
        assert_eq!(relevant_lines(output, "/s/probe"), expected);
        assert_eq!(relevant_lines("10%\r20%\r\ndone\n", "/s/probe"), "20%\ndone");
    }

    #[test]
    fn an_engines_own_error_is_shown_in_place_of_its_parents() {
        let output = "(E) Traceback (most recent call last):\n(E)   File \"/s/probe/a.py\", line 9\n(E)     call()\n\
            (E) KeyError: x\nTraceback (most recent call last):\nRuntimeError: Failed. See root cause above.\n";
        assert_eq!(
            relevant_lines(output, "/s/probe"),
            "(E) Traceback (most recent call last):\n(E) KeyError: x"
        );
    }

    #[test]
    fn leak_reports_do_not_bury_the_error() {
        let report =
            "nanobind: leaked 4 instances!\nnanobind: leaked 1 types!\n - leaked type\nSee x/refleaks.html";
        let output = format!("KeyError: a\n{report}ValueError: b\n{report}");
        assert_eq!(without_leak_reports(&output), "KeyError: a\nValueError: b\n");
    }
}
