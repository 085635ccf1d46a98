//! `memfit run`: its flags and its report, which goes to standard error since standard output is the job's.

use std::ffi::OsString;
use std::io::{Write, stderr};
use std::os::unix::process::ExitStatusExt;
use std::path::PathBuf;

use memfit_device::{Limit, parse_size};
use memfit_engine::run::{Outcome, PoolRequest, Request};
use memfit_engine::{Failure, Fault};
use memfit_launch::limit::{self, HeldSignals};
use memfit_protocol::caveat::OVERHEAD_ESTIMATED;
use memfit_report::{Text, to_json};

use crate::destination::{Destination, Kind, files_of};
use crate::exit::Exit;
use crate::job::AllocatorArgument;
use crate::output::note;
use crate::terminal::Terminal;

#[derive(clap::Args)]
#[command(after_help = "Limits are cooperative: they stop mistakes, and are no security boundary.\n\n\
                        Example:\n  memfit run --limit 1GiB -- python serve.py")]
pub struct Arguments {
    /// The job's share of each card, for all its processes together, such as 2GiB or 25%
    #[arg(long, value_name = "SIZE|PERCENT", allow_hyphen_values = true)]
    limit: Option<Limit>,
    /// What each process's CUDA context takes of the limit [default: the card's estimate]
    #[arg(long, value_name = "SIZE", value_parser = parse_size, allow_hyphen_values = true)]
    overhead: Option<u64>,
    /// If other jobs have booked the card, wait for room and do not fail
    #[arg(long, requires = "limit")]
    wait: bool,
    /// Write the report to this file as JSON, on failure too
    #[arg(long, value_name = "FILE")]
    report: Option<PathBuf>,
    /// The job, as you would start it
    #[arg(value_name = "COMMAND", trailing_var_arg = true)]
    command: Vec<OsString>,
    #[command(flatten)]
    pool: PoolArguments,
}

#[derive(clap::Args)]
#[command(next_help_heading = "Pool")]
struct PoolArguments {
    /// The most RAM for the tensors of each PyTorch process; past it, the job gets an out-of-memory error
    #[arg(long, value_name = "SIZE", value_parser = parse_size, allow_hyphen_values = true)]
    host_limit: Option<u64>,
    #[command(flatten)]
    allocator: AllocatorArgument,
    /// Exit with code 1 if a job that otherwise succeeded leaked tensors
    #[arg(long)]
    fail_on_leak: bool,
}

pub fn run(arguments: &Arguments) -> Result<Exit, Failure> {
    let PoolArguments { host_limit, allocator, fail_on_leak } = arguments.pool;
    let request = Request {
        command: &arguments.command,
        share: limit::Request { limit: arguments.limit, overhead_bytes: arguments.overhead },
        wait: arguments.wait,
        table: memfit_report::job_table,
        pool: PoolRequest { host_limit, on_cuda_pool: allocator.is_memfit(), fail_on_leak },
    };
    let inputs = files_of(&arguments.command);
    let prepare = |path: &PathBuf| Destination::prepare(path, Kind::Report, &inputs, false);
    arguments.report.as_ref().map(prepare).transpose()?;
    let signals = HeldSignals::hold();
    let (outcome, mut result) = memfit_engine::run::run(&request, &signals, &Terminal::default());
    print(&outcome);
    if let Some(path) = &arguments.report {
        // Checked anew, since the job may have made a file of that name.
        let json = to_json(&outcome.report, &outcome.caveats) + "\n";
        let written = prepare(path).and_then(|file| file.write(|sink| sink.write_all(json.as_bytes())));
        let written = written
            .map_err(|failure| Failure::new(Fault::NoAnswer, &failure.error.code, failure.error.message));
        result = result.and_then(|status| written.map(|()| status));
    }
    match &result {
        Ok(status) => status.signal().into_iter().for_each(|signal| signals.release(signal)),
        Err(Failure { fault: Fault::Interrupted(signal), .. }) => signals.release(*signal),
        Err(_) => {}
    }
    result.map(Exit::Job)
}

fn print(Outcome { report, caveats }: &Outcome) {
    report.devices.iter().filter(|device| device.was_used()).for_each(|device| note(&device.text()));
    if let Some(host) = &report.host {
        let _ = write!(stderr(), "{}", host.text());
    }
    // The line for each card gives the overhead already.
    caveats
        .iter()
        .filter(|caveat| caveat.code != OVERHEAD_ESTIMATED)
        .for_each(|caveat| note(&caveat.message));
}
