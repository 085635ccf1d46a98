//! The environment variables.

shared!(OF_THE_PROBE: &str {
    /// The run's folder.
    PROBE = "MEMFIT_PROBE",
    /// The rank of a distributed job that the run stands for.
    PROBE_RANK = "MEMFIT_PROBE_RANK",
    /// [`SCOUT`] or [`PARENT`].
    PROBE_ROLE = "MEMFIT_PROBE_ROLE",
    /// 1 in the processes of `vllm serve`.
    PROBE_SERVES = "MEMFIT_PROBE_SERVES",
    /// The user's: with 0, small values are not computed.
    PROBE_VALUES = "MEMFIT_PROBE_VALUES",
    /// What to say if a download fails, when the launcher does not read the job's output.
    OFFLINE_HINT = "MEMFIT_OFFLINE_HINT",
    /// The path of `memfit-hooks`.
    POOL_LIBRARY = "MEMFIT_POOL_LIBRARY",
    /// Set if the pool is also PyTorch's CUDA allocator.
    POOL_CUDA = "MEMFIT_POOL_CUDA",
    /// The folder in which each process of a real run leaves its [account](crate::pool).
    POOL_REPORT = "MEMFIT_POOL_REPORT",
    /// The most bytes of host tensors for each process.
    HOST_LIMIT = "MEMFIT_HOST_LIMIT",
});

shared!(ROLES: &str {
    /// The cold trial that lists its imports.
    SCOUT = "scout",
    /// The warm parent, which follows them.
    PARENT = "parent",
});

/// The null card's folder.
pub const NULL_CARD: &str = "MEMFIT_NULL_CARD";
/// The folder of a job under a limit, in each of its processes.
pub const LIMIT_JOB: &str = "MEMFIT_LIMIT_JOB";
/// The number of the inherited descriptor that keeps that job in the ledger.
pub const LIMIT_DESCRIPTOR: &str = "MEMFIT_LIMIT_DESCRIPTOR";
/// The user's: a folder for the ledger, in place of the machine's.
pub const LEDGER: &str = "MEMFIT_LEDGER";
/// For tests: every step runs, and a trial fails if one goes otherwise than its skip would have.
pub const CHECK_SKIPS: &str = "MEMFIT_CHECK_SKIPS";
/// The user's: every trial starts cold.
pub const NO_FORK: &str = "MEMFIT_NO_FORK";
/// The user's: the default of `--jobs`.
pub const JOBS: &str = "MEMFIT_JOBS";
