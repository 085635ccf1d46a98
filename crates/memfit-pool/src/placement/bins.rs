//! Holes sorted by size: 32 bins to each power of two, and a bitmap that finds the next full bin at once.

use super::{Id, NONE};

const STEP_BITS: u32 = 5;
const WORDS: usize = 32;
const BINS: usize = WORDS * 64;

/// The bin of a hole. It never falls as the size grows, and sizes within a bin differ by under 1/32.
#[inline]
pub fn bin_of(bytes: usize) -> usize {
    let shift = (bytes | 1 << STEP_BITS).ilog2() - STEP_BITS;
    // The remainder changes nothing, and spares the bounds checks.
    (((shift as usize) << STEP_BITS) + (bytes >> shift)) % BINS
}

pub struct Bins {
    /// Bit `w` is set when `full[w]` is not zero.
    full_words: u64,
    /// Bit `b` is set when bin `b` has a hole.
    full: [u64; WORDS],
    first: [Id; BINS],
}

impl Bins {
    pub fn new() -> Self {
        Self { full_words: 0, full: [0; WORDS], first: [NONE; BINS] }
    }

    #[inline]
    pub fn first(&self, bin: usize) -> Id {
        self.first[bin]
    }

    /// Puts `id` first in a bin, and returns the hole that was there.
    #[inline]
    pub fn push(&mut self, bin: usize, id: Id) -> Id {
        self.full[bin / 64] |= 1 << (bin % 64);
        self.full_words |= 1 << (bin / 64);
        std::mem::replace(&mut self.first[bin], id)
    }

    /// Drops the first hole of a bin, which `next` follows.
    #[inline]
    pub fn pop(&mut self, bin: usize, next: Id) {
        self.first[bin] = next;
        if next == NONE {
            self.full[bin / 64] &= !(1 << (bin % 64));
            self.full_words &= !(u64::from(self.full[bin / 64] == 0) << (bin / 64));
        }
    }

    /// The first hole of the lowest full bin above `bin`.
    #[inline]
    pub fn first_above(&self, bin: usize) -> Option<Id> {
        let mut word = bin / 64;
        let mut bits = self.full[word] & (!1 << (bin % 64));
        if bits == 0 {
            word = (self.full_words & (!1 << word)).trailing_zeros() as usize;
            bits = *self.full.get(word)?;
        }
        Some(self.first[(word * 64 + bits.trailing_zeros() as usize) % BINS])
    }
}
