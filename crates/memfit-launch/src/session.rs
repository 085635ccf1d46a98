//! Everything that the runs of one memfit command share: scratch space, protection, services and the wait.

use std::fs::{self, OpenOptions};
use std::os::unix::fs::symlink;
use std::path::PathBuf;
use std::sync::atomic::{AtomicU32, Ordering};
use std::sync::{Mutex, OnceLock, PoisonError};
use std::time::{Duration, Instant};

use memfit_null_card::{CardSpec, LIBRARY_FILE, LINK_NAMES, NullCard};
use memfit_protocol::{Elsewhere, Settings, file, variable};
use memfit_sandbox::{Job, JobSpec, Policy, Sandbox, Scratch, Streams};

use crate::bytecode::Bytecode;
use crate::environment::Environment;
use crate::folder::{Echo, RunFolder};
use crate::installation::Installation;
use crate::signals::{Caught, Signals};
use crate::{Error, JobCommand, Unfinished, Values, cudnn, hub, pool};

pub(crate) const POLL: Duration = Duration::from_millis(10);

/// The most of the available RAM that a real run without a limit may fill with tensors.
const RAM_SHARE: f64 = 0.9;

const NOTES: &str = "notes";
const NATIVE_MODULE: &str = "libmemfit_job.so";

pub struct Session {
    pub(crate) command: JobCommand,
    pub(crate) first_card: CardSpec,
    pub sandbox: Sandbox,
    signals: Mutex<Signals>,
    /// The first that has ended the wait.
    signal: OnceLock<i32>,
    /// Variables that every run gets on top of the user's.
    variables: Vec<(String, String)>,
    /// Runs are real, on the host pool, and the null card only holds their limit.
    pub(crate) on_host: bool,
    /// memfit's pool is the allocator, on the host or on the card.
    pub(crate) on_pool: bool,
    /// Of a distributed job: the one that runs stand for, unless they name another.
    pub rank: Option<u32>,
    pub ranks_per_node: u32,
    pub elsewhere: Elsewhere,
    /// See [`Settings::keeps_margin`].
    pub keeps_margin: bool,
    /// Gets each line of the job's output, with the probe's reasons for running or skipping.
    pub echo: Option<Echo>,
    started: Instant,
    timeout: Option<Duration>,
    folders: AtomicU32,
    bytecode: Bytecode,
    cudnn: memfit_cudnn::Service,
    hub: Option<memfit_hub::Service>,
    /// Last, so that it is removed after everything that uses it.
    scratch: Scratch,
}

impl Session {
    /// `timeout` counts from `started`, which may be before an earlier session.
    pub fn new(
        command: JobCommand,
        card: &CardSpec,
        policy: Policy,
        started: Instant,
        timeout: Option<Duration>,
    ) -> Result<Self, Error> {
        let signals = Signals::catch()?;
        let installation = Installation::locate()?;
        let scratch = Scratch::create()?;
        let sandbox = Sandbox::new(&scratch, policy)?;

        if command.has_edits() && !sandbox.protects_files() {
            let message =
                "this system has no private view in which --set could change a file; edit it yourself";
            return Err(Error::Refused { code: "usage".to_owned(), message: message.to_owned() });
        }

        // Links also give plain paths, which lists such as LD_PRELOAD need: those cannot quote a space.
        let shared = scratch.shared();
        for folder in ["lib", "workspaces", NOTES] {
            fs::create_dir(shared.join(folder))?;
        }
        let null_gpu = installation.library(LIBRARY_FILE)?;
        for name in LINK_NAMES {
            symlink(&null_gpu, shared.join("lib").join(name))?;
        }
        symlink(&installation.probe, shared.join("probe"))?;
        let hooks = shared.join(pool::LIBRARY_FILE);
        symlink(installation.library(pool::LIBRARY_FILE)?, &hooks)?;
        symlink(installation.library(NATIVE_MODULE)?, shared.join(NATIVE_MODULE))?;
        Ok(Self {
            command,
            first_card: card.clone(),
            cudnn: cudnn::serve(&shared.join("workspaces"), card)?,
            hub: policy.no_weights.then(|| hub::serve(shared, &sandbox)).transpose()?,
            sandbox,
            signals: Mutex::new(signals),
            signal: OnceLock::new(),
            variables: vec![(variable::POOL_LIBRARY.to_owned(), hooks.to_string_lossy().into_owned())],
            on_host: false,
            on_pool: false,
            rank: None,
            ranks_per_node: 1,
            elsewhere: Elsewhere::default(),
            keeps_margin: false,
            echo: None,
            started,
            timeout,
            folders: AtomicU32::new(1),
            bytecode: Bytecode::create(shared.join("bytecode"))?,
            scratch,
        })
    }

    fn set_variable(&mut self, name: &str, value: &str) {
        self.variables.push((name.to_owned(), value.to_owned()));
    }

    /// Makes every run a real one on the CPU, whose tensors may fill what its card has free.
    pub fn use_host_pool(&mut self) {
        (self.on_host, self.on_pool) = (true, true);
        self.set_variable("CUDA_VISIBLE_DEVICES", "");
    }

