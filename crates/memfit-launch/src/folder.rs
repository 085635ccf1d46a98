//! The folder of one run, and the records that have arrived in it so far.

use std::fs::File;
use std::io::{self, BufRead, BufReader, Read};
use std::path::PathBuf;
use std::time::{Duration, Instant};

use memfit_protocol::{Line, Record, Settings, file};

use crate::{Error, output};

const ANSWER_WAIT: Duration = Duration::from_secs(1);

pub type Echo = fn(&str);

pub struct RunFolder {
    pub path: PathBuf,
    file: File,
    partial_line: Vec<u8>,
    pub records: Vec<Record>,
    /// The job's output, and who is shown it.
    shown: Option<(BufReader<File>, Echo)>,
    unfinished_output: Vec<u8>,
}

impl RunFolder {
    pub fn create(path: PathBuf, settings: &Settings, echo: Option<Echo>) -> io::Result<Self> {
        std::fs::create_dir(&path)?;
        std::fs::write(path.join(file::SETTINGS), serde_json::to_vec(settings)?)?;
        File::create(path.join(file::OUTPUT))?;
        File::create(path.join(file::RECORDS))?;
        let file = File::open(path.join(file::RECORDS))?;
        let output = BufReader::new(File::open(path.join(file::OUTPUT))?);
        let shown = echo.map(|echo| (output, echo));
        Ok(Self {
            path,
            file,
            partial_line: Vec::new(),
            records: Vec::new(),
            shown,
            unfinished_output: Vec::new(),
        })
    }

    fn show_new_output(&mut self) -> io::Result<()> {
        let Some((output, echo)) = &mut self.shown else { return Ok(()) };
        while output.read_until(b'\n', &mut self.unfinished_output)? > 0
            && self.unfinished_output.ends_with(b"\n")
        {
            let line = std::mem::take(&mut self.unfinished_output);
            let line = String::from_utf8_lossy(&line);
            if !output::is_of_leak_report(&line) {
                echo(&memfit_secrets::hide(output::as_drawn(line.trim_end())));
            }
        }
        Ok(())
    }

    pub fn read_new_records(&mut self) -> Result<(), Error> {
        self.file.read_to_end(&mut self.partial_line)?;
        let whole = self.partial_line.iter().rposition(|byte| *byte == b'\n').map_or(0, |last| last + 1);
        for record in serde_json::Deserializer::from_slice(&self.partial_line[..whole]).into_iter() {
            let mut record = record.map_err(|error| Error::Protocol(error.to_string()))?;
            if let Record::Caveat { details, .. } = &mut record {
                for detail in details.values_mut() {
                    *detail = memfit_secrets::hide(detail);
                }
            }
            self.records.push(record);
        }
        self.partial_line.drain(..whole);
        Ok(self.show_new_output()?)
    }

    /// Adds the line at which the job stands to an error that ends the wait for it.
    pub fn with_line(&mut self, error: Error) -> Error {
        match error {
            Error::Timeout(limit, _) => Error::Timeout(limit, self.ask_where()),
            Error::Interrupted(signal, _) => Error::Interrupted(signal, self.ask_where()),
            other => other,
        }
    }

    /// `None` if the job is in native code that holds Python's lock, or has no probe.
    fn ask_where(&mut self) -> Option<Line> {
        File::create(self.path.join(file::WHERE)).ok()?;
        let asked = Instant::now();
        while asked.elapsed() < ANSWER_WAIT {
            self.read_new_records().ok()?;
            if let Some(Record::Stood(line)) = self.records.iter().find(|it| matches!(it, Record::Stood(_))) {
                return Some(line.clone());
            }
            std::thread::sleep(ANSWER_WAIT / 50);
        }
        None
    }

    pub fn was_stopped(&self) -> bool {
        self.records.iter().any(Record::stops_run)
    }
}
