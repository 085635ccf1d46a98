//! The process that starts one job, serves the launcher's requests, and ends all that the job began.
//!
//! It stays outside the job's namespaces and the launcher's process group, so that it survives
//! both to clean up.

use std::fs::{self, File};
use std::io::{self, BufReader, Read, Write};
use std::os::fd::AsRawFd;
use std::os::unix::net::UnixStream;
use std::sync::{Arc, Mutex};

use crate::error::Context;
use crate::protocol::{self, Event, Files, Plan, Request, StartFailure};
use crate::redirect::{Tracer, View};
use crate::snapshot::{Layer, PrivateFiles, Snapshot};
use crate::sys::lock;
use crate::{confine, downloads, overlay, scratch, sys, tree};

/// What the thread that serves the launcher shares with the one that waits for the job.
struct Supervised {
    plan: Plan,
    launcher: UnixStream,
    /// `None` once the command has ended, when its process ID may be someone else's.
    command: Option<i32>,
    was_signalled: bool,
    files: Option<PrivateFiles>,
    /// Keeps an overlay's root within reach.
    root: Option<File>,
    view: Option<Arc<Mutex<View>>>,
    mark: Option<(Snapshot, Option<View>)>,
}

pub fn run(launcher: UnixStream) -> io::Result<()> {
    let mut requests = BufReader::new(launcher.try_clone()?);
    let plan: Plan = protocol::receive(&mut requests)?;
    // The janitor waits for this lock.
    let scratch = File::open(&plan.scratch)?;
    let _ = scratch.lock_shared();
    let private = plan.private.clone();
    let outcome = supervise(plan, launcher, requests);
    end_descendants();
    outcome.and(tree::remove(&private))
}

fn supervise(plan: Plan, launcher: UnixStream, requests: BufReader<UnixStream>) -> io::Result<()> {
    rustix::process::set_child_subreaper(Some(rustix::process::getpid()))?;
    let (command, mut startup) = fork_command(&plan)?;
    sys::ignore_group_signals();
    let _ = rustix::process::setpgid(None, None);
    // The reader of a pipe must see its end when the job closes it.
    let null = File::options().read(true).write(true).open("/dev/null")?;
    rustix::stdio::dup2_stdin(&null)?;
    rustix::stdio::dup2_stdout(&null)?;

    let mut job = Supervised {
        plan,
        launcher,
        command: Some(command),
        was_signalled: false,
        files: None,
        root: None,
        view: None,
        mark: None,
    };
    let isolated = protocol::receive::<Result<(), String>>(&mut startup)
        .unwrap_or_else(|_| Err("the system killed the process that set it up".to_owned()));
    let mut tracer = match isolated.and_then(|()| job.attach(command).map_err(|e| e.to_string())) {
        Ok(tracer) => tracer,
        Err(reason) => return job.tell(&Event::Started(Err(StartFailure::Setup(reason)))),
    };
    startup.get_ref().write_all(b"go")?;

    let job = Arc::new(Mutex::new(job));
    let (announce, announced) = std::sync::mpsc::channel::<()>();
    let served = Arc::clone(&job);
    std::thread::Builder::new().spawn(move || {
        // The socket closes without a word when the command executes.
        let started = protocol::receive(&mut startup).map_or(Ok(()), Err);
        let _ = lock(&served).tell(&Event::Started(started));
        drop(announce);
        serve(&served, requests);
    })?;

    let status = loop {
        let (pid, status) = sys::wait_any(0).ok_or(io::ErrorKind::NotFound)?;
        if pid == command && !libc::WIFSTOPPED(status) {
            break status;
        }
        if let Some(tracer) = &mut tracer {
            tracer.resume(pid, status);
        }
    };
    let _ = announced.recv();
    let mut job = lock(&job);
    job.command = None;
    let left_none = !end_descendants();
    if let Some(files) = job.files.take() {
        downloads::keep(&job.plan, &files, status == 0 && left_none && !job.was_signalled);
    }
    job.root = None;
    job.tell(&if scratch::is_full(&job.plan.scratch) { Event::FilledDisk } else { Event::Ended(status) })
}

