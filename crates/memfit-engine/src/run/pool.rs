//! The pool's part in a real run: what the job needs, and the account afterwards.

use std::ffi::OsString;
use std::path::PathBuf;

use memfit_analysis::findings::leaks::summarise;
use memfit_analysis::recording::accounts::{self, Account};
use memfit_device::{MIB, Size};
use memfit_launch::{Environment, Error, pool};
use memfit_protocol::pool::HOST;
use memfit_protocol::{Caveat, caveat};
use memfit_sandbox::Scratch;

use super::report::{CudaPoolReport, HostReport};
use crate::failure::{Failure, Fault};
use crate::progress::Progress;

/// The pool takes memory a page of this size at a time.
const SMALLEST_LIMIT: u64 = 2 * MIB;

#[derive(Clone, Copy)]
pub struct PoolRequest {
    /// For the tensors of each PyTorch process.
    pub host_limit: Option<u64>,
    pub on_cuda_pool: bool,
    /// A job that succeeded and leaked then exits with 1.
    pub fail_on_leak: bool,
}

/// Keep it until the job has ended.
pub struct PooledRun {
    request: PoolRequest,
    accounts: PathBuf,
    _scratch: Scratch,
}

pub struct PoolOutcome {
    pub host: HostReport,
    pub caveats: Vec<Caveat>,
    /// The pool could not do what was asked of it. This goes before the job's own exit code.
    pub failure: Option<Failure>,
}

impl PoolRequest {
    /// Adds what the job needs to `environment`.
    pub(super) fn prepare(
        &self,
        command: &[OsString],
        environment: &mut Environment,
        progress: &dyn Progress,
    ) -> Result<PooledRun, Failure> {
        if self.host_limit.is_some_and(|limit| limit < SMALLEST_LIMIT) {
            let message = format!("--host-limit must be at least {}; raise it", Size(SMALLEST_LIMIT));
            return Err(Failure::usage(message));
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
        pool::add_to_real_run(environment, scratch.shared(), &accounts, host_limit, self.on_cuda_pool)?;
        if self.on_cuda_pool {
            progress.warn(&caveat::allocator_untested().message);
        }
        Ok(PooledRun { request: Self { host_limit, ..*self }, accounts, _scratch: scratch })
    }

    fn needs_probe(&self) -> bool {
        self.on_cuda_pool || self.fail_on_leak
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
        let needed = self.request.host_limit.is_some() || self.request.needs_probe();
        let failure = match attach_failure {
            Some(reason) if needed => Some(Failure::new(Fault::NoAnswer, "pool-not-attached", reason)),
            Some(reason) => {
                caveats.push(caveat::pool_not_attached(reason));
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
        host.pool.limit_bytes = self.request.host_limit.or(host.pool.limit_bytes);
        PoolOutcome { host, caveats, failure }
    }

    fn caveats(&self, accounts: &[Account]) -> Vec<Caveat> {
        let limited = self.request.host_limit.is_some();
        let mut endings = accounts.iter().map(|account| account.ending.as_ref());
        let caveats = [
            (accounts.is_empty() && (limited || self.request.needs_probe())).then(caveat::no_pytorch),
            (!accounts.is_empty()).then(caveat::outside_pool_of_run),
            (accounts.len() > 1 && limited).then(caveat::limit_per_process),
            endings.clone().any(|ending| ending.is_none()).then(caveat::leaks_not_checked),
            endings
                .any(|ending| ending.is_some_and(|end| !end.searched_all))
                .then(caveat::holders_not_searched),
            self.request.on_cuda_pool.then(caveat::allocator_untested),
        ];
        caveats.into_iter().flatten().collect()
    }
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
