//! The imaginary card that all processes of one dry run share through a folder.
//!
//! The launcher [creates](NullCard::create) the card and [observes](NullCard::observe) it. The null GPU
//! [opens](NullCard::open) it in each process of the job and charges memory to that process's share.
//!
//! A share counts for as long as its process holds a record lock. The kernel drops that lock at exit or
//! `exec` and does not pass it on at `fork`, so nothing depends on clean-up or on process ids.

mod card;
mod layout;
mod locks;
mod notes;

use std::collections::BTreeSet;

pub use card::{Holder, NullCard};
pub use layout::MAX_DEVICES;
use memfit_protocol::Caveat;

/// The null GPU's file name.
pub const LIBRARY_FILE: &str = "libmemfit_null_gpu.so";

/// Names under which jobs open the driver. Each must lead to [`LIBRARY_FILE`] on the library path.
pub const LINK_NAMES: &[&str] = &["libcuda.so.1", "libcuda.so", "libnvidia-ml.so.1", "libnvidia-ml.so"];

/// What the card claims to be. All its devices are alike.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct CardSpec {
    pub name: String,
    pub capability: (u32, u32),
    pub multiprocessors: u32,
    pub total_bytes: u64,
    /// Overhead and margin, which show as already in use.
    pub held_bytes: u64,
    /// What cuDNN asks for in each convolution, in place of its own answer.
    pub workspace_bytes: Option<u64>,
    pub devices: u32,
    /// Allocations past the total succeed. The total stays true, and the free figure stops at 0.
    pub overcommit: bool,
    /// NCCL's communicators take an estimate of their buffers. If not, `held_bytes` allows for them.
    pub charges_nccl: bool,
}

/// What the job did to the card since it was created or reset.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Observations {
    /// A context or memory was made.
    pub used_cuda: bool,
    /// For each device, the peak of all processes together, without `held_bytes`.
    pub peak_bytes: Vec<u64>,
    /// The most that one process held of each.
    pub managed_bytes: u64,
    pub pinned_bytes: u64,
    /// The most that NCCL held of one device. It is part of `peak_bytes`.
    pub nccl_bytes: u64,
    /// Whether a process began to use the card while another that had was alive.
    pub was_shared: bool,
    /// Allocations that did not fit.
    pub refusals: u64,
    /// Functions that the job called and the null GPU lacks.
    pub missing_functions: Vec<String>,
    /// What the job depended on and the null GPU had to assume.
    pub guesses: Vec<Caveat>,
    /// The sizes of the workspaces that cuDNN offered.
    pub workspaces: BTreeSet<u64>,
    /// The first.
    pub refused_launch: Option<RefusedLaunch>,
}

/// A kernel's launch that no card would take.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct RefusedLaunch {
    /// Such as "blocks along y".
    pub what: String,
    pub asked: u64,
    pub most: u64,
}
