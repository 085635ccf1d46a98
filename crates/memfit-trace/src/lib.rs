//! What a run recorded, as plain data.

mod builder;
mod evidence;
mod stacks;
mod summary;
mod trace;
mod workload;

pub use builder::{DeviceBuilder, LiveBlock};
pub use evidence::{Evidence, FindingKind, Needless};
pub use stacks::{Frame, StackId, Stacks};
pub use summary::{Caveat, Coverage, Peaks};
pub use trace::{
    About, Allocation, AllocationId, Card, Category, Device, DeviceTrace, Event, EventIndex, Extent,
    ModuleId, Outline, Phase, Relabel, Segment, SegmentAction, Trace,
};
pub use workload::{Request, TieBreak, Workload};
