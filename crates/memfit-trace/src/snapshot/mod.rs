//! Reads a PyTorch memory snapshot, in every layout from version 2.0 on.

mod heap;
mod pickle;
mod source;

use std::collections::BTreeMap;
use std::io::Read;

use foldhash::HashMap;

use crate::error::{MOST_DEVICES, MOST_EVENTS};
use crate::{
    Caveat, Device, DeviceBuilder, DeviceTrace, Extent, Frame, LiveBlock, ReadError, Segment, SegmentAction,
    StackId, Stacks, Trace,
};
use heap::{Heap, Items, Tag, Value, Word};

/// A C++ template can have a name of many kilobytes.
const LONGEST_NAME: usize = 1024;
/// Settings that change where the allocator puts things, in ways that replay does not model.
const UNMODELLED_SETTINGS: &[&str] = &[
    "max_split_size_mb",
    "garbage_collection_threshold",
    "roundup_power2_divisions",
    "large_segment_size_mb",
    "max_non_split_rounding_mb",
];

pub(crate) fn read(reader: &mut dyn Read) -> Result<Trace, ReadError> {
    let pickle = pickle::load(reader)?;
    let converter = Converter {
        heap: &pickle.heap,
        visits_left: 2 * pickle.bytes + (1 << 20),
        stacks: Stacks::default(),
        stack_ids: HashMap::default(),
        frame_ids: HashMap::default(),
    };
    converter.trace(pickle.root)
}

/// One device's share of `segments`.
#[derive(Default)]
struct FinalState {
    segments: Vec<Segment>,
    blocks: Vec<LiveBlock>,
    inconsistent: bool,
}

struct Converter<'a> {
    heap: &'a Heap,
    /// References let a small file repeat a list without end, so work is limited in proportion to its size.
    visits_left: u64,
    stacks: Stacks,
    stack_ids: HashMap<Items, StackId>,
    frame_ids: HashMap<[Value; 3], u32>,
}

impl<'a> Converter<'a> {
    fn trace(mut self, root: Value) -> Result<Trace, ReadError> {
        let heap = self.heap;
        let histories = heap.get(root, Word::DeviceTraces);
        let is_bare_list = (heap.items(root).first())
            .map_or(root.is(Tag::List), |first| heap.get(*first, Word::Blocks).is(Tag::List));
        let segments = if is_bare_list { root } else { heap.get(root, Word::Segments) };
        let has_segments = segments.is(Tag::List);
        if !has_segments && !histories.is(Tag::List) {
            return Err(ReadError::foreign("a pickle of other data, with no `segments` or `device_traces`"));
        }

        let mut states = BTreeMap::<u64, FinalState>::new();
        for &segment in self.visit(segments)? {
            let state = states.entry(self.number(segment, Word::Device).unwrap_or(0)).or_default();
            self.add_segment(segment, state)?;
        }
        let histories = self.visit(histories)?;
        let count =
            states.last_key_value().map_or(0, |(last, _)| last.saturating_add(1)).max(histories.len() as u64);
        if count > MOST_DEVICES as u64 {
            return Err(ReadError::TooLarge("1,024 devices"));
        }
        let mut devices = Vec::new();
        for index in 0..count as u32 {
            let history = histories.get(index as usize).copied().unwrap_or(Value::OTHER);
            let state = has_segments.then(|| states.remove(&index.into()).unwrap_or_default());
            let device = self.device(Device::Cuda(index), history, state)?;
            if !(device.allocations.is_empty() && device.extents.is_empty() && device.outline.end.is_empty())
            {
                devices.push(device);
            }
        }
        let mut trace = Trace { devices, stacks: self.stacks, ..Trace::default() };
        let settings =
            String::from_utf8_lossy(heap.text(heap.get(heap.get(root, Word::Settings), Word::Configuration)));
        trace.about.caveats.extend(unmodelled_settings(&settings));
        // Whichever variable they came from, this one goes before the other.
        trace.about.allocator_settings =
            (!settings.is_empty()).then(|| format!("PYTORCH_CUDA_ALLOC_CONF={settings}"));
        Ok(trace)
    }

    fn add_segment(&mut self, segment: Value, state: &mut FinalState) -> Result<(), ReadError> {
        let heap = self.heap;
        let (Some(start), Some(size)) =
            (self.number(segment, Word::Address), self.number(segment, Word::TotalSize))
        else {
            return Err(ReadError::damaged("a segment has no valid `address` or `total_size`"));
        };
        let stream = self.number(segment, Word::Stream).unwrap_or(0);
        let pool = heap.items(heap.get(segment, Word::PoolId));
        state.segments.push(Segment {
            address: start,
            size,
            stream,
            small: heap.get(segment, Word::SegmentType).word() == Some(Word::Small),
            expandable: self.number(segment, Word::IsExpandable) == Some(1),
            private: pool.iter().take(2).any(|part| heap.number(*part) != Some(0)),
        });
        let mut next_address = start;
        for &block in self.visit(heap.get(segment, Word::Blocks))? {
            let block_bytes = self
                .number(block, Word::Size)
                .ok_or_else(|| ReadError::damaged("a block has no valid `size`"))?;
            let address = self.number(block, Word::Address).unwrap_or(next_address);
            state.inconsistent |= address != next_address;
            next_address = address.saturating_add(block_bytes);
            if heap.get(block, Word::State).word() == Some(Word::Inactive) {
                continue;
            }
            // The oldest layout keeps a block's tenant in its history.
            let tenant = heap.items(heap.get(block, Word::History)).first().copied().unwrap_or(block);
            let bytes = self.number(block, Word::RequestedSize).or(self.number(tenant, Word::RealSize));
            let bytes = bytes.unwrap_or(block_bytes);
            state.inconsistent |= bytes > block_bytes;
            state.blocks.push(LiveBlock { address, bytes, block_bytes, stream, stack: self.stack(tenant)? });
        }
        state.inconsistent |= next_address != start.saturating_add(size);
        Ok(())
    }