    /// Makes memfit's pool PyTorch's CUDA allocator in every run.
    pub fn use_cuda_pool(&mut self) {
        self.on_pool = true;
        self.set_variable(variable::POOL_CUDA, "1");
    }

    fn host_limit_bytes(card: &CardSpec) -> u64 {
        let safe = pool::available_ram_bytes().map_or(u64::MAX, |bytes| (bytes as f64 * RAM_SHARE) as u64);
        if card.overcommit { safe } else { card.total_bytes.saturating_sub(card.held_bytes) }
    }

    pub(crate) fn probe_folder(&self) -> PathBuf {
        self.scratch.shared().join("probe")
    }

    fn new_path(&self, kind: &str) -> PathBuf {
        self.scratch.shared().join(format!("{kind}-{}", self.folders.fetch_add(1, Ordering::Relaxed)))
    }

    /// Runs that go on at the same time each need one.
    pub(crate) fn new_card(&self) -> Result<NullCard, Error> {
        let card = NullCard::create(&self.new_path("card"), &self.first_card)?;
        self.cudnn.link_from(card.folder())?;
        Ok(card)
    }

    pub(crate) fn notes_folder(&self) -> PathBuf {
        self.scratch.shared().join(NOTES)
    }

    /// For what is taken for another job.
    pub(crate) fn new_notes_folder(&self) -> Result<PathBuf, Error> {
        let folder = self.new_path(NOTES);
        Ok(fs::create_dir(&folder).map(|()| folder)?)
    }

    pub(crate) fn new_run(&self, settings: Settings, card: &NullCard) -> Result<RunFolder, Error> {
        let shared = self.scratch.shared();
        let settings = Settings {
            bytecode_folder: self.bytecode.folder.clone(),
            native_module: shared.join(NATIVE_MODULE),
            verbose: self.echo.is_some(),
            null_gpu: settings.null_gpu && !self.on_host,
            host_pool: self.on_host,
            elsewhere: self.elsewhere.clone(),
            keeps_margin: self.keeps_margin,
            no_weights: self.hub.is_some(),
            host_limit_bytes: if self.on_host { Self::host_limit_bytes(&card.spec()) } else { 0 },
            ..settings
        };
        Ok(RunFolder::create(self.new_path("run"), &settings, self.echo)?)
    }

    /// `card` is `None` for the real one.
    pub(crate) fn environment(
        &self,
        run: &RunFolder,
        card: Option<&NullCard>,
        rank: Option<u32>,
    ) -> Environment {
        let mut environment = Environment::inherited();
        environment.add_probe(&self.probe_folder(), &run.path);
        if let Some(rank) = rank {
            environment.set(variable::PROBE_RANK, rank.to_string());
        }
        if let Some(card) = card.filter(|_| !self.on_host) {
            let shared = self.scratch.shared();
            environment.add_null_gpu(&shared.join("lib"), card.folder());
            environment.keep_compiled_kernels_in(&shared.join("compiled"));
        }
        for (name, value) in &self.variables {
            environment.set(name, value);
        }
        environment
    }

    /// Starts the command with its output going to the run's folder.
    pub(crate) fn spawn_captured(
        &self,
        command: &JobCommand,
        values: &Values,
        run: &RunFolder,
        mut environment: Environment,
    ) -> Result<Job, Error> {
        // So that a traceback comes after what was printed before it, and a crash has one too.
        environment.set_default("PYTHONUNBUFFERED", "1");
        environment.set_default("PYTHONFAULTHANDLER", "1");
        // The order of a set of names may decide that of allocations.
        environment.set_default("PYTHONHASHSEED", "0");
        let streams = Streams::Capture(OpenOptions::new().append(true).open(run.path.join(file::OUTPUT))?);
        Ok(self.sandbox.spawn(JobSpec {
            command: command.words(values),
            replacements: run.replacements(command, values)?,
            environment: environment.0,
            streams,
        })?)
    }

    /// Says how memfit's way of running the job may have made it fail.
    pub(crate) fn explain_failure(&self, output_tail: &str) -> Option<String> {
        let of_hub = self.hub.as_ref().and_then(|hub| hub.explain_failure(output_tail));
        of_hub.or_else(|| self.sandbox.explain_failure(output_tail))
    }

    pub(crate) fn pending_signal(&self) -> Option<Caught> {
        self.signals.lock().unwrap_or_else(PoisonError::into_inner).pending()
    }

    pub(crate) fn check_time(&self) -> Result<(), Error> {
        match self.timeout {
            Some(timeout) if self.started.elapsed() > timeout => {
                Err(Error::Timeout(timeout, Unfinished::default()))
            }
            _ => Ok(()),
        }
    }

    /// Called while waiting for a trial: fails once the user or the clock has ended the wait.
    pub(crate) fn check_still_wanted(&self) -> Result<(), Error> {
        let caught = self.pending_signal().map(|caught| self.signal.get_or_init(|| caught.signal));
        match caught.or(self.signal.get()) {
            Some(signal) => Err(Error::Interrupted(*signal, Unfinished::default())),
            None => self.check_time(),
        }
    }
}
