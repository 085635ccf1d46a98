//! Answers memfit's questions, as plain structs with their caveats. It prints nothing.

pub mod calibrate;
mod card;
mod dry_run;
pub mod explain;
mod failure;
pub mod fit;
mod job;
pub mod model;
mod off_card;
mod progress;
pub mod run;
pub mod top;
mod trial_row;

pub use card::{CardChoice, HOST_NAME};
pub use dry_run::dry_run;
pub use failure::{ErrorReport, Failure, Fault, Known};
pub use job::Job;
pub use off_card::{HOST_RAM, OffCardUse};
pub use progress::{Progress, SoFar};
pub use trial_row::{TrialRow, largest_fit};
