//! Copies and fills. They finish at once, on any stream, and check their device ranges first.

use super::memory::{Kind, memory};
use crate::abi::{Handle, Out, Word};
use crate::status::{INVALID_VALUE, Result, Status, require};
use crate::{contents, xla};

/// Whether a range is device memory. That must be allocated, and open to some device.
fn check(start: usize, bytes: usize) -> Result<bool> {
    require(start != 0 && start.checked_add(bytes).is_some())?;
    let memory = memory()?;
    if !memory.device_space.contains(start) {
        return Ok(false);
    }
    let regions = memory.regions_covering(start, bytes)?;
    require(!regions.iter().any(|region| matches!(region.kind, Kind::Mapped { access: 0, .. })))?;
    Ok(true)
}

#[unsafe(no_mangle)]
pub extern "C" fn cuMemcpy(target: usize, source: usize, bytes: usize) -> Status {
    if bytes > 0 {
        check(target, bytes)?;
        let is_from_device = check(source, bytes)?;
        // SAFETY: device ranges were just checked, and host ranges are the C caller's promise.
        unsafe { contents::copy(target, source, bytes, is_from_device) };
    }
    Ok(())
}

#[unsafe(no_mangle)]
extern "C" fn cuMemcpyDtoHAsync_v2(target: Out<u8>, source: usize, bytes: usize) -> Status {
    cuMemcpy(Word::from(target).0, source, bytes)?;
    if bytes == 1 && xla::is_endless_loop(target.input().get()? != 0) { target.set(0) } else { Ok(()) }
}

#[unsafe(no_mangle)]
extern "C" fn cuMemcpyPeer(target: usize, _: Handle, source: usize, _: Handle, bytes: usize) -> Status {
    cuMemcpy(target, source, bytes)
}

/// Copies rows of `width` bytes. Each side is its start and its pitch.
pub fn copy_rows(target: (usize, usize), source: (usize, usize), width: usize, rows: usize) -> Status {
    let bytes = width.checked_mul(rows).ok_or(INVALID_VALUE)?;
    if bytes == 0 || rows == 1 || (target.1 == width && source.1 == width) {
        return cuMemcpy(target.0, source.0, bytes);
    }
    let [target_span, source_span] =
        [target, source].map(|(_, pitch)| pitch.saturating_mul(rows - 1).saturating_add(width));
    require(width <= target.1 && width <= source.1)?;
    check(target.0, target_span)?;
    check(source.0, source_span)?;
    // Rows of a large copy are left as they are: they are too narrow to drop, and too many to write.
    if bytes <= contents::LARGE {
        for row in 0..rows {
            // SAFETY: as in `cuMemcpy`.
            unsafe { contents::copy(target.0 + row * target.1, source.0 + row * source.1, width, false) };
        }
    }
    Ok(())
}

fn fill(target: usize, pattern: &[u8], count: usize) -> Status {
    let bytes = count.checked_mul(pattern.len()).ok_or(INVALID_VALUE)?;
    if bytes > 0 {
        check(target, bytes)?;
        // SAFETY: as in `cuMemcpy`.
        unsafe { contents::fill(target, pattern, bytes) };
    }
    Ok(())
}

// The values arrive in whole registers, and the runtime passes an `int` for one byte.

#[unsafe(no_mangle)]
pub extern "C" fn cuMemsetD8_v2(target: usize, value: u32, count: usize) -> Status {
    fill(target, &value.to_le_bytes()[..1], count)
}

#[unsafe(no_mangle)]
extern "C" fn cuMemsetD16_v2(target: usize, value: u32, count: usize) -> Status {
    fill(target, &value.to_le_bytes()[..2], count)
}

#[unsafe(no_mangle)]
extern "C" fn cuMemsetD32_v2(target: usize, value: u32, count: usize) -> Status {
    fill(target, &value.to_le_bytes(), count)
}
