//! The launcher's part: a socket at which the null GPU asks, one line each way.

use std::collections::HashMap;
use std::ffi::OsString;
use std::io::{self, BufRead, BufReader, Write};
use std::os::fd::OwnedFd;
use std::os::unix::net::{UnixListener, UnixStream};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::time::Duration;

use crate::kept::Kept;
use crate::{Answer, Question};

const SOCKET: &str = "cudnn";
/// A first answer loads a gigabyte, perhaps from a network's disk.
const PATIENCE: Duration = Duration::from_mins(2);
const MOST_STARTS: u32 = 3;

/// `folder` is the one that the service was started in.
pub fn ask(folder: &Path, question: &Question) -> Answer {
    let answer = || -> io::Result<Answer> {
        let line = exchange(&UnixStream::connect(folder.join(SOCKET))?, &serde_json::to_string(question)?)?;
        Ok(serde_json::from_str(&line)?)
    };
    answer().unwrap_or_else(|error| Err(format!("memfit could not be reached: {error}")))
}

pub(crate) fn send(mut stream: &UnixStream, line: &str) -> io::Result<()> {
    stream.write_all(format!("{line}\n").as_bytes())
}

fn receive(stream: &UnixStream) -> io::Result<String> {
    BufReader::new(stream).lines().next().unwrap_or_else(|| Err(io::ErrorKind::UnexpectedEof.into()))
}

fn exchange(stream: &UnixStream, line: &str) -> io::Result<String> {
    send(stream, line).and_then(|()| receive(stream))
}

/// Answers until it is dropped.
pub struct Service(PathBuf);

impl Service {
    /// `helper` must run [`crate::answer_until_closed`] on its standard input. It is given the job's library path.
    /// Answers are kept in `cache`.
    pub fn start(
        folder: &Path,
        cache: Option<PathBuf>,
        helper: impl Fn() -> Command + Send + 'static,
    ) -> io::Result<Self> {
        let path = folder.join(SOCKET);
        let listener = UnixListener::bind(&path)?;
        std::thread::Builder::new().spawn(move || serve(&listener, cache.as_deref(), &helper))?;
        Ok(Self(path))
    }

    /// Lets those who ask in `folder` reach it too.
    pub fn link_from(&self, folder: &Path) -> io::Result<()> {
        std::fs::hard_link(&self.0, folder.join(SOCKET))
    }
}

impl Drop for Service {
    fn drop(&mut self) {
        let _ = UnixStream::connect(&self.0).and_then(|stream| send(&stream, ""));
    }
}

fn serve(listener: &UnixListener, cache: Option<&Path>, command: &dyn Fn() -> Command) {
    let mut answers: HashMap<String, String> = HashMap::new();
    let mut helpers: HashMap<OsString, Helper> = HashMap::new();
    for job in listener.incoming().flatten() {
        // A trial may be ended at any moment.
        let Ok(line) = job.set_read_timeout(Some(PATIENCE)).and_then(|()| receive(&job)) else { continue };
        if line.is_empty() {
            return;
        }
        if !answers.contains_key(&line) {
            let Ok(Question { library: (file, path), .. }) = serde_json::from_str(&line) else { continue };
            let kept = cache.and_then(|cache| Kept::new(cache, file.as_ref(), &line));
            let ask = || {
                let answer = helpers.entry(file).or_default().answer(&line, || {
                    let mut command = command();
                    command.env("LD_LIBRARY_PATH", path);
                    command
                })?;
                if let (Some(kept), Ok(Answer::Ok(_))) = (&kept, serde_json::from_str(&answer)) {
                    kept.write(&answer);
                }
                io::Result::Ok(answer)
            };
            let answer = kept.as_ref().and_then(Kept::read).map_or_else(ask, Ok);
            let failure =
                |error| serde_json::json!({"Err": format!("the process that asks it failed: {error}")});
            answers.insert(line.clone(), answer.unwrap_or_else(|error| failure(error).to_string()));
        }
        let _ = send(&job, &answers[&line]);
    }
}

#[derive(Default)]
struct Helper {
    running: Option<(Child, UnixStream)>,
    starts: u32,
}

impl Helper {
    /// One graph may crash the library, and the next be answered.
    fn answer(&mut self, question: &str, command: impl FnOnce() -> Command) -> io::Result<String> {
        if self.running.is_none() && self.starts < MOST_STARTS {
            self.starts += 1;
            let (ours, theirs) = UnixStream::pair()?;
            ours.set_read_timeout(Some(PATIENCE))?;
            let mut command = command();
            command.stdin(OwnedFd::from(theirs)).stdout(Stdio::null()).stderr(Stdio::null()).process_group(0);
            self.running = Some((command.spawn()?, ours));
        }
        let (_, stream) = self.running.as_ref().ok_or_else(|| io::Error::other("it keeps ending"))?;
        exchange(stream, question).inspect_err(|_| self.end())
    }

    fn end(&mut self) {
        if let Some((mut child, _)) = self.running.take() {
            let _ = child.kill().and_then(|()| child.wait());
        }
    }
}

impl Drop for Helper {
    fn drop(&mut self) {
        self.end();
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{Node, Plan};

    fn question(kind: u32) -> Question {
        Question {
            library: Default::default(),
            device: String::new(),
            graph: Node { kind, ..Node::default() },
        }
    }

    fn serve_with(script: &'static str) -> (tempfile::TempDir, Service) {
        let folder = tempfile::tempdir().unwrap();
        let shell = move || {
            let mut command = Command::new("sh");
            command.args(["-c", script]);
            command
        };
        let service = Service::start(folder.path(), None, shell).unwrap();
        (folder, service)
    }

    #[test]
    fn a_question_is_put_to_the_library_once() {
        let (folder, _service) = serve_with(
            r#"n=0; while read -r _; do n=$((n + 1)); printf >&0 '{"Ok": [{"workspace_bytes": %s, %s}]}\n' $n \
               '"is_fallback": false, "numerical_notes": [], "behaviour_notes": []'; done"#,
        );
        for (kind, workspace_bytes) in [(1, 1), (2, 2), (1, 1)] {
            assert_eq!(
                ask(folder.path(), &question(kind)),
                Ok(vec![Plan { workspace_bytes, ..Plan::default() }])
            );
        }
    }

    #[test]
    fn a_helper_that_dies_gives_a_reason_each_time() {
        let (folder, _service) = serve_with("read -r _; kill -SEGV $$");
        for kind in 0..2 * MOST_STARTS {
            assert!(
                ask(folder.path(), &question(kind)).unwrap_err().contains("the process that asks it failed")
            );
        }
    }
}
