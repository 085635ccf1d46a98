//! Gives a job a private view of the files without any privilege or namespace.
//!
//! A seccomp filter stops the job at each system call that names a file, and the supervisor, as its
//! tracer, points the call at a private copy. This covers static programs, inline system calls and
//! children with an empty environment alike. The filter refuses calls that it does not know, and
//! those that it stops fail if the tracer is gone. Landlock, where there is one, stands behind both.

mod calls;
mod changes;
mod files;
mod listing;
mod resolve;
mod sockets;
mod tracee;
mod view;

use std::collections::HashMap;
use std::ffi::OsStr;
use std::fs::Permissions;
use std::io;
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::Path;
use std::sync::{Arc, Mutex};

use crate::protocol::Plan;
use crate::sys::lock;
use crate::{network, sys};
use calls::Call;
pub use calls::install_filter;
use tracee::{Registers, Tracee};
pub use view::View;

/// What becomes of a system call.
enum Verdict {
    Proceed,
    /// The supervisor has done it, with this result.
    Return(i64),
    Rewrite(Rewrite),
}

#[derive(Default)]
struct Rewrite {
    /// Another system call to make instead.
    number: Option<i64>,
    /// Arguments to replace, by position.
    values: Vec<(usize, u64)>,
    /// Arguments to point at new bytes, by position.
    buffers: Vec<(usize, Vec<u8>)>,
    /// If the call succeeds, the result to report instead.
    result: Option<i64>,
    /// If the call succeeds, bytes to write at an address.
    patch: Option<(u64, Vec<u8>)>,
}

impl Rewrite {
    fn path(position: usize, path: impl AsRef<OsStr>) -> Self {
        let bytes = [path.as_ref().as_encoded_bytes(), b"\0"].concat();
        Self { buffers: vec![(position, bytes)], ..Self::default() }
    }
}

fn errno(code: i32) -> io::Error {
    io::Error::from_raw_os_error(code)
}

pub struct Tracer {
    pub view: Arc<Mutex<View>>,
    listings: listing::Listings,
    sockets: sockets::Sockets,
    has_landlock: bool,
    /// Rewritten calls in progress, with the registers that their threads expect back.
    pending: HashMap<i32, (Registers, Rewrite)>,
}

impl Tracer {
    /// Starts to trace `command` and all its descendants. Only this thread may call `resume`.
    pub fn attach(plan: &Plan, command: i32) -> io::Result<Self> {
        let mut view = View::create(plan.redirected_files(), plan.shared.clone())?;
        if !plan.allow_network
            && let Ok(hosts) = Path::new(network::HOSTS).canonicalize()
        {
            view.provide(&hosts, &network::hosts_file())?;
        }
        // The real file may be another user's, which the job could not replace.
        for (_, target) in &plan.replacements {
            view.provide(target.as_ref(), &[])?;
            let mode = Path::new(target).metadata()?.mode() | 0o600;
            std::fs::set_permissions(view.private(target.as_ref()), Permissions::from_mode(mode))?;
        }
        Tracee(command).seize()?;
        let shares_network = !plan.mechanism.has_own_network;
        Ok(Self {
            view: Arc::new(Mutex::new(view)),
            listings: listing::Listings::default(),
            sockets: sockets::Sockets::new(!plan.allow_network, shares_network),
            has_landlock: plan.mechanism.landlock,
            pending: HashMap::new(),
        })
    }

    /// Deals with a thread's wait status, and lets the thread go on if it had stopped.
    pub fn resume(&mut self, thread: i32, status: i32) {
        let tracee = Tracee(thread);
        if !libc::WIFSTOPPED(status) {
            self.pending.remove(&thread);
            return;
        }
        let resumed = match (status >> 16, libc::WSTOPSIG(status)) {
            (libc::PTRACE_EVENT_SECCOMP, _) => self.enter_call(tracee),
            (0, signal) if signal == libc::SIGTRAP | 0x80 => self.leave_call(tracee),
            (0, signal) => tracee.proceed(signal),
            (libc::PTRACE_EVENT_STOP, signal) if signal != libc::SIGTRAP => tracee.stay_stopped(),
            (libc::PTRACE_EVENT_EXEC, _) => {
                self.pending.remove(&thread);
                tracee.proceed(0)
            }
            _ => tracee.proceed(0),
        };
        if resumed.is_err_and(|error| error.raw_os_error() != Some(libc::ESRCH)) {
            sys::kill(thread, libc::SIGKILL);
        }
    }

    fn enter_call(&mut self, tracee: Tracee) -> io::Result<()> {
        let original = tracee.registers()?;
        let result = match self.judge(tracee, &original) {
            Ok(Verdict::Proceed) => return tracee.proceed(0),
            Ok(Verdict::Return(result)) => Ok(result),
            Ok(Verdict::Rewrite(rewrite)) => match apply(tracee, original, &rewrite) {
                Ok(()) => {
                    self.pending.insert(tracee.0, (original, rewrite));
                    return tracee.proceed_to_return();
                }
                Err(error) => Err(error),
            },
            Err(error) => Err(error),
        };
        let mut skipped = original;
        skipped.set_number(-1);
        skipped
            .set_result(result.unwrap_or_else(|error| -i64::from(error.raw_os_error().unwrap_or(libc::EIO))));
        tracee.set_registers(&skipped)?;
        tracee.proceed(0)
    }

    fn judge(&mut self, tracee: Tracee, registers: &Registers) -> io::Result<Verdict> {
        let arguments = registers.arguments();
        let view = &mut lock(&self.view);
        let mut request = files::Request { tracee, arguments, view, has_landlock: self.has_landlock };
        match calls::describe(registers.number()) {
            Some(Call::File(call)) => request.judge(call),
            Some(Call::List) => self.listings.read(&request),
            Some(Call::Socket(call)) => self.sockets.judge(&mut request, call),
            None => Ok(Verdict::Proceed),
        }
    }

    fn leave_call(&mut self, tracee: Tracee) -> io::Result<()> {
        if let Some((mut original, rewrite)) = self.pending.remove(&tracee.0) {
            let mut result = tracee.registers()?.result();
            if result >= 0 {
                result = rewrite.result.unwrap_or(result);
                if let Some((address, bytes)) = rewrite.patch {
                    tracee.write(address, &bytes)?;
                }
            }
            // Programs rely on system calls to leave their arguments alone, and so do restarts.
            original.set_result(result);
            tracee.set_registers(&original)?;
        }
        tracee.proceed(0)
    }
}

fn apply(tracee: Tracee, mut registers: Registers, rewrite: &Rewrite) -> io::Result<()> {
    let mut address = registers.free_stack();
    for (position, bytes) in &rewrite.buffers {
        address = address.wrapping_sub(bytes.len() as u64) & !7;
        tracee.write(address, bytes)?;
        registers.set_argument(*position, address);
    }
    for &(position, value) in &rewrite.values {
        registers.set_argument(position, value);
    }
    if let Some(number) = rewrite.number {
        registers.set_number(number);
    }
    tracee.set_registers(&registers)
}
