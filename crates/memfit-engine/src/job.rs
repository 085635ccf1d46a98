//! A job for the null GPU, and one attempt to answer a question about it.

use std::cell::OnceCell;
use std::ffi::OsString;
use std::sync::{Arc, Mutex, PoisonError};
use std::time::{Duration, Instant};

use memfit_launch::limit::RunError;
use memfit_launch::{CardSpec, Edit, Extent, JobCommand, Policy, Session, Trials, Values};
use memfit_protocol::{Caveat, Elsewhere, Ranks, SEARCHED, caveat};

use crate::card::{CardChoice, ChosenCard, HostMemory};
use crate::failure::{Failure, Surprise};
use crate::progress::Progress;

#[derive(Clone, Default)]
pub struct Job {
    pub command: Vec<OsString>,
    pub edits: Vec<Edit>,
    /// The name of the size to search for, if the user gave one.
    pub search: Option<String>,
    pub card: CardChoice,
    /// Runs are real, on the host's pool, and RAM stands in the card's place.
    pub on_cpu: bool,
    /// memfit's pool is PyTorch's CUDA allocator.
    pub on_cuda_pool: bool,
    pub policy: Policy,
    pub elsewhere: Elsewhere,
    pub timeout: Option<Duration>,
    /// The most runs at one time.
    pub jobs: usize,
    /// The one rank of a distributed job to run.
    pub rank: Option<u32>,
    /// Gets each line of the job's output in trials.
    pub echo: Option<fn(&str)>,
    /// The timeout counts from the first attempt.
    pub started: OnceCell<Instant>,
}

impl Job {
    pub(crate) fn searched(&self) -> String {
        self.search.as_deref().unwrap_or(SEARCHED).to_owned()
    }

    fn begin<'a>(&'a self, progress: &'a dyn Progress) -> Result<Attempt<'a>, Failure> {
        let command = JobCommand::new(self.command.clone(), self.edits.clone(), self.searched())
            .ok_or(RunError::NoCommand)?;
        // A key that is missing is named before anything runs.
        command.edited_files(&Values::new())?;
        let started = *self.started.get_or_init(Instant::now);
        Ok(Attempt {
            job: self,
            command,
            progress,
            started,
            ranks: None,
            is_server: false,
            elsewhere: self.elsewhere.clone(),
            warnings: Vec::new(),
            latest_caveats: Arc::default(),
        })
    }

    pub(crate) fn attempt_once<T>(
        &self,
        progress: &dyn Progress,
        work: impl FnOnce(&mut Attempt) -> Result<T, Failure>,
    ) -> Result<T, Failure> {
        let mut attempt = self.begin(progress)?;
        work(&mut attempt).map_err(|failure| attempt.with_caveats(failure))
    }

    /// A job shows as it starts that it has ranks, is a server, or needs a package. The work then begins again with that in mind.
    pub(crate) fn attempt<T>(
        &self,
        progress: &dyn Progress,
        mut work: impl FnMut(&mut Attempt) -> Result<T, Failure>,
    ) -> Result<T, Failure> {
        let mut attempt = self.begin(progress)?;
        loop {
            match work(&mut attempt) {
                Err(Failure { surprise: Some(Surprise::Ranks(ranks)), .. }) if attempt.ranks.is_none() => {
                    attempt.ranks = Some(ranks);
                }
                Err(Failure { surprise: Some(Surprise::Server), .. }) if !attempt.is_server => {
                    attempt.is_server = true;
                }
                Err(Failure { surprise: Some(Surprise::Lacks(package)), .. })
                    if attempt.elsewhere.packages.insert(package) =>
                {
                    progress
                        .note(&format!("the job needs {}; starting again with a stand-in", package.name()));
                }
                result => return result.map_err(|failure| attempt.with_caveats(failure)),
            }
        }
    }
}

