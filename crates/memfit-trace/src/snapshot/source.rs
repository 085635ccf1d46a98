//! Hands out the bytes of a stream a few at a time, without holding all of it.

use std::io::{ErrorKind, Read};

use crate::ReadError;
use crate::error::MOST_BYTES;

const CHUNK: usize = 256 << 10;

pub(super) struct Source<'a> {
    reader: &'a mut dyn Read,
    buffer: Vec<u8>,
    position: usize,
    filled: usize,
    /// How many bytes came before the buffer.
    passed: u64,
}

impl<'a> Source<'a> {
    pub fn new(reader: &'a mut dyn Read) -> Self {
        Self { reader, buffer: vec![0; CHUNK], position: 0, filled: 0, passed: 0 }
    }

    pub fn offset(&self) -> u64 {
        self.passed + self.position as u64
    }

    #[inline]
    pub fn take(&mut self, count: usize) -> Result<&[u8], ReadError> {
        if self.position + count > self.filled {
            self.refill(count)?;
        }
        self.position += count;
        Ok(&self.buffer[self.position - count..self.position])
    }

    /// An unsigned little-endian number of `WIDTH` bytes.
    #[inline]
    pub fn number<const WIDTH: usize>(&mut self) -> Result<u64, ReadError> {
        let mut bytes = [0; 8];
        bytes[..WIDTH].copy_from_slice(self.take(WIDTH)?);
        Ok(u64::from_le_bytes(bytes))
    }

    /// Reads a little past the end of the data, which makes a gzip stream verify its checksum.
    pub fn finish(&mut self) -> Result<(), ReadError> {
        std::io::copy(&mut self.reader.take(CHUNK as u64), &mut std::io::sink())?;
        Ok(())
    }

    #[cold]
    fn refill(&mut self, count: usize) -> Result<(), ReadError> {
        self.passed += self.position as u64;
        if self.passed > MOST_BYTES {
            return Err(ReadError::TooLarge("16 GiB"));
        }
        self.buffer.copy_within(self.position..self.filled, 0);
        self.filled -= std::mem::take(&mut self.position);
        self.buffer.resize(count.max(self.buffer.len()), 0);
        while self.filled < count {
            match self.reader.read(&mut self.buffer[self.filled..]) {
                Ok(0) => return Err(ReadError::Truncated),
                Ok(more) => self.filled += more,
                Err(error) if error.kind() == ErrorKind::Interrupted => {}
                Err(error) => return Err(error.into()),
            }
        }
        Ok(())
    }
}
