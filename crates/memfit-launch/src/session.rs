//! Everything that the runs of one memfit command share: scratch space, protection and the null card.

use std::cell::RefCell;
use std::fs::{self, OpenOptions};
use std::os::unix::fs::symlink;
use std::path::PathBuf;
use std::rc::Rc;
use std::time::{Duration, Instant};

use memfit_null_card::{CardSpec, LIBRARY_FILE, LINK_NAMES, NullCard};
use memfit_protocol::{Caveat, Record, Settings, caveat, file, variable};
use memfit_sandbox::{Job, JobSpec, Policy, Sandbox, Scratch, Streams};

use crate::bytecode::Bytecode;
use crate::environment::Environment;
use crate::folder::{Echo, RunFolder};
use crate::installation::Installation;
use crate::signals::Signals;
use crate::{Error, JobCommand, Values, cudnn, edit, hub, pool};

pub(crate) const POLL: Duration = Duration::from_millis(10);

/// The most of the available RAM that a real run without a limit may fill with tensors.
const RAM_SHARE: f64 = 0.9;

const NATIVE_MODULE: &str = "libmemfit_job.so";

pub struct Session {
    pub(crate) command: JobCommand,
    pub(crate) card: NullCard,
    pub sandbox: Sandbox,
    pub(crate) signals: Signals,
    /// Variables that every run gets on top of the user's.
    variables: Vec<(String, String)>,
    /// Runs are real, on the host pool, and the null card only holds their limit.
    pub(crate) on_host: bool,
    /// memfit's pool is the allocator, on the host or on the card.
    pub(crate) on_pool: bool,
    pub(crate) rank: Option<u32>,
    pub ranks_per_node: u32,
    /// See [`Settings::keeps_margin`].
    pub keeps_margin: bool,
    /// Gets each line of the job's output, with the probe's reasons for running or skipping.
    pub echo: Option<Echo>,
    /// Those of the latest run, however it ended. They outlive the session, for the report of a failure.
    pub latest_caveats: Rc<RefCell<Vec<Caveat>>>,
    started: Instant,
    timeout: Option<Duration>,
    runs: u32,
    bytecode: Bytecode,
    _cudnn: memfit_cudnn::Service,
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
        for folder in ["lib", "card"] {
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
            card: NullCard::create(&shared.join("card"), card)?,
            _cudnn: cudnn::serve(&shared.join("card"), card)?,
            hub: policy.no_weights.then(|| hub::serve(shared, &sandbox)).transpose()?,
            sandbox,
            signals,
            variables: vec![(variable::POOL_LIBRARY.to_owned(), hooks.to_string_lossy().into_owned())],
            on_host: false,
            on_pool: false,
            rank: None,
            ranks_per_node: 1,
            keeps_margin: false,
            echo: None,
            latest_caveats: Rc::default(),
            started,
            timeout,
            runs: 0,
            bytecode: Bytecode::create(shared.join("bytecode"))?,
            scratch,
        })
    }

    pub fn set_variable(&mut self, name: &str, value: &str) {
        self.variables.push((name.to_owned(), value.to_owned()));
    }

    /// Has later runs of a distributed job stand for this rank.
    pub fn stand_for(&mut self, rank: u32) {
        self.set_variable(variable::PROBE_RANK, &rank.to_string());
        self.rank = Some(rank);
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

    fn host_limit_bytes(&self) -> u64 {
        let card = self.card.spec();
        let safe = pool::available_ram_bytes().map_or(u64::MAX, |bytes| (bytes as f64 * RAM_SHARE) as u64);
        if card.overcommit { safe } else { card.total_bytes.saturating_sub(card.held_bytes) }
    }

    pub(crate) fn probe_folder(&self) -> PathBuf {
        self.scratch.shared().join("probe")
    }

    pub(crate) fn new_run(&mut self, settings: Settings) -> Result<RunFolder, Error> {
        self.runs += 1;
        let shared = self.scratch.shared();
        let settings = Settings {
            bytecode_folder: self.bytecode.folder.clone(),
            native_module: shared.join(NATIVE_MODULE),
            verbose: self.echo.is_some(),
            null_gpu: settings.null_gpu && !self.on_host,
            host_pool: self.on_host,
            keeps_margin: self.keeps_margin,
            no_weights: self.hub.is_some(),
            host_limit_bytes: if self.on_host { self.host_limit_bytes() } else { 0 },
            ..settings
        };
        Ok(RunFolder::create(shared.join(format!("run-{}", self.runs)), &settings, self.echo)?)
    }

    pub(crate) fn environment(&self, run: &RunFolder, null_gpu: bool) -> Environment {
        let mut environment = Environment::inherited();
        environment.add_probe(&self.probe_folder(), &run.path);
        if null_gpu && !self.on_host {
            let shared = self.scratch.shared();
            environment.add_null_gpu(&shared.join("lib"), &shared.join("card"));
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
            command: self.command.words(values),
            replacements: self.replacements(values, run)?,
            environment: environment.0,
            streams,
        })?)
    }

    /// Saves the edited files in the run's folder, and pairs each with the file that it stands for. A notebook's cells
    /// go there too.
    pub(crate) fn replacements(
        &self,
        values: &Values,
        run: &RunFolder,
    ) -> Result<Vec<(PathBuf, PathBuf)>, Error> {
        let save = |(number, (file, contents)): (usize, (PathBuf, Vec<u8>))| {
            let copy = run.path.join(format!("edited-{number}"));
            Ok(fs::write(&copy, contents).map(|()| (copy, file))?)
        };
        let edited = self.command.edited_files(values)?;
        if let Some(notebook) = self.command.notebook(values) {
            let cells = serde_json::Value::from(edit::code_cells(&notebook, &edited)?);
            fs::write(run.path.join(file::CELLS), cells.to_string())?;
        }
        edited.into_iter().enumerate().map(save).collect()
    }

    /// What earlier runs have left for later ones of the same job.
    pub(crate) fn forget_earlier_runs(&self) -> Result<(), Error> {
        for pattern in [file::SURVEY, file::BROADCAST] {
            file::matching(self.scratch.shared(), pattern)?.into_iter().try_for_each(fs::remove_file)?;
        }
        Ok(())
    }

    /// Says how memfit's way of running the job may have made it fail.
    pub(crate) fn explain_failure(&self, output_tail: &str) -> Option<String> {
        let of_hub = self.hub.as_ref().and_then(|hub| hub.explain_failure(output_tail));
        of_hub.or_else(|| self.sandbox.explain_failure(output_tail))
    }

    pub(crate) fn keep_caveats(&self, run: &RunFolder) {
        let of_probe = run.records.iter().filter_map(|record| match record {
            Record::Caveat { code, details } => caveat::from_details(code, details),
            _ => None,
        });
        let of_card = self.card.observe().map(|seen| seen.guesses).unwrap_or_default();
        self.latest_caveats.replace(of_probe.chain(of_card).collect());
    }

    /// Adds what is known of a run to the error that ends the wait for it.
    pub(crate) fn give_up(&self, run: &mut RunFolder, error: Error) -> Error {
        let error = run.with_line(error);
        self.keep_caveats(run);
        error
    }

    pub(crate) fn check_time(&self) -> Result<(), Error> {
        match self.timeout {
            Some(timeout) if self.started.elapsed() > timeout => Err(Error::Timeout(timeout, None)),
            _ => Ok(()),
        }
    }

    /// Called while waiting for a trial: fails once the user or the clock has ended the wait.
    pub(crate) fn check_still_wanted(&mut self) -> Result<(), Error> {
        match self.signals.pending() {
            Some(caught) => Err(Error::Interrupted(caught.signal, None)),
            None => self.check_time(),
        }
    }
}
