//! Pointer arguments from C.
//!
//! These types arrive as arguments of exported functions, whose callers promise that each is null or valid
//! for what CUDA documents. That one promise stands behind every access here.

use std::ffi::{CStr, c_char};
use std::sync::atomic::{AtomicUsize, Ordering};

use crate::status::{INVALID_VALUE, Result, Status, require};

/// An opaque value that callers only hand back.
pub type Handle = usize;

/// A handle that no other call got. Its low byte is free for a tag.
pub fn new_handle() -> Handle {
    static NEXT: AtomicUsize = AtomicUsize::new(0x1_0000);
    NEXT.fetch_add(0x100, Ordering::Relaxed)
}

/// Where a result goes.
#[derive(Clone, Copy)]
#[repr(transparent)]
pub struct Out<T>(*mut T);

impl<T: Copy> Out<T> {
    /// For calling one export from another.
    pub fn capture(call: impl FnOnce(Self) -> Status) -> Result<T>
    where
        T: Default,
    {
        let mut value = T::default();
        call(Self(&raw mut value)).map(|()| value)
    }

    pub fn is_null(self) -> bool {
        self.0.is_null()
    }

    pub fn set(self, value: T) -> Status {
        self.set_all(&[value])
    }

    /// For a result that the caller may decline with a null pointer.
    pub fn offer(self, value: T) {
        let _ = self.set(value);
    }

    /// Makes the value only if there is somewhere to put it, so that nothing is allocated and lost.
    pub fn set_with(self, make: impl FnOnce() -> Result<T>) -> Status {
        require(!self.is_null())?;
        self.set(make()?)
    }

    pub fn set_all(self, values: &[T]) -> Status {
        require(!self.is_null())?;
        // SAFETY: the caller's promise. Bytes are copied, so alignment does not matter.
        unsafe { self.0.cast::<u8>().copy_from(values.as_ptr().cast(), size_of_val(values)) };
        Ok(())
    }

    /// For an argument that is read as well as written.
    pub fn input(self) -> In<T> {
        In(self.0)
    }

    /// For an argument whose type depends on another argument.
    pub fn cast<U>(self) -> Out<U> {
        Out(self.0.cast())
    }
}

impl Out<u8> {
    /// Writes a C string, cut to the buffer.
    pub fn set_text(self, text: &str, capacity: usize) -> Status {
        let length = text.len().min(capacity.checked_sub(1).ok_or(INVALID_VALUE)?);
        self.set_all(&[&text.as_bytes()[..length], &[0]].concat())
    }
}

/// One value, or an array, to read.
#[derive(Clone, Copy)]
#[repr(transparent)]
pub struct In<T>(*const T);

impl<T: Copy> In<T> {
    pub fn get(self) -> Result<T> {
        require(!self.0.is_null())?;
        // SAFETY: the caller's promise.
        Ok(unsafe { self.0.read_unaligned() })
    }

    pub fn get_all(self, count: usize) -> Result<Vec<T>> {
        require(!self.0.is_null() || count == 0)?;
        (0..count).map(|index| Self(self.0.wrapping_add(index)).get()).collect()
    }

    pub fn cast<U>(self) -> In<U> {
        In(self.0.cast())
    }
}

impl In<u8> {
    pub fn offset(self, bytes: usize) -> Self {
        Self(self.0.wrapping_add(bytes))
    }
}

impl In<c_char> {
    pub fn text(self) -> Result<String> {
        require(!self.0.is_null())?;
        // SAFETY: the caller's promise.
        Ok(unsafe { CStr::from_ptr(self.0) }.to_string_lossy().into_owned())
    }
}

/// Any integer or pointer argument, in functions made from the lists.
#[derive(Clone, Copy)]
#[repr(transparent)]
pub struct Word(pub usize);

impl Word {
    pub fn write(self, value: u64, bytes: usize) {
        let _ = Out(self.0 as *mut u8).set_all(&value.to_le_bytes()[..bytes]);
    }

    pub fn zero(self, bytes: usize) {
        let _ = Out(self.0 as *mut u8).set_all(&vec![0; bytes]);
    }

    /// The argument as a C `int`, whose upper half is undefined.
    pub fn count(self) -> usize {
        (self.0 as u32).cast_signed().max(0) as usize
    }
}

impl<T> From<Out<T>> for Word {
    fn from(out: Out<T>) -> Self {
        Self(out.0 as usize)
    }
}
