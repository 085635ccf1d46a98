//! Reads a pickle of protocol 2 to 5 as data. Nothing is imported or called: a pickle that asks for that is refused.

use std::io::Read;

use super::heap::{Heap, Value};
use super::source::Source;
use crate::ReadError;

/// A snapshot nests about eight deep.
const DEEPEST: usize = 200;
/// Picklers hand over a list's items a thousand at a time.
const MOST_LOOSE_VALUES: usize = 4 << 20;
const LONGEST_TEXT: u64 = 16 << 20;
/// The first pickle in a file that `torch.save` wrote before version 1.6.
const OLD_CHECKPOINT_MAGIC: &[u8] = b"\x6c\xfc\x9c\x46\xf9\x20\x6a\xa8\x50\x19";

#[rustfmt::skip]
mod op {
    pub const MARK: u8 = b'(';            pub const STOP: u8 = b'.';
    pub const PROTO: u8 = 0x80;           pub const FRAME: u8 = 0x95;
    pub const NONE: u8 = b'N';            pub const BINFLOAT: u8 = b'G';
    pub const NEWTRUE: u8 = 0x88;         pub const NEWFALSE: u8 = 0x89;
    pub const BININT: u8 = b'J';          pub const BININT1: u8 = b'K';         pub const BININT2: u8 = b'M';
    pub const LONG1: u8 = 0x8a;           pub const LONG4: u8 = 0x8b;
    pub const SHORT_BINUNICODE: u8 = 0x8c; pub const BINUNICODE: u8 = b'X';     pub const BINUNICODE8: u8 = 0x8d;
    pub const SHORT_BINSTRING: u8 = b'U'; pub const BINSTRING: u8 = b'T';
    pub const SHORT_BINBYTES: u8 = b'C';  pub const BINBYTES: u8 = b'B';        pub const BINBYTES8: u8 = 0x8e;
    pub const BYTEARRAY8: u8 = 0x96;
    pub const EMPTY_LIST: u8 = b']';      pub const APPEND: u8 = b'a';          pub const APPENDS: u8 = b'e';
    pub const EMPTY_TUPLE: u8 = b')';     pub const TUPLE1: u8 = 0x85;          pub const TUPLE3: u8 = 0x87;
    pub const TUPLE: u8 = b't';           pub const LIST: u8 = b'l';            pub const DICT: u8 = b'd';
    pub const EMPTY_DICT: u8 = b'}';      pub const SETITEM: u8 = b's';         pub const SETITEMS: u8 = b'u';
    pub const EMPTY_SET: u8 = 0x8f;       pub const ADDITEMS: u8 = 0x90;        pub const FROZENSET: u8 = 0x91;
    pub const MEMOIZE: u8 = 0x94;         pub const BINPUT: u8 = b'q';          pub const LONG_BINPUT: u8 = b'r';
    pub const BINGET: u8 = b'h';          pub const LONG_BINGET: u8 = b'j';
    pub const GLOBAL: u8 = b'c';          pub const STACK_GLOBAL: u8 = 0x93;    pub const INST: u8 = b'i';
    /// The other ways to reach an object: by extension code, by persistent id, or by a call.
    pub const OBJECTS: &[u8] = b"\x82\x83\x84PQRbo\x81\x92";
}

pub(super) struct Pickle {
    pub heap: Heap,
    pub root: Value,
    pub bytes: u64,
}

pub(super) fn load(reader: &mut dyn Read) -> Result<Pickle, ReadError> {
    let source = Source::new(reader);
    let mut machine = Machine {
        source,
        heap: Heap::new(),
        stack: Vec::new(),
        marks: Vec::new(),
        memo: Vec::new(),
        closed: 0,
    };
    let root = machine.run()?;
    machine.source.finish()?;
    Ok(Pickle { root, bytes: machine.source.offset(), heap: machine.heap })
}

struct Machine<'a> {
    source: Source<'a>,
    heap: Heap,
    stack: Vec<Value>,
    /// The height of the stack at each open mark.
    marks: Vec<usize>,
    memo: Vec<u32>,
    /// How many containers have closed around the newest value.
    closed: usize,
}

