//! What the user asked of `fit`, and the question that this makes for each card.

use memfit_analysis::search::{Allocator, Candidates, LARGEST_BATCH};
use memfit_launch::Extent;

use crate::failure::Failure;
use crate::job::{Attempt, Job};
use crate::progress::Progress;

const DEFAULT_FRACTION: f64 = 0.9;

pub struct Request {
    /// The share of the card to stay within.
    pub fraction: Option<f64>,
    pub extent: Extent,
    pub min: Option<u64>,
    pub max: Option<u64>,
    pub multiple_of: Option<u64>,
    /// Each name, with the values that stand in its place in turn.
    pub vary: Vec<(String, Vec<String>)>,
    /// Then run the answer on the local card.
    pub confirm: bool,
    /// Then try changes to the job.
    pub advise: bool,
    /// If nothing fits, also see where the memory goes.
    pub explain: bool,
}

pub struct Question<'a> {
    pub request: &'a Request,
    /// `None` asks whether the command fits as it stands.
    pub candidates: Option<Candidates>,
    /// What the size is called.
    pub searched: String,
    pub fraction: f64,
    /// The job is a server that sizes its own cache, and keeps a margin of its own.
    pub is_server: bool,
    pub allocator: Allocator,
    /// For a distributed job, the ranks that the answer must fit. The first is searched.
    pub ranks: Vec<u32>,
    pub progress: &'a dyn Progress,
}

impl<'a> Question<'a> {
    pub fn new<'job: 'a>(request: &'a Request, attempt: &Attempt<'job>) -> Result<Self, Failure> {
        let job = attempt.job;
        let question = Self {
            request,
            candidates: request.candidates(job, attempt.command.placeholders())?,
            searched: job.searched(),
            fraction: request.fraction.unwrap_or(if attempt.is_server { 1.0 } else { DEFAULT_FRACTION }),
            is_server: attempt.is_server,
            allocator: if job.on_cpu || job.on_cuda_pool { Allocator::Pool } else { Allocator::Caching },
            ranks: attempt.ranks_to_try()?,
            progress: attempt.progress,
        };
        request.check_combination(job, &question).map(|()| question)
    }
}

impl Request {
    /// `None` if the command has no size to search for.
    fn candidates(&self, job: &Job, placeholders: usize) -> Result<Option<Candidates>, Failure> {
        if placeholders == 0 {
            if job.search.is_some() || self.min.or(self.max).or(self.multiple_of).is_some() {
                let flags = if job.search.is_some() {
                    "--search needs"
                } else {
                    "--min, --max and --multiple-of need"
                };
                let message = format!("{flags} {{{}}} in the command or in --set; add it", job.searched());
                return Err(Failure::usage(message));
            }
            return Ok(None);
        }
        let (min, multiple) = (self.min.unwrap_or(1), self.multiple_of.unwrap_or(1));
        let max = self.max.unwrap_or(LARGEST_BATCH.max(min + multiple));
        Candidates::new(min, max, multiple).map(Some).ok_or_else(|| {
            let message =
                format!("no multiple of {multiple} lies from --min {min} to --max {max}; widen the range");
            Failure::usage(message)
        })
    }

    fn check_combination(&self, job: &Job, question: &Question) -> Result<(), Failure> {
        let conflicts = [
            (self.confirm && !job.card.gpu.is_empty(), "--confirm runs on the local card; leave out --gpu"),
            (
                self.confirm && question.is_server,
                "--confirm cannot end a server; leave it out, and start the server itself",
            ),
            (self.confirm && job.on_cpu, "trials on the CPU are real already; leave out --confirm"),
            (
                self.confirm && !question.ranks.is_empty(),
                "--confirm runs one process; leave it out for this job",
            ),
            (
                !self.vary.is_empty() && (self.advise || self.confirm || job.card.each_of_list().is_some()),
                "--vary makes one table; leave out --advise, --confirm and all cards but one",
            ),
            (
                self.advise && question.is_server,
                "--advise changes PyTorch scripts, and not vLLM; leave it out",
            ),
            (self.advise && job.card.each_of_list().is_some(), "--advise is for one card; name one"),
            (
                self.advise && question.allocator == Allocator::Pool,
                "--advise is for PyTorch's own CUDA allocator; leave out --device and --allocator",
            ),
        ];
        if let Some((_, message)) = conflicts.iter().find(|(conflict, _)| *conflict) {
            return Err(Failure::usage(*message));
        }
        match self.confirm.then(memfit_device::LocalCard::first_visible) {
            Some(Err(reason)) => Err(Failure::bad_input("no-card", format!("{reason}; leave out --confirm"))),
            _ => Ok(()),
        }
    }
}
