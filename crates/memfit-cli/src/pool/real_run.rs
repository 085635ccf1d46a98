//! The pool's part in `memfit run`: its flags, what the job needs, and the account afterwards.

use std::ffi::OsString;
use std::path::PathBuf;

use memfit_device::{MIB, Size, parse_size};
use memfit_launch::{Environment, Error, pool};
use memfit_report::pool::{CudaPoolReport, HostReport, PoolReport};
use memfit_sandbox::Scratch;
use memfit_trace::Caveat;

use super::accounts::{self, Account, HOST};
use super::{AllocatorArgument, leaks};
use crate::failure::{Exit, Failure};

/// The pool takes memory a page of this size at a time.
const SMALLEST_LIMIT: u64 = 2 * MIB;

#[derive(Clone, clap::Args)]
#[command(next_help_heading = "Pool")]
pub struct PoolArguments {
    /// The most RAM for the tensors of each PyTorch process; past it, the job gets an out-of-memory error
    #[arg(long, value_name = "SIZE", value_parser = parse_size, allow_hyphen_values = true)]
    host_limit: Option<u64>,
    #[command(flatten)]
    allocator: AllocatorArgument,
    /// Exit with code 1 if a job that otherwise succeeded leaked tensors
    #[arg(long)]
    fail_on_leak: bool,
}

/// Keep it until the job has ended.
pub struct PooledRun {
    arguments: PoolArguments,
    accounts: PathBuf,
    _scratch: Scratch,
}

pub struct PoolOutcome {
    pub host: HostReport,
    pub caveats: Vec<Caveat>,
    /// The pool could not do what was asked of it. This goes before the job's own exit code.
    pub failure: Option<Failure>,
    /// `--fail-on-leak` was given and there is a leak: a job that succeeded exits with 1.
    pub fails_for_leak: bool,
}

impl PoolArguments {
    /// Adds what the job needs to `environment`.
    pub fn prepare(&self, command: &[OsString], environment: &mut Environment) -> Result<PooledRun, Failure> {
        if self.host_limit.is_some_and(|limit| limit < SMALLEST_LIMIT) {
            let message = format!("--host-limit must be at least {}; raise it", Size(SMALLEST_LIMIT));
            return Err(Failure::bad_input("usage", message));
        }
        if let Some(option) = isolating_option(command).filter(|_| self.needs_probe()) {
            let message = format!(
                "Python's -{option} option keeps out the probe that --allocator memfit and --fail-on-leak need; \
                 leave it out"
            );
            return Err(Failure::bad_input("no-probe", message));
        }
        let host_limit = self.host_limit.into_iter().chain(pool::inherited_host_limit()).min();
        let scratch = Scratch::create().map_err(Error::from)?;
        let accounts = scratch.shared().join("accounts");
        let cuda = self.allocator.is_memfit();
        pool::add_to_real_run(environment, scratch.shared(), &accounts, host_limit, cuda)?;
        self.allocator.warn();
        Ok(PooledRun { arguments: Self { host_limit, ..*self }, accounts, _scratch: scratch })
    }

    fn needs_probe(&self) -> bool {
        self.allocator.is_memfit() || self.fail_on_leak
    }
}

/// The option by which a Python command ignores `PYTHONPATH` or `sitecustomize`, if it has one.
fn isolating_option(command: &[OsString]) -> Option<char> {
    let (program, arguments) = command.split_first()?;
    std::path::Path::new(program).file_name()?.to_str().filter(|name| name.starts_with("python"))?;
    let options = arguments.iter().map_while(|word| word.to_str()?.strip_prefix('-'));
    // What follows one of these letters is a value or a program.
    let mut letters = options.flat_map(str::chars).take_while(|letter| !"cmWX-".contains(*letter));
    letters.find(|letter| "IES".contains(*letter))
}

