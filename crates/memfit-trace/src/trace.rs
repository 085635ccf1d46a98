//! The one record of a job's memory, whether it came from a run, a snapshot or a saved file.

use std::fmt;

use memfit_protocol::recording::{Form, Segment};
use memfit_protocol::{Caveat, Coverage, HostParts, PeakAt};
use serde::{Deserialize, Serialize};

use crate::{Evidence, StackId, Stacks};

/// A position in [`DeviceTrace::events`]. What holds "at" a position holds before that event.
pub type EventIndex = u32;
/// A position in [`DeviceTrace::allocations`].
pub type AllocationId = u32;
/// A position in [`Trace::modules`].
pub type ModuleId = u32;

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Trace {
    pub about: About,
    pub devices: Vec<DeviceTrace>,
    pub stacks: Stacks,
    /// Dotted names, such as `layer1.0.conv1`.
    pub modules: Vec<String>,
    pub forms: Vec<Form>,
    pub evidence: Vec<Evidence>,
}

/// Where a trace came from, and what it could not see.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct About {
    /// The job's command. A snapshot has none.
    pub command: Vec<String>,
    /// Such as `PyTorch 2.5.1`.
    pub framework: Option<String>,
    pub card: Option<Card>,
    /// Present when memfit ran the job, and so looked for the holders of its tensors.
    pub coverage: Option<Coverage>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub peak_at: Option<PeakAt>,
    /// The RAM that a real run would hold, and `--host-memory`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub host: Option<HostParts>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub host_memory_bytes: Option<u64>,
    /// The variable of PyTorch's allocator as the job had it, such as `PYTORCH_ALLOC_CONF=max_split_size_mb:64`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub allocator_settings: Option<String>,
    pub caveats: Vec<Caveat>,
    /// Sentences worth knowing that call for no change.
    pub notes: Vec<String>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Card {
    pub name: String,
    pub total_bytes: u64,
    /// The allowance for the CUDA context and libraries.
    pub overhead_bytes: u64,
}

impl Card {
    /// What the job's allocator can have.
    pub fn budget_bytes(&self) -> u64 {
        self.total_bytes.saturating_sub(self.overhead_bytes)
    }
}

/// In JSON, a GPU is its number and the host is `"cpu"`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Device {
    #[serde(rename = "cpu")]
    Host,
    #[serde(untagged)]
    Cuda(u32),
}

impl Default for Device {
    fn default() -> Self {
        Self::Cuda(0)
    }
}

impl fmt::Display for Device {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Host => formatter.write_str("host RAM"),
            Self::Cuda(index) => write!(formatter, "GPU {index}"),
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Category {
    Parameters,
    Gradients,
    Optimizer,
    Activations,
    Inputs,
    Temporaries,
    Other,
}

impl Category {
    /// In the order of reports. A category's position here is its number in saved traces.
    pub const ALL: [Self; 7] = [
        Self::Parameters,
        Self::Gradients,
        Self::Optimizer,
        Self::Activations,
        Self::Inputs,
        Self::Temporaries,
        Self::Other,
    ];

    /// Its key in JSON.
    pub fn name(self) -> &'static str {
        ["parameters", "gradients", "optimizer", "activations", "inputs", "temporaries", "other"]
            [self as usize]
    }
}

/// What happened on one device. Make it with a [`DeviceBuilder`](crate::DeviceBuilder).
#[derive(Clone, Debug, Default, PartialEq)]
pub struct DeviceTrace {
    pub device: Device,
    pub events: Vec<Event>,
    pub allocations: Vec<Allocation>,
    /// What the events about segments and failed requests refer to.
    pub extents: Vec<Extent>,
    /// Changes of category, in the order of their events.
    pub relabels: Vec<Relabel>,
    /// In the order of their allocations.
    pub described: Vec<Described>,
    pub outline: Outline,
}

/// All that is known of a device besides its events.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Outline {
    /// The segments before the first event and after the last, by address.
    pub start: Vec<Segment>,
    pub end: Vec<Segment>,
    /// Where each optimizer step ended, in order.
    pub steps: Vec<EventIndex>,
    /// In order. Each lasts until the next.
    pub phases: Vec<Phase>,
    /// The events and the segments contradict each other.
    pub inconsistent: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Event {
    Allocate(AllocationId),
    /// The tensor died. Its block is out of use until [`Event::Free`], since another stream may need it.
    FreeRequested(AllocationId),
    Free(AllocationId),
    /// The number is a position in [`DeviceTrace::extents`].
    Segment(SegmentAction, u32),
    /// The extent's size is the failed request, and its address the bytes that were free on the device.
    OutOfMemory(u32),
    /// An event that moves no memory.
    Marker,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum SegmentAction {
    Allocate,
    Free,
    /// Pages of an expandable segment.
    Map,
    Unmap,
}

impl SegmentAction {
    /// Whether it takes memory from the card, or else gives it back.
    pub fn takes(self) -> bool {
        matches!(self, Self::Allocate | Self::Map)
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Extent {
    pub address: u64,
    pub size: u64,
    pub stream: u64,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Allocation {
    pub address: u64,
    /// What was asked for.
    pub bytes: u64,
    /// The size of its block where the recording gives it, and otherwise 0.
    pub block_bytes: u64,
    pub stream: u64,
    pub stack: StackId,
    pub module: Option<ModuleId>,
    /// As recorded, until a [`Relabel`] changes it. Where there is none, analysis infers it.
    pub category: Option<Category>,
    /// It was live before the first event.
    pub predates: bool,
}

/// What the tensor in an allocation is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Described {
    pub allocation: AllocationId,
    /// A position in [`Trace::forms`].
    pub form: u32,
}

/// From `event` on, the allocation is in this category.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Relabel {
    pub event: EventIndex,
    pub allocation: AllocationId,
    pub category: Category,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Phase {
    pub event: EventIndex,
    /// `setup`, `forward`, `backward`, `optimizer` or `evaluation`. Others are shown as they are.
    pub name: String,
}