    fn device(
        &mut self,
        device: Device,
        history: Value,
        end: Option<FinalState>,
    ) -> Result<DeviceTrace, ReadError> {
        let heap = self.heap;
        let events = self.visit(history)?;
        if events.len() > MOST_EVENTS {
            return Err(ReadError::TooLarge("100 million events on a device"));
        }
        let action_of = |event: Value| heap.get(event, Word::Action).word();
        let has = |action| events.iter().any(|event| action_of(*event) == Some(action));
        // `skip_actions` can leave completions out.
        let (has_allocations, has_completions) = (has(Word::Alloc), has(Word::FreeCompleted));
        let mut builder = DeviceBuilder::new(device);
        let mut inconsistent = !history.is(Tag::List) && history != Value::OTHER;
        for &event in events {
            let (address, size) = (self.number(event, Word::Addr), self.number(event, Word::Size));
            let stream = self.number(event, Word::Stream).unwrap_or(0);
            let extent = address.zip(size).map(|(address, size)| Extent { address, size, stream });
            // The frames of a free tell where a tensor died, which says nothing of where it was made.
            match (action_of(event), extent) {
                // A ring buffer of one event, as older versions kept by default, is no history to go back through.
                (_, Some(_)) if !has_allocations && action_of(event) != Some(Word::Oom) => builder.marker(),
                (Some(Word::Alloc), Some(extent)) => {
                    if builder.live_at(extent.address).is_some() {
                        inconsistent = true;
                        builder.free(extent, 0);
                    }
                    builder.allocate(extent, self.stack(event)?);
                }
                (Some(Word::FreeRequested), Some(extent)) if has_completions => {
                    builder.free_requested(extent, 0);
                }
                (Some(Word::FreeRequested | Word::FreeCompleted | Word::Free), Some(extent)) => {
                    builder.free(extent, 0);
                }
                (Some(Word::SegmentAlloc), Some(extent)) => builder.segment(SegmentAction::Allocate, extent),
                (Some(Word::SegmentFree), Some(extent)) => builder.segment(SegmentAction::Free, extent),
                (Some(Word::SegmentMap), Some(extent)) => builder.segment(SegmentAction::Map, extent),
                (Some(Word::SegmentUnmap), Some(extent)) => builder.segment(SegmentAction::Unmap, extent),
                (Some(Word::Oom), _) => {
                    let free = self.number(event, Word::DeviceFree).unwrap_or(0);
                    builder.out_of_memory(size.unwrap_or(0), stream, free);
                }
                (action, _) => {
                    inconsistent |= action.is_some() || !event.is(Tag::Dict);
                    builder.marker();
                }
            }
        }
        builder.trace_mut().outline.inconsistent |=
            inconsistent || end.as_ref().is_none_or(|end| end.inconsistent);
        Ok(match end {
            Some(end) => builder.finish_at(end.segments, &end.blocks),
            None => builder.finish(),
        })
    }

    fn stack(&mut self, owner: Value) -> Result<StackId, ReadError> {
        let heap = self.heap;
        let list = heap.get(owner, Word::Frames);
        if let Some(known) = self.stack_ids.get(&heap.items_of(list)) {
            return Ok(*known);
        }
        let name = |value| {
            let text = heap.text(value);
            String::from_utf8_lossy(&text[..text.len().min(LONGEST_NAME)]).into_owned()
        };
        let mut frames = Vec::new();
        for &frame in self.visit(list)? {
            let fields @ [file, line, function] =
                [Word::Filename, Word::Line, Word::Name].map(|key| heap.get(frame, key));
            frames.push(*self.frame_ids.entry(fields).or_insert_with(|| {
                let line = heap.number(line).and_then(|line| line.try_into().ok()).unwrap_or(0);
                self.stacks.intern_frame(Frame { file: name(file), line, function: name(function) })
            }));
        }
        let stack = self.stacks.intern_ids(&frames);
        self.stack_ids.insert(heap.items_of(list), stack);
        Ok(stack)
    }

    fn number(&self, dict: Value, key: Word) -> Option<u64> {
        self.heap.number(self.heap.get(dict, key))
    }

    fn visit(&mut self, list: Value) -> Result<&'a [Value], ReadError> {
        let items = self.heap.items(list);
        self.visits_left = (self.visits_left.checked_sub(items.len() as u64)).ok_or(ReadError::TooLarge(
            "two items for each byte, which only lists repeated by reference pass",
        ))?;
        Ok(items)
    }
}

fn unmodelled_settings(text: &str) -> Option<Caveat> {
    let set: Vec<&str> = UNMODELLED_SETTINGS.iter().copied().filter(|name| text.contains(name)).collect();
    (!set.is_empty()).then(|| memfit_protocol::caveat::allocator_settings(set.join(" and ")))
}
