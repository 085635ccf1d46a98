//! **A step is skipped only if an earlier one with the same inputs ran, and its allocations are then replayed.**
//!
//! The inputs are all that the step could read, and the allocator is one of them. A step counts as seen once it
//! has run in the segments that the allocator has now, with as much in use, and has left them as it found them.
//! To replay it is then to hand back its outputs and gradients, however often it comes. What cannot be keyed
//! runs, and [`Why`] names the reason.
//!
//! The job's side turns each call of a model, backward pass and update into an [`Event`], and does as the
//! [`Follower`] says. Nothing here knows of Python or does any I/O. `docs/following.md` has a worked example.

mod bounds;
mod event;
mod follower;
mod growth;
mod log;
mod progress;
mod seen;
mod site;

pub use bounds::Bounds;
pub use event::{Event, Kind, Obstacle, Reading, Why};
pub use follower::{Follower, Order};
pub use growth::Rate;
pub use progress::{Pass, Phase, Progress};
