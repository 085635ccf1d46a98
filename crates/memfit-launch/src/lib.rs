//! Starts a job on the null GPU, protected and with the probe inside it, and reads what happened.

mod change;
mod command;
mod dry_run;
mod environment;
mod error;
mod installation;
pub mod limit;
mod output;
pub mod pool;
mod ranks;
mod records;
mod requests;
mod run;
mod session;
mod settings;
mod signals;
mod trials;
mod warm;

pub use change::{Change, ChangeKind};
pub use command::{JobCommand, PLACEHOLDER};
pub use dry_run::{DryRun, dry_run};
pub use environment::Environment;
pub use error::Error;
pub use installation::Installation;
pub use memfit_null_card::{CardSpec, MAX_DEVICES};
pub use memfit_sandbox::{Policy, run_stage_if_requested};
pub use ranks::{Rank, Ranks, WRONG_DEVICE};
pub use run::{Ending, Failure, OutOfMemory, Run, TrainingData};
pub use session::Session;
pub use settings::Steps;
pub use signals::{Caught, Signals, die_by_signal};
pub use trials::Trials;
