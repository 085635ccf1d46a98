//! Safety across streams. A block is reused only in its own stream's lanes, where work runs in order.
//! One that other streams used is first held back until an event on each of them has happened.

use std::collections::{BTreeMap, VecDeque};

use super::{Allocator, LANES_PER_STREAM};
use crate::backing::{Event, Failure};
use crate::placement::{Id, Lane};
use crate::{Error, Stream};

/// Freed blocks that other streams may still be using.
#[derive(Default)]
pub struct Waiting {
    /// How many events each block waits for. One that could not be recorded counts until the device is idle.
    blocks: BTreeMap<Id, usize>,
    /// By stream. A stream's events happen in order, so only the first need be asked about.
    events: BTreeMap<usize, VecDeque<(Event, Id)>>,
}

impl Waiting {
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.blocks.is_empty()
    }

    #[cfg(test)]
    pub fn len(&self) -> usize {
        self.blocks.len()
    }
}

impl Allocator {
    #[inline(never)]
    pub(super) fn switch_to(&mut self, stream: Stream) {
        let first_lane = *self.first_lanes.entry(stream.0).or_insert_with(|| {
            let first_lane = self.streams.len() * LANES_PER_STREAM;
            self.streams.push(stream);
            (0..LANES_PER_STREAM).for_each(|_| self.placement.add_lane());
            first_lane as Lane
        });
        self.latest = (stream, first_lane);
    }

    pub fn record_stream(&mut self, address: usize, stream: Stream) -> Result<(), Error> {
        let id = self.find(address).ok_or(Error::NotLive { address })?;
        if stream != self.describe(id).stream {
            self.placement.note_mut(id).is_shared = true;
            let sharers = self.sharers.entry(id).or_default();
            if !sharers.contains(&stream) {
                sharers.push(stream);
            }
        }
        Ok(())
    }

    /// A free cannot fail: without its event, the block simply waits longer.
    #[cold]
    pub(super) fn wait_for_sharers(&mut self, id: Id) {
        let sharers = self.sharers.remove(&id).unwrap_or_default();
        self.waiting.blocks.insert(id, sharers.len());
        for stream in sharers {
            if let Ok(event) = self.backing.record(stream) {
                self.waiting.events.entry(stream.0).or_default().push_back((event, id));
            }
        }
    }

    #[cold]
    pub(super) fn release_finished(&mut self) -> Result<(), Failure> {
        let mut events = std::mem::take(&mut self.waiting.events);
        let result = events.values_mut().try_for_each(|queue| self.release_finished_of(queue));
        self.waiting.events = events;
        result
    }

    fn release_finished_of(&mut self, queue: &mut VecDeque<(Event, Id)>) -> Result<(), Failure> {
        while let Some(&(event, id)) = queue.front()
            && self.backing.has_happened(event)?
        {
            queue.pop_front();
            self.backing.discard(event);
            let left = self.waiting.blocks.entry(id).or_insert(1);
            *left -= 1;
            if *left == 0 {
                self.waiting.blocks.remove(&id);
                self.release(id);
            }
        }
        Ok(())
    }

    pub(super) fn release_all_waiting(&mut self) -> Result<(), Failure> {
        if !self.waiting.is_empty() {
            self.backing.synchronize()?;
            self.discard_events();
            for id in std::mem::take(&mut self.waiting.blocks).into_keys() {
                self.release(id);
            }
        }
        Ok(())
    }

    fn discard_events(&mut self) {
        for (event, _) in std::mem::take(&mut self.waiting.events).into_values().flatten() {
            self.backing.discard(event);
        }
    }
}

impl Drop for Allocator {
    /// The backing destroys the events that it has been handed back.
    fn drop(&mut self) {
        self.discard_events();
    }
}