/// Forks the command, which isolates itself, reports, and waits for the word to go on.
fn fork_command(plan: &Plan) -> io::Result<(i32, BufReader<UnixStream>)> {
    let canary = File::create(plan.canary())?;
    let (ours, mut theirs) = UnixStream::pair()?;
    let command = sys::fork(|| {
        let isolated = confine::isolate(plan).map_err(|error| error.to_string());
        if protocol::send(&theirs, &isolated).and_then(|()| theirs.read_exact(&mut [0; 2])).is_ok() {
            let failure = match confine::lock_down(plan, &canary) {
                Ok(()) => confine::execute(plan),
                Err(error) => StartFailure::Setup(error.to_string()),
            };
            let _ = protocol::send(&theirs, &failure);
        }
    })?;
    Ok((command, BufReader::new(ours)))
}

/// Serves the launcher until it closes its socket or dies, then kills the command.
fn serve(job: &Mutex<Supervised>, mut requests: BufReader<UnixStream>) {
    while let Ok(request) = protocol::receive(&mut requests) {
        let mut job = lock(job);
        let done = match request {
            Request::Signal(signal) => {
                job.signal(signal);
                continue;
            }
            Request::Mark => job.mark(),
            Request::Restore => job.restore(),
        };
        let _ = job.tell(&Event::Done(done));
    }
    lock(job).signal(libc::SIGKILL);
}

impl Supervised {
    /// Gains access to the private files of the command, which has isolated itself.
    fn attach(&mut self, command: i32) -> io::Result<Option<Tracer>> {
        match self.plan.mechanism.files {
            Files::Overlay => {
                let root = File::open(format!("/proc/{command}/root"))?;
                self.files = Some(PrivateFiles {
                    view: format!("/proc/self/fd/{}", root.as_raw_fd()).into(),
                    layers: serde_json::from_slice(&fs::read(overlay::layer_list(&self.plan))?)?,
                });
                self.root = Some(root);
            }
            Files::Redirect => {
                let tracer = Tracer::attach(&self.plan, command).context("tracing the job")?;
                let upper = self.plan.redirected_files();
                let layer = Layer { at: "/".into(), upper: upper.clone(), shows_real_files: false };
                self.files = Some(PrivateFiles { view: upper, layers: vec![layer] });
                self.view = Some(Arc::clone(&tracer.view));
                return Ok(Some(tracer));
            }
            Files::Real => {}
        }
        Ok(None)
    }

    fn tell(&self, event: &Event) -> io::Result<()> {
        protocol::send(&self.launcher, event)
    }

    fn signal(&mut self, signal: i32) {
        if let Some(command) = self.command {
            self.was_signalled = true;
            sys::kill(command, signal);
        }
    }

    fn mark(&mut self) -> bool {
        let store = self.plan.private.join("mark");
        let view = self.view.as_deref().map(lock);
        let snapshot = self.files.as_ref().and_then(|files| Snapshot::take(files, &store).ok());
        self.mark = snapshot.map(|snapshot| (snapshot, view.as_deref().cloned()));
        self.mark.is_some()
    }

    fn restore(&mut self) -> bool {
        let (Some(files), Some((snapshot, marked))) = (&self.files, &mut self.mark) else { return false };
        downloads::keep(&self.plan, files, false);
        let mut view = self.view.as_deref().map(lock);
        if let (Some(view), Some(marked)) = (&mut view, marked) {
            view.clone_from(marked);
        }
        snapshot.restore(files).is_ok()
    }
}

/// Kills every descendant, and says whether any was alive. Orphans become this process's children, so each round
/// finds the next.
fn end_descendants() -> bool {
    let mut killed_some = false;
    while let Some((changed, _)) = sys::wait_any(libc::WNOHANG) {
        if changed == 0 {
            children().for_each(|child| sys::kill(child, libc::SIGKILL));
            sys::wait_any(0);
            killed_some = true;
        }
    }
    killed_some
}

fn children() -> impl Iterator<Item = i32> {
    let this_process = std::process::id().to_string();
    fs::read_dir("/proc").into_iter().flatten().flatten().filter_map(move |entry| {
        let pid = entry.file_name().to_str()?.parse().ok()?;
        let stat = fs::read(entry.path().join("stat")).ok()?;
        // The parent follows the name, which may hold anything, and the state.
        let parent = stat.rsplit(|&byte| byte == b')').next()?.split(|&byte| byte == b' ').nth(2)?;
        (parent == this_process.as_bytes()).then_some(pid)
    })
}
