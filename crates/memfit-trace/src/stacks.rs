//! Call stacks, each stored once.

use foldhash::fast::RandomState;
use indexmap::IndexSet;
use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Frame {
    pub file: String,
    pub line: u32,
    pub function: String,
}

/// A position in [`Stacks`]. 0 is the empty stack.
pub type StackId = u32;

#[derive(Clone, Debug, PartialEq)]
pub struct Stacks {
    frames: IndexSet<Frame, RandomState>,
    /// Positions in `frames`, innermost first.
    stacks: IndexSet<Box<[u32]>, RandomState>,
}

impl Default for Stacks {
    fn default() -> Self {
        Self { frames: IndexSet::default(), stacks: [Box::default()].into_iter().collect() }
    }
}

impl Stacks {
    /// The number of the stack with these frames, innermost first.
    pub fn intern(&mut self, frames: impl IntoIterator<Item = Frame>) -> StackId {
        let ids: Vec<u32> = frames.into_iter().map(|frame| self.intern_frame(frame)).collect();
        self.intern_ids(&ids)
    }

    pub(crate) fn intern_frame(&mut self, frame: Frame) -> u32 {
        self.frames.insert_full(frame).0 as u32
    }

    pub(crate) fn intern_ids(&mut self, frames: &[u32]) -> StackId {
        self.stacks.insert_full(frames.into()).0 as StackId
    }

    /// Every frame, once.
    pub fn frames(&self) -> impl Iterator<Item = &Frame> {
        self.frames.iter()
    }

    /// Every stack in the order of their numbers, as positions in [`Self::frames`].
    pub fn iter(&self) -> impl ExactSizeIterator<Item = &[u32]> {
        self.stacks.iter().map(AsRef::as_ref)
    }

    /// Innermost first.
    pub fn get(&self, stack: StackId) -> impl Iterator<Item = &Frame> {
        self.stacks.get_index(stack as usize).into_iter().flatten().map(|frame| &self.frames[*frame as usize])
    }
}
