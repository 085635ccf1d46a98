//! Turns a finished run's records, and what the null card saw, into one account.

use std::os::unix::process::ExitStatusExt;
use std::path::PathBuf;
use std::process::ExitStatus;

use memfit_null_card::Observations;
use memfit_trace::{Caveat, Coverage, Peaks, TieBreak, Workload};
use serde::Deserialize;

use crate::records::{Record, RunFolder, Summary};
use crate::session::Session;
use crate::settings::{Cuts, Horizon};
use crate::{Error, Rank, output, requests};

/// How frameworks word a full card, in lower case.
const OUT_OF_MEMORY_WORDS: &[&str] = &[
    "out of memory",
    "outofmemory",
    "out_of_memory",
    "resource_exhausted",
    "resourceexhausted",
    "alloc_failed",
];

#[derive(Clone, Debug, Default, Deserialize)]
pub struct OutOfMemory {
    pub requested_bytes: Option<u64>,
    /// Such as "the backward pass" or "evaluation".
    pub phase: Option<String>,
}

/// The data loader that the job trains from.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
pub struct TrainingData {
    pub samples: u64,
    pub batch_size: u64,
}

/// The job failed for a reason other than memory.
#[derive(Clone, Debug)]
pub struct Failure {
    /// Such as "exit code 1".
    pub how: String,
    pub output: String,
    /// Set when the dry run's protection may be the cause.
    pub hint: Option<String>,
}

#[derive(Clone, Debug)]
pub enum Ending {
    Fitted,
    OutOfMemory(OutOfMemory),
    Failed(Failure),
}

#[derive(Clone, Debug)]
pub struct Run {
    pub ending: Ending,
    /// Where the probe left its recordings. It lasts as long as the session.
    pub folder: PathBuf,
    /// Or, on the host pool, used PyTorch.
    pub used_cuda: bool,
    pub peaks: Peaks,
    pub coverage: Coverage,
    pub shapes_varied: bool,
    pub caveats: Vec<Caveat>,
    pub workload: Option<Workload>,
    pub training_data: Option<TrainingData>,
    pub rank: Option<Rank>,
    pub(crate) horizon: Option<Horizon>,
    /// The cuts that would leave alone one kind of loader that this run cut short.
    pub(crate) gentler_cuts: Option<Cuts>,
}

impl Run {
    /// `status` is `None` for a job that the probe stopped. `on_card` is empty for a real card.
    pub(crate) fn gather(
        session: &Session,
        folder: &RunFolder,
        status: Option<ExitStatus>,
        on_card: &Observations,
    ) -> Result<Self, Error> {
        if let Some(name) = on_card.missing_functions.first() {
            return Err(Error::MissingFunction(name.clone()));
        }
        let mut run = Self {
            ending: Ending::Fitted,
            folder: folder.path().to_owned(),
            used_cuda: on_card.used_cuda,
            peaks: Peaks::default(),
            coverage: Coverage::default(),
            shapes_varied: false,
            caveats: Vec::new(),
            workload: None,
            training_data: None,
            rank: None,
            horizon: None,
            gentler_cuts: None,
        };
        let mut summaries = Vec::new();
        for record in &folder.records {
            match record {
                Record::Refusal { code, message } => {
                    return Err(Error::Refused { code: code.clone(), message: message.clone() });
                }
                Record::Ranks(ranks) => return Err(Error::Ranks(*ranks)),
                Record::Rank(rank) => run.rank = Some(*rank),
                Record::Caveat(caveat) => run.add_caveat(caveat.clone()),
                Record::Summary(summary) => summaries.push(summary),
                Record::Requests { file, oldest_segment_first } => {
                    let ties =
                        if *oldest_segment_first { TieBreak::OldestSegment } else { TieBreak::LowestAddress };
                    run.workload = requests::parse(&std::fs::read(folder.path().join(file))?, ties);
                }
                Record::TrainingData(data) => run.training_data = Some(*data),
                Record::Cut { loader } if loader == "training" => {
                    run.gentler_cuts.get_or_insert(Cuts::None);
                }
                Record::Cut { .. } => run.gentler_cuts = Some(Cuts::Training),
                Record::OutOfMemory(details) => run.ending = Ending::OutOfMemory(details.clone()),
                _ => {}
            }
        }
        if session.on_host && summaries.len() > 1 {
            run.add_caveat(Caveat::new(
                "several-processes",
                format!(
                    "{} processes made tensors. Each had the whole limit, and the peaks are the largest one's.",
                    summaries.len()
                ),
            ));
        }
        run.add_summaries(&summaries, on_card, status.is_some());
        run.caveats.extend(run.rank.and_then(|rank| rank.caveat_on_other_cards(&on_card.peak_bytes)));
        // A job of several ranks has an allowance for NCCL.
        let has_ranks = run.rank.is_some();
        for guess in on_card.guesses.iter().filter(|guess| !(has_ranks && guess.code == "nccl-buffers")) {
            run.add_caveat(Caveat::new(&guess.code, &guess.message));
        }

        if let (Ending::Fitted, Some(failed)) = (&run.ending, status.filter(|status| !status.success())) {
            let output = output::tail(&folder.output_path(), &session.probe_folder())?;
            let lower_case = output.to_lowercase();
            run.ending = if on_card.refusals > 0
                && OUT_OF_MEMORY_WORDS.iter().any(|words| lower_case.contains(words))
            {
                Ending::OutOfMemory(OutOfMemory::default())
            } else {
                Ending::Failed(Failure {
                    how: describe(failed),
                    hint: session.sandbox.explain_failure(&output),
                    output,
                })
            };
        } else if matches!(run.ending, Ending::Fitted)
            && on_card.refusals > 0
            && summaries.iter().any(|summary| !summary.watches_out_of_memory)
        {
            // The card refused an allocator that has no observers, and the job caught the error.
            run.ending = Ending::OutOfMemory(OutOfMemory::default());
        }
        run.coverage.completed &= matches!(run.ending, Ending::Fitted);
        Ok(run)
    }

