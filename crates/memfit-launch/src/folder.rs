//! The folder of one run, and the records that have arrived in it so far.

use std::fs::File;
use std::io::{self, BufRead, BufReader, Read};
use std::path::PathBuf;
use std::time::{Duration, Instant};

use memfit_null_card::NullCard;
use memfit_protocol::{Caveat, Line, Record, Settings, Standing, caveat, file};

use crate::{Error, JobCommand, Values, edit, output};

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

    /// Saves the edited files in the run's folder, and pairs each with the file that it stands for. A notebook's cells
    /// go there too.
    pub fn replacements(
        &self,
        command: &JobCommand,
        values: &Values,
    ) -> Result<Vec<(PathBuf, PathBuf)>, Error> {
        let save = |(number, (file, contents)): (usize, (PathBuf, Vec<u8>))| {
            let copy = self.path.join(format!("edited-{number}"));
            Ok(std::fs::write(&copy, contents).map(|()| (copy, file))?)
        };
        let edited = command.edited_files(values)?;
        if let Some(notebook) = command.notebook(values) {
            let cells = serde_json::Value::from(edit::code_cells(&notebook, &edited)?);
            std::fs::write(self.path.join(file::CELLS), cells.to_string())?;
        }
        edited.into_iter().enumerate().map(save).collect()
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

    /// Has the probe say where the job stands, and stop there with its summary.
    pub fn ask_to_stop(&self) -> io::Result<()> {
        File::create(self.path.join(file::WHERE)).map(drop)
    }

    /// `None` if the job is in native code that holds Python's lock, or has no probe.
    pub fn wait_for_stop(&mut self, patience: Duration) -> Option<Line> {
        let (asked, mut stood) = (Instant::now(), None);
        while !self.was_stopped() && asked.elapsed() < if stood.is_some() { patience } else { ANSWER_WAIT } {
            std::thread::sleep(ANSWER_WAIT / 50);
            self.read_new_records().ok()?;
            stood = self
                .records
                .iter()
                .find_map(|it| if let Record::Stood(line) = it { Some(line.clone()) } else { None });
        }
        stood
    }

    pub fn standing(&self) -> Option<Standing> {
        self.records
            .iter()
            .rev()
            .find_map(|it| if let Record::Standing(now) = it { Some(*now) } else { None })
    }

    /// Those of a run that may have no result.
    pub fn caveats_so_far(&self, card: &NullCard) -> Vec<Caveat> {
        let of_probe = self.records.iter().filter_map(|record| match record {
            Record::Caveat { code, details } => caveat::from_details(code, details),
            _ => None,
        });
        of_probe.chain(card.observe().map(|seen| seen.guesses).unwrap_or_default()).collect()
    }

    pub fn was_stopped(&self) -> bool {
        self.records.iter().any(Record::stops_run)
    }
}
