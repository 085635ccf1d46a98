//! The values of a pickle, stored compactly and shared by reference.
//!
//! A dictionary keeps only the keys that a snapshot reader needs. Equal texts are stored once, and so are
//! equal lists, which makes a call stack cost a few bytes however often it recurs.

use foldhash::fast::RandomState;
use indexmap::IndexSet;

use crate::ReadError;

macro_rules! words {
    ($($name:ident $text:literal,)*) => {
        /// The texts that mean something in a snapshot. They are the heap's first texts.
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        pub(super) enum Word { $($name,)* }
        pub(super) const WORDS: &[(Word, &str)] = &[$((Word::$name, $text),)*];
    };
}

words! {
    Segments "segments", DeviceTraces "device_traces", Settings "allocator_settings",
    Configuration "PYTORCH_CUDA_ALLOC_CONF", Device "device", Address "address", TotalSize "total_size",
    Stream "stream", SegmentType "segment_type", Small "small", PoolId "segment_pool_id",
    IsExpandable "is_expandable", Blocks "blocks", Size "size", RequestedSize "requested_size", State "state",
    Inactive "inactive", History "history", RealSize "real_size", Frames "frames", Name "name",
    Filename "filename", Line "line", Action "action", Addr "addr", DeviceFree "device_free", Alloc "alloc",
    FreeRequested "free_requested", FreeCompleted "free_completed", Free "free", SegmentAlloc "segment_alloc",
    SegmentFree "segment_free", SegmentMap "segment_map", SegmentUnmap "segment_unmap", Oom "oom",
}

const TAG_BITS: u32 = 3;
/// A dictionary's entry is its key's [`Word`] above a value of this many bits.
const VALUE_BITS: u32 = 56;
/// So that any reference fits in 32 bits.
const MOST_OBJECTS: usize = 1 << (32 - TAG_BITS);

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Tag {
    /// None, a float, a negative number, bytes or a set.
    Other,
    /// A whole number, or a truth value as 0 or 1.
    Number,
    WideNumber,
    Text,
    /// A list or a tuple.
    List,
    Dict,
}

/// A [`Tag`] in the low bits, and above it a number or a position in the heap.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) struct Value(u64);

impl Value {
    pub const OTHER: Self = Self(Tag::Other as u64);

    fn new(tag: Tag, payload: u64) -> Self {
        Self(payload << TAG_BITS | tag as u64)
    }

    pub fn small_number(number: u32) -> Self {
        Self::new(Tag::Number, number.into())
    }

    pub fn from_reference(reference: u32) -> Self {
        Self(reference.into())
    }

    pub fn is(self, tag: Tag) -> bool {
        self.0 & ((1 << TAG_BITS) - 1) == tag as u64
    }

    fn payload(self, tag: Tag) -> Option<u64> {
        self.is(tag).then_some(self.0 >> TAG_BITS)
    }

    fn index(self, tag: Tag) -> Option<usize> {
        self.payload(tag).map(|index| index as usize)
    }

    pub fn word(self) -> Option<Word> {
        WORDS.get(self.index(Tag::Text)?).map(|(word, _)| *word)
    }
}

/// Where a list's items are. Lists with the same `Items` are equal.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) enum Items {
    Empty,
    /// Filled in one go.
    Shared(u32),
    Own(u32),
}

pub(super) struct Heap {
    wide_numbers: Vec<u64>,
    texts: IndexSet<Box<[u8]>, RandomState>,
    lists: Vec<Items>,
    shared_items: IndexSet<Box<[Value]>, RandomState>,
    own_items: Vec<Vec<Value>>,
    /// The start and end of each dictionary's entries.
    dicts: Vec<(u32, u32)>,
    entries: Vec<u64>,
}

fn reference(tag: Tag, index: usize) -> Result<Value, ReadError> {
    if index < MOST_OBJECTS { Ok(Value::new(tag, index as u64)) } else { Err(too_many_objects()) }
}

fn too_many_objects() -> ReadError {
    ReadError::TooLarge("500 million objects")
}

impl Heap {
    pub fn new() -> Self {
        Self {
            wide_numbers: Vec::new(),
            texts: WORDS.iter().map(|(_, text)| text.as_bytes().into()).collect(),
            lists: Vec::new(),
            shared_items: IndexSet::default(),
            own_items: Vec::new(),
            dicts: Vec::new(),
            entries: Vec::new(),
        }
    }

    #[inline]
    pub fn new_number(&mut self, number: u64) -> Result<Value, ReadError> {
        if number >> (VALUE_BITS - TAG_BITS) == 0 {
            Ok(Value::new(Tag::Number, number))
        } else {
            self.widen(number)
        }
    }

