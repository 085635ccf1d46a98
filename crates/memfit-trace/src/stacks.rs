//! Call stacks, each stored once.

use std::collections::HashMap;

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
    pub(crate) frames: Vec<Frame>,
    /// Positions in `frames`, innermost first.
    pub(crate) stacks: Vec<Box<[u32]>>,
    frame_ids: HashMap<Frame, u32>,
    stack_ids: HashMap<Box<[u32]>, StackId>,
}

impl Default for Stacks {
    fn default() -> Self {
        Self {
            frames: Vec::new(),
            stacks: vec![Box::default()],
            frame_ids: HashMap::new(),
            stack_ids: HashMap::from([(Box::default(), 0)]),
        }
    }
}

impl Stacks {
    /// The number of the stack with these frames, innermost first.
    pub fn intern(&mut self, frames: impl IntoIterator<Item = Frame>) -> StackId {
        let ids: Vec<u32> = frames.into_iter().map(|frame| self.intern_frame(frame)).collect();
        self.intern_ids(&ids)
    }

    pub(crate) fn intern_frame(&mut self, frame: Frame) -> u32 {
        *self.frame_ids.entry(frame).or_insert_with_key(|frame| {
            self.frames.push(frame.clone());
            self.frames.len() as u32 - 1
        })
    }

    pub(crate) fn intern_ids(&mut self, frames: &[u32]) -> StackId {
        if let Some(id) = self.stack_ids.get(frames) {
            return *id;
        }
        let id = self.stacks.len() as StackId;
        self.stacks.push(frames.into());
        self.stack_ids.insert(frames.into(), id);
        id
    }

    /// Every frame, once.
    pub fn frames(&self) -> &[Frame] {
        &self.frames
    }

    /// Every stack in the order of their numbers, as positions in [`Self::frames`].
    pub fn iter(&self) -> impl ExactSizeIterator<Item = &[u32]> {
        self.stacks.iter().map(AsRef::as_ref)
    }

    /// Innermost first.
    pub fn get(&self, stack: StackId) -> impl Iterator<Item = &Frame> {
        self.stacks.get(stack as usize).into_iter().flatten().map(|frame| &self.frames[*frame as usize])
    }
}
