//! Starts a job on the null GPU, protected and with the probe inside it, and reads what happened.

mod bytecode;
mod cache;
mod cause;
mod command;
mod cudnn;
mod dry_run;
mod edit;
mod environment;
mod error;
mod folder;
mod hub;
mod installation;
mod lane;
mod lanes;
pub mod limit;
mod off_card;
mod output;
pub mod pool;
mod reach;
mod requests;
mod run;
mod session;
mod signals;
mod size_limit;
mod trials;
mod warm;

pub use cause::Cause;
pub use command::{JobCommand, Values};
pub use dry_run::{DryRun, dry_run};
pub use edit::Edit;
pub use environment::Environment;
pub use error::{Error, Unfinished};
pub use installation::Installation;
pub use memfit_null_card::{CardSpec, MAX_DEVICES};
pub use memfit_sandbox::Policy;
pub use off_card::OffCard;
pub use reach::{Extent, Steps};
pub use run::{Ending, Failure, Run, Stray, last_error};
pub use session::Session;
pub use signals::{Caught, Signals, die_by_signal};
pub use size_limit::SizeLimit;
pub use trials::{Trial, Trials};

/// Becomes a helper process and exits, if this process was started as one. Call it first in `main`.
pub fn run_stage_if_requested() {
    memfit_sandbox::run_stage_if_requested();
    cudnn::run_if_requested();
}