impl Machine<'_> {
    fn run(&mut self) -> Result<Value, ReadError> {
        loop {
            let code = self.source.number::<1>()? as u8;
            let value = match code {
                op::BINGET => self.recall::<1>()?,
                op::LONG_BINGET => self.recall::<4>()?,
                op::BININT1 => Value::small_number(self.source.number::<1>()? as u32),
                op::BININT2 => Value::small_number(self.source.number::<2>()? as u32),
                op::BININT => match self.source.number::<4>()? as u32 {
                    number @ ..0x8000_0000 => Value::small_number(number),
                    _ => Value::OTHER,
                },
                op::LONG1 => self.long::<1>()?,
                op::LONG4 => self.long::<4>()?,
                op::NEWTRUE | op::NEWFALSE => Value::small_number((code == op::NEWTRUE).into()),
                op::SHORT_BINUNICODE | op::SHORT_BINSTRING | op::SHORT_BINBYTES => self.text::<1>()?,
                op::BINUNICODE | op::BINSTRING | op::BINBYTES => self.text::<4>()?,
                op::BINUNICODE8 | op::BINBYTES8 | op::BYTEARRAY8 => self.text::<8>()?,
                op::NONE | op::EMPTY_SET => Value::OTHER,
                op::BINFLOAT => self.float()?,
                op::EMPTY_DICT => self.heap.new_dict()?,
                op::EMPTY_LIST | op::EMPTY_TUPLE => self.heap.new_list()?,
                op::STOP => return self.top(),
                _ => {
                    self.act(code)?;
                    continue;
                }
            };
            self.push(value)?;
            self.closed = 0;
        }
    }

    /// The instructions that make no value.
    #[inline]
    fn act(&mut self, code: u8) -> Result<(), ReadError> {
        match code {
            op::MEMOIZE => {
                let reference = self.heap.narrow(self.top()?)?;
                self.memo.push(reference);
            }
            op::BINPUT => self.remember::<1>()?,
            op::LONG_BINPUT => self.remember::<4>()?,
            op::MARK if self.marks.len() < DEEPEST => self.marks.push(self.stack.len()),
            op::MARK => return Err(too_deep()),
            op::APPEND | op::APPENDS | op::SETITEM | op::SETITEMS | op::ADDITEMS => {
                let start = match code {
                    op::APPEND => self.below_top(1)?,
                    op::SETITEM => self.below_top(2)?,
                    _ => self.close_mark()?,
                };
                let (Some(&target), items) = (self.stack[..start].last(), &self.stack[start..]) else {
                    return Err(self.broken());
                };
                match code {
                    op::APPEND | op::APPENDS => self.heap.append(target, items)?,
                    op::SETITEM | op::SETITEMS => self.heap.set(target, items)?,
                    _ => {}
                }
                self.close(start)?;
            }
            op::TUPLE1..=op::TUPLE3 | op::TUPLE | op::LIST | op::DICT | op::FROZENSET => self.gather(code)?,
            op::PROTO => drop(self.source.take(1)?),
            op::FRAME => drop(self.source.take(8)?),
            _ => return Err(self.refuse(code)),
        }
        Ok(())
    }

    /// Makes a container of the values on top.
    fn gather(&mut self, code: u8) -> Result<(), ReadError> {
        let start = match code {
            op::TUPLE1..=op::TUPLE3 => self.below_top(usize::from(code - op::TUPLE1) + 1)?,
            _ => self.close_mark()?,
        };
        let container = if code == op::DICT { self.heap.new_dict()? } else { self.heap.new_list()? };
        let fill = if code == op::DICT { Heap::set } else { Heap::append };
        fill(&mut self.heap, container, &self.stack[start..])?;
        self.close(start)?;
        self.push(container)
    }

    #[inline]
    fn push(&mut self, value: Value) -> Result<(), ReadError> {
        if self.stack.len() >= MOST_LOOSE_VALUES {
            return Err(too_deep());
        }
        self.stack.push(value);
        Ok(())
    }

    /// Drops the values that have gone into a container.
    #[inline]
    fn close(&mut self, start: usize) -> Result<(), ReadError> {
        self.stack.truncate(start);
        self.closed += 1;
        if self.closed > DEEPEST { Err(too_deep()) } else { Ok(()) }
    }

    #[inline]
    fn top(&self) -> Result<Value, ReadError> {
        self.stack.last().copied().ok_or_else(|| self.broken())
    }

    fn below_top(&self, count: usize) -> Result<usize, ReadError> {
        self.stack.len().checked_sub(count).ok_or_else(|| self.broken())
    }

    fn close_mark(&mut self) -> Result<usize, ReadError> {
        self.marks.pop().filter(|height| *height <= self.stack.len()).ok_or_else(|| self.broken())
    }

    #[inline]
    fn recall<const WIDTH: usize>(&mut self) -> Result<Value, ReadError> {
        let index = self.source.number::<WIDTH>()? as usize;
        self.memo.get(index).map(|reference| Value::from_reference(*reference)).ok_or_else(|| self.broken())
    }

    fn remember<const WIDTH: usize>(&mut self) -> Result<(), ReadError> {
        let index = self.source.number::<WIDTH>()?;
        // Picklers count up, so an index beyond the bytes read would only be a way to exhaust memory.
        if index > self.source.offset() + 255 {
            return Err(self.broken());
        }
        let index = index as usize;
        if index >= self.memo.len() {
            self.memo.resize(index + 1, 0);
        }
        self.memo[index] = self.heap.narrow(self.top()?)?;
        Ok(())
    }

    #[inline]
    fn length<const WIDTH: usize>(&mut self) -> Result<usize, ReadError> {
        match self.source.number::<WIDTH>()? {
            length @ ..=LONGEST_TEXT => Ok(length as usize),
            _ => Err(ReadError::TooLarge("16 MiB in one text, so it is probably no snapshot")),
        }
    }

    fn text<const WIDTH: usize>(&mut self) -> Result<Value, ReadError> {
        let length = self.length::<WIDTH>()?;
        self.heap.new_text(self.source.take(length)?)
    }

    #[inline]
    fn long<const WIDTH: usize>(&mut self) -> Result<Value, ReadError> {
        let length = self.length::<WIDTH>()?;
        match self.source.take(length)? {
            OLD_CHECKPOINT_MAGIC => Err(ReadError::foreign("a model checkpoint from torch.save")),
            [.., 0x80..=0xff] | [_, _, _, _, _, _, _, _, 1..=0xff] => Ok(Value::OTHER),
            digits if digits.len() > 9 => Ok(Value::OTHER),
            digits => self.heap.new_number(digits.iter().rfold(0, |high, byte| high << 8 | u64::from(*byte))),
        }
    }

    /// A tool that rewrote the snapshot may have turned whole numbers into floats.
    fn float(&mut self) -> Result<Value, ReadError> {
        let number = f64::from_bits(self.source.number::<8>()?.swap_bytes());
        if number >= 0.0 && number.fract() == 0.0 {
            self.heap.new_number(number as u64)
        } else {
            Ok(Value::OTHER)
        }
    }

    #[cold]
    fn broken(&self) -> ReadError {
        ReadError::damaged(format!("its pickle makes no sense at byte {}", self.source.offset()))
    }

    #[cold]
    fn refuse(&mut self, code: u8) -> ReadError {
        let mut name = Vec::new();
        match (code, self.stack.as_slice()) {
            (op::STACK_GLOBAL, [.., module, object]) => {
                name = [self.heap.text(*module), b".", self.heap.text(*object)].concat();
            }
            (op::GLOBAL | op::INST, _) => {
                let bytes = std::iter::from_fn(|| self.source.number::<1>().ok().map(|byte| byte as u8));
                let head: Vec<u8> = bytes.take(200).collect();
                name = head.split(|byte| *byte == b'\n').take(2).collect::<Vec<_>>().join(&b'.');
            }
            _ if op::OBJECTS.contains(&code) => name.extend(b"an object"),
            _ => return self.broken(),
        }
        name.truncate(100);
        ReadError::Foreign(
            format!(
                "a pickle that would run code to build {}, as a model checkpoint does",
                name.escape_ascii()
            ),
            "nothing in it was run; a snapshot from torch.cuda.memory._dump_snapshot holds plain data only",
        )
    }
}

fn too_deep() -> ReadError {
    ReadError::Foreign(
        format!("a pickle nested past memfit's limit of {DEEPEST} levels of nesting"),
        "a snapshot from torch.cuda.memory._dump_snapshot nests about 8 deep",
    )
}
