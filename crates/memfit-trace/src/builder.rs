//! Turns an allocator's events, which name addresses, into a device's trace, which names allocations.

use std::collections::BTreeMap;

use foldhash::HashMap;

use crate::{
    Allocation, AllocationId, Device, DeviceTrace, Event, EventIndex, Extent, Segment, SegmentAction, StackId,
};

const SMALL_SEGMENT: u64 = 2 << 20;

/// A block that was in use after the last event.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct LiveBlock {
    pub address: u64,
    pub bytes: u64,
    pub block_bytes: u64,
    pub stream: u64,
    pub stack: StackId,
}

/// Each call that records adds exactly one event. The recording may begin mid-run.
#[derive(Debug, Default)]
pub struct DeviceBuilder {
    trace: DeviceTrace,
    live: HashMap<u64, AllocationId>,
}

impl DeviceBuilder {
    pub fn new(device: Device) -> Self {
        Self { trace: DeviceTrace { device, ..DeviceTrace::default() }, live: HashMap::default() }
    }

    /// The position of the next event.
    pub fn position(&self) -> EventIndex {
        self.trace.events.len() as EventIndex
    }

    /// The live allocation that starts at this address.
    pub fn live_at(&self, address: u64) -> Option<AllocationId> {
        self.live.get(&address).copied()
    }

    /// The trace so far, for adding categories, modules, steps and phases.
    pub fn trace_mut(&mut self) -> &mut DeviceTrace {
        &mut self.trace
    }

    pub fn allocate(&mut self, extent: Extent, stack: StackId) -> AllocationId {
        let id = self.add(extent, stack, false);
        self.trace.outline.inconsistent |= self.live.insert(extent.address, id).is_some();
        self.trace.events.push(Event::Allocate(id));
        id
    }

    /// Optional: [`Self::free`] alone stands for both.
    pub fn free_requested(&mut self, extent: Extent, stack: StackId) {
        let id = self.live_at(extent.address).unwrap_or_else(|| {
            let id = self.add(extent, stack, true);
            self.live.insert(extent.address, id);
            id
        });
        self.trace.events.push(Event::FreeRequested(id));
    }

    /// The size, stream and stack matter only for an allocation that predates the recording.
    pub fn free(&mut self, extent: Extent, stack: StackId) {
        let id = self.live.remove(&extent.address).unwrap_or_else(|| self.add(extent, stack, true));
        self.trace.events.push(Event::Free(id));
    }

    pub fn segment(&mut self, action: SegmentAction, extent: Extent) {
        let extent = self.add_extent(extent);
        self.trace.events.push(Event::Segment(action, extent));
    }

    pub fn out_of_memory(&mut self, bytes: u64, stream: u64, device_free_bytes: u64) {
        let extent = self.add_extent(Extent { address: device_free_bytes, size: bytes, stream });
        self.trace.events.push(Event::OutOfMemory(extent));
    }

    pub fn marker(&mut self) {
        self.trace.events.push(Event::Marker);
    }

    /// Ends a recording that began with an empty allocator.
    pub fn finish(mut self) -> DeviceTrace {
        self.trace.outline.end = self.trace.segments_at(self.position());
        self.trace
    }

    /// Ends a recording whose final state is known, and works back from there to its start.
    pub fn finish_at(mut self, mut segments: Vec<Segment>, blocks: &[LiveBlock]) -> DeviceTrace {
        let mut consistent = true;
        for block in blocks {
            let id = self.live.remove(&block.address).unwrap_or_else(|| {
                let extent = Extent { address: block.address, size: block.bytes, stream: block.stream };
                self.add(extent, block.stack, true)
            });
            let allocation = &mut self.trace.allocations[id as usize];
            allocation.block_bytes = block.block_bytes;
            consistent &= allocation.bytes == block.bytes;
        }

        segments.sort_by_key(|segment| segment.address);
        let mut held = Held::new(&segments);
        for (action, extent) in self.trace.segment_events().rev() {
            consistent &= held.apply(!action.takes(), action, extent);
        }
        self.trace.outline.inconsistent |= !(consistent && self.live.is_empty());
        self.trace.outline.start = held.0.into_values().collect();
        self.trace.outline.end = segments;
        self.trace
    }

    fn add(&mut self, extent: Extent, stack: StackId, predates: bool) -> AllocationId {
        let Extent { address, size: bytes, stream } = extent;
        self.trace.allocations.push(Allocation {
            address,
            bytes,
            stream,
            stack,
            predates,
            ..Allocation::default()
        });
        self.trace.allocations.len() as AllocationId - 1
    }

    fn add_extent(&mut self, extent: Extent) -> u32 {
        self.trace.extents.push(extent);
        self.trace.extents.len() as u32 - 1
    }
}

impl DeviceTrace {
    /// The segments held just before an event, by address.
    pub fn segments_at(&self, event: EventIndex) -> Vec<Segment> {
        let mut held = Held::new(&self.outline.start);
        for event in self.events.iter().take(event as usize) {
            if let Event::Segment(action, extent) = *event {
                held.apply(action.takes(), action, self.extents[extent as usize]);
            }
        }
        held.0.into_values().collect()
    }

    pub fn segment_events(&self) -> impl DoubleEndedIterator<Item = (SegmentAction, Extent)> {
        self.events.iter().filter_map(|event| match *event {
            Event::Segment(action, extent) => Some((action, self.extents[extent as usize])),
            _ => None,
        })
    }
}

/// The segments held at one moment, by address.
struct Held(BTreeMap<u64, Segment>);

impl Held {
    fn new(segments: &[Segment]) -> Self {
        Self(segments.iter().map(|segment| (segment.address, *segment)).collect())
    }

    /// Adds or removes the extent. False if that makes no sense.
    fn apply(&mut self, add: bool, action: SegmentAction, extent: Extent) -> bool {
        let Extent { address, size, stream } = extent;
        let expandable = matches!(action, SegmentAction::Map | SegmentAction::Unmap);
        let end = address.saturating_add(size);
        if add {
            let small = size == SMALL_SEGMENT;
            let segment = Segment { address, size, stream, small, expandable, private: false };
            return self.0.insert(address, segment).is_none();
        }
        if end == address {
            return false;
        }
        let mut removed = 0u64;
        while let Some((_, &segment)) = self.0.range(..end).next_back() {
            let segment_end = segment.address.saturating_add(segment.size);
            if segment_end <= address {
                break;
            }
            self.0.remove(&segment.address);
            removed = removed.saturating_add(segment_end.min(end) - segment.address.max(address));
            for (from, to) in [(segment.address, address), (end, segment_end)] {
                if from < to {
                    self.0.insert(from, Segment { address: from, size: to - from, ..segment });
                }
            }
        }
        removed == size
    }
}