impl PooledRun {
    /// Reads what the job's processes left behind.
    pub fn finish(self) -> PoolOutcome {
        let (accounts, attach_failure) = accounts::read_all(&self.accounts);
        let mut caveats = self.caveats(&accounts);
        let needed = self.arguments.host_limit.is_some() || self.arguments.needs_probe();
        let failure = match attach_failure {
            Some(reason) if needed => Some(Failure::new(Exit::OwnFailure, "pool-not-attached", reason)),
            Some(reason) => {
                caveats.push(Caveat::new("pool-not-attached", reason));
                None
            }
            None => None,
        };
        let pools = accounts.iter().map(|account| account.gauges.len()).max().unwrap_or(0);
        let mut host = HostReport {
            pool: summarise(&accounts, HOST).unwrap_or_default(),
            processes: accounts.len(),
            cuda_pools: (1..pools)
                .filter_map(|pool| {
                    Some(CudaPoolReport { device: pool - 1, pool: summarise(&accounts, pool)? })
                })
                .collect(),
        };
        host.pool.limit_bytes = self.arguments.host_limit.or(host.pool.limit_bytes);
        let fails_for_leak = self.arguments.fail_on_leak && host.leaked_bytes() > 0;
        PoolOutcome { host, caveats, failure, fails_for_leak }
    }

    fn caveats(&self, accounts: &[Account]) -> Vec<Caveat> {
        let limited = self.arguments.host_limit.is_some();
        let conditions = [
            (
                accounts.is_empty() && (limited || self.arguments.needs_probe()),
                "no-pytorch",
                "No PyTorch process reported, so --host-limit, --allocator and --fail-on-leak had nothing to \
                 act on. A wrapper that replaces PYTHONPATH and LD_PRELOAD keeps memfit out.",
            ),
            (
                !accounts.is_empty(),
                "outside-pool",
                "The host figures are PyTorch's tensors. The interpreter, numpy buffers, shared memory and \
                 forked loader workers come on top.",
            ),
            (
                accounts.len() > 1 && limited,
                "limit-per-process",
                "--host-limit held for each PyTorch process, and not for their sum.",
            ),
            (
                accounts.iter().any(|account| account.ending.is_none()),
                "leaks-not-checked",
                "A process was not checked for leaks: it was killed, left by os._exit, or ran without the probe.",
            ),
            (
                accounts.iter().filter_map(|account| account.ending.as_ref()).any(|end| !end.searched_all),
                "holders-not-searched",
                "A process had too many Python objects to search, so tensors out of reach were not looked for.",
            ),
        ];
        let met = conditions.into_iter().filter(|(is_met, ..)| *is_met);
        met.map(|(_, code, message)| Caveat::new(code, message))
            .chain(self.arguments.allocator.caveat())
            .collect()
    }
}

/// The figures of the process with the highest peak in `pool`, and the leaks and refusals of all.
fn summarise(accounts: &[Account], pool: usize) -> Option<PoolReport> {
    let mut reports: Vec<_> = accounts.iter().filter_map(|account| leaks::report(account, pool)).collect();
    reports.sort_by_key(|report| report.peak_live_bytes);
    let mut whole = reports.pop()?;
    for other in reports {
        whole.peak_held_bytes = whole.peak_held_bytes.max(other.peak_held_bytes);
        whole.refusals += other.refusals;
        whole.leaked_bytes += other.leaked_bytes;
        whole.leaks.extend(other.leaks);
    }
    Some(whole)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_interpreters_own_options_isolate() {
        let option = |line: &str| isolating_option(&line.split(' ').map(Into::into).collect::<Vec<_>>());
        assert_eq!(option("/usr/bin/python3 -u -I train.py"), Some('I'));
        assert_eq!(option("python -uE train.py"), Some('E'));
        for line in ["python train.py -I", "python -mSolver -I", "python -WIgnore x.py", "grep -E x"] {
            assert_eq!(option(line), None, "{line}");
        }
    }
}