pub struct Attempt<'a> {
    pub job: &'a Job,
    pub command: JobCommand,
    pub progress: &'a dyn Progress,
    started: Instant,
    ranks: Option<Ranks>,
    pub is_server: bool,
    elsewhere: Elsewhere,
    /// The caveats that the user has heard before the job's start.
    pub warnings: Vec<Caveat>,
    latest_caveats: Arc<Mutex<Vec<Caveat>>>,
}

impl Attempt<'_> {
    pub fn choose(&self, card: &CardChoice) -> Result<ChosenCard, Failure> {
        match (self.job.on_cpu, self.job.on_cuda_pool) {
            (false, _) => card.choose(self.ranks),
            (true, false) => card.choose_host(),
            (true, true) => Err(Failure::usage(
                "--allocator is for CUDA, and --device cpu always uses memfit's pool; leave one out",
            )),
        }
    }

    /// None until the job has shown that it is distributed.
    pub fn ranks_to_try(&self) -> Result<Vec<u32>, Failure> {
        match (self.ranks.map(|ranks| ranks.world_size - 1), self.job.rank) {
            (None, _) => Ok(Vec::new()),
            // Tensor parallelism gives every rank the same.
            (Some(_), None) if self.is_server => Ok(vec![0]),
            (Some(last), None) => Ok(vec![0, last]),
            (Some(last), Some(rank)) if rank <= last => Ok(vec![rank]),
            (Some(last), Some(rank)) => {
                Err(Failure::usage(format!("the job has no rank {rank}; give --rank from 0 to {last}")))
            }
        }
    }

    pub fn session(&mut self, card: &CardSpec) -> Result<Session, Failure> {
        let job = self.job;
        let mut session = Session::new(self.command.clone(), card, job.policy, self.started, job.timeout)?;
        session.rank = self.ranks_to_try()?.first().copied();
        if job.on_cuda_pool {
            session.use_cuda_pool();
        }
        if job.on_cpu {
            session.use_host_pool();
        }
        (session.echo, session.elsewhere) = (job.echo, self.elsewhere.clone());
        let of_card = self.choose(&job.card).ok().and_then(|card| card.host_memory);
        session.elsewhere.host_memory_bytes = of_card.map(HostMemory::bytes).or(job.card.host_memory);
        session.ranks_per_node = self.ranks.map_or(1, |ranks| ranks.ranks_per_node);
        if self.ranks.is_none() && !self.is_server && self.elsewhere == job.elsewhere {
            self.warnings = session.sandbox.caveats();
            self.warnings.extend(job.on_cuda_pool.then(caveat::allocator_untested));
            self.warnings.iter().for_each(|warning| self.progress.warn(&warning.message));
        }
        Ok(session)
    }

    pub fn trials(&self, session: Session, extent: Extent, are_many: bool) -> Trials {
        // A server's work is in processes that it starts itself, and that fill this machine's RAM.
        let (jobs, are_many) = if self.is_server { (1, false) } else { (self.job.jobs, are_many) };
        let mut trials = Trials::new(session, extent, jobs, are_many);
        trials.latest_caveats = Arc::clone(&self.latest_caveats);
        trials
    }

    pub fn with_caveats(&self, failure: Failure) -> Failure {
        let failure = with_latest(failure, &self.latest_caveats);
        Failure { caveats: self.conclude(failure.caveats.clone()), ..failure }
    }

    /// An answer's whole list: its own caveats, and then those of the way in which the job was run.
    pub fn conclude(&self, own: Vec<Caveat>) -> Vec<Caveat> {
        let idle_rank = self.job.rank.filter(|_| self.ranks.is_none()).map(caveat::not_distributed);
        caveat::merge(own.into_iter().chain(self.warnings.clone()).chain(idle_rank))
    }
}

pub fn with_latest(mut failure: Failure, latest: &Mutex<Vec<Caveat>>) -> Failure {
    failure.caveats.append(&mut latest.lock().unwrap_or_else(PoisonError::into_inner));
    failure
}