    pub fn used_another_ranks_card(&self) -> bool {
        self.caveats.iter().any(|caveat| caveat.code == crate::WRONG_DEVICE)
    }

    fn add_caveat(&mut self, caveat: Caveat) {
        if self.caveats.iter().all(|known| known.code != caveat.code) {
            self.caveats.push(caveat);
        }
    }

    fn add_summaries(&mut self, summaries: &[&Summary], on_card: &Observations, ran_to_end: bool) {
        let card_peak = on_card.peak_bytes.iter().copied().max().unwrap_or(0);
        let Some(largest) = summaries.iter().max_by_key(|summary| summary.peaks.peak_allocated_bytes) else {
            self.peaks = Peaks {
                peak_requested_bytes: card_peak,
                peak_allocated_bytes: card_peak,
                peak_reserved_bytes: card_peak,
            };
            self.coverage.completed = ran_to_end;
            if self.used_cuda {
                self.add_caveat(Caveat::new(
                    "no-probe",
                    "No PyTorch process reported back, so the peaks are what the job took from the card. \
                     Python's -I, -E and -S options keep the probe out.",
                ));
            }
            return;
        };
        self.used_cuda = true;
        self.peaks = largest.peaks;
        self.horizon = Some(largest.horizon);
        self.shapes_varied = summaries.iter().any(|summary| summary.shapes_varied);
        self.coverage = Coverage {
            optimizer_steps: summaries.iter().map(|summary| summary.coverage.optimizer_steps).sum(),
            saw_evaluation: summaries.iter().any(|summary| summary.coverage.saw_evaluation),
            completed: ran_to_end && summaries.iter().all(|summary| summary.coverage.completed),
        };
        if summaries.len() > 1 {
            self.peaks.peak_reserved_bytes = self.peaks.peak_reserved_bytes.max(card_peak);
            self.workload = None;
            self.horizon = None;
            self.add_caveat(Caveat::new(
                "several-processes",
                format!(
                    "{} processes used the card. The allocated peak is the largest one's, and the overhead is \
                     counted once, though each that runs at the same time has a context of its own.",
                    summaries.len()
                ),
            ));
        }
    }
}

fn describe(status: ExitStatus) -> String {
    match (status.code(), status.signal()) {
        (Some(code), _) => format!("exit code {code}"),
        (_, Some(libc::SIGKILL)) => "SIGKILL, which may mean that the host ran out of RAM".to_owned(),
        (_, signal) => {
            signal.and_then(signal_hook::low_level::signal_name).unwrap_or("an unknown signal").to_owned()
        }
    }
}
