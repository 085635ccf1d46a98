//! Answers memfit's questions, as plain structs with their caveats. It prints nothing.

pub mod calibrate;
mod card;
mod dry_run;
pub mod explain;
mod failure;
pub mod fit;
mod job;
mod off_card;
pub mod run;
pub mod top;
mod trial_row;

pub use card::{CardChoice, HOST_NAME};
pub use dry_run::dry_run;
pub use failure::{ErrorReport, Failure, Fault};
pub use job::{Job, Progress};
pub use off_card::{HOST_RAM, OffCardUse};
pub use trial_row::{TrialRow, largest_fit};