    fn widen(&mut self, number: u64) -> Result<Value, ReadError> {
        self.wide_numbers.push(number);
        reference(Tag::WideNumber, self.wide_numbers.len() - 1)
    }

    /// The value in 32 bits, for [`Value::from_reference`].
    #[inline]
    pub fn narrow(&mut self, value: Value) -> Result<u32, ReadError> {
        u32::try_from(value.0).or_else(|_| Ok(self.widen(value.0 >> TAG_BITS)?.0 as u32))
    }

    pub fn new_text(&mut self, text: &[u8]) -> Result<Value, ReadError> {
        let index = self.texts.get_index_of(text).unwrap_or_else(|| self.texts.insert_full(text.into()).0);
        reference(Tag::Text, index)
    }

    #[inline]
    pub fn new_list(&mut self) -> Result<Value, ReadError> {
        self.lists.push(Items::Empty);
        reference(Tag::List, self.lists.len() - 1)
    }

    #[inline]
    pub fn new_dict(&mut self) -> Result<Value, ReadError> {
        self.dicts.push((0, 0));
        reference(Tag::Dict, self.dicts.len() - 1)
    }

    pub fn append(&mut self, list: Value, more: &[Value]) -> Result<(), ReadError> {
        let index =
            list.index(Tag::List).ok_or_else(|| ReadError::damaged("it appends to what is no list"))?;
        match self.lists[index] {
            Items::Empty => {
                let known = self.shared_items.get_index_of(more);
                let shared = known.unwrap_or_else(|| self.shared_items.insert_full(more.into()).0);
                self.lists[index] = Items::Shared(shared as u32);
            }
            Items::Shared(shared) => {
                self.lists[index] = Items::Own(self.own_items.len() as u32);
                self.own_items.push([&self.shared_items[shared as usize], more].concat());
            }
            Items::Own(own) => {
                let items = &mut self.own_items[own as usize];
                if items.len() > crate::error::MOST_EVENTS {
                    return Err(ReadError::TooLarge("100 million items in a list"));
                }
                items.extend_from_slice(more);
            }
        }
        Ok(())
    }

    /// `pairs` alternates keys and values.
    pub fn set(&mut self, dict: Value, pairs: &[Value]) -> Result<(), ReadError> {
        let (Some(index), (pairs, [])) = (dict.index(Tag::Dict), pairs.as_chunks()) else {
            return Err(ReadError::damaged("it sets keys on what is no dictionary"));
        };
        let (old_start, old_end) = self.dicts[index];
        let (start, mut seen) = (self.entries.len(), 0u64);
        // Backwards, since the last value of a key counts.
        for [key, value] in pairs.iter().rev() {
            if let Some(word) = key.word().map(|word| word as u64).filter(|word| seen >> word & 1 == 0) {
                seen |= 1 << word;
                self.entries.push(word << VALUE_BITS | value.0);
            }
        }
        if seen == 0 {
            return Ok(());
        }
        for old in old_start..old_end {
            let entry = self.entries[old as usize];
            if seen >> (entry >> VALUE_BITS) & 1 == 0 {
                self.entries.push(entry);
            }
        }
        let end = u32::try_from(self.entries.len()).map_err(|_| too_many_objects())?;
        self.dicts[index] = (start as u32, end);
        Ok(())
    }

    /// [`Value::OTHER`] if there is no such key, or no dictionary.
    #[inline]
    pub fn get(&self, dict: Value, key: Word) -> Value {
        let (start, end) = dict.index(Tag::Dict).map_or((0, 0), |index| self.dicts[index]);
        (self.entries[start as usize..end as usize].iter())
            .find(|entry| *entry >> VALUE_BITS == key as u64)
            .map_or(Value::OTHER, |entry| Value(entry & ((1 << VALUE_BITS) - 1)))
    }

    #[inline]
    pub fn number(&self, value: Value) -> Option<u64> {
        value.payload(Tag::Number).or_else(|| Some(self.wide_numbers[value.index(Tag::WideNumber)?]))
    }

    /// Empty for anything but a text.
    pub fn text(&self, value: Value) -> &[u8] {
        value.index(Tag::Text).map_or(&[], |index| &self.texts[index])
    }

    /// Empty for anything but a list.
    pub fn items_of(&self, list: Value) -> Items {
        list.index(Tag::List).map_or(Items::Empty, |index| self.lists[index])
    }

    pub fn items(&self, list: Value) -> &[Value] {
        match self.items_of(list) {
            Items::Empty => &[],
            Items::Shared(shared) => &self.shared_items[shared as usize],
            Items::Own(own) => &self.own_items[own as usize],
        }
    }
}
