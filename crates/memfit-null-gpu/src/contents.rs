//! What copies and fills really write.
//!
//! Scripts branch on small values, token ids, labels and masks, so those must arrive intact. Weights and
//! images steer nothing and would fill the host's RAM, so they arrive as zeros, which take none. A copy
//! carries no data type, so between the two sizes below a sample of its bytes decides.
//!
//! Every `unsafe` function here needs its ranges to be memory that the job gave it to read or write.

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::{ptr, slice};

pub const PAGE: usize = 4096;
/// Copies up to this size are always real.
const SMALL: usize = 1 << 20;
/// The most elements of an integer tensor that is kept.
const ELEMENTS: usize = 4 << 20;
/// Larger copies and fills always leave zeros.
pub const LARGE: usize = ELEMENTS * size_of::<i64>();
/// Below this, writing zeros is cheaper than dropping pages and faulting them back.
const WORTH_DROPPING: usize = 16 * PAGE;

pub unsafe fn zero(target: usize, bytes: usize) {
    let (first, last) = (target.next_multiple_of(PAGE), (target + bytes) / PAGE * PAGE);
    // SAFETY: the caller's promise. Only pages that lie wholly inside the range are dropped.
    unsafe {
        // Only private anonymous pages come back as zeros, and only they accept MADV_FREE.
        let is_dropped = bytes >= WORTH_DROPPING
            && libc::madvise(first as *mut _, last - first, libc::MADV_FREE) == 0
            && libc::madvise(first as *mut _, last - first, libc::MADV_DONTNEED) == 0;
        if is_dropped {
            write_zeros(target, first - target);
            write_zeros(last, target + bytes - last);
        } else {
            write_zeros(target, bytes);
        }
    }
}

/// Leaves pages that are zero already as they are, since writing one takes RAM.
unsafe fn write_zeros(target: usize, bytes: usize) {
    for offset in (0..bytes).step_by(PAGE) {
        let length = PAGE.min(bytes - offset);
        // SAFETY: the caller's promise.
        unsafe {
            if !is_zero(view(target + offset, length)) {
                ptr::write_bytes((target + offset) as *mut u8, 0, length);
            }
        }
    }
}

pub unsafe fn fill(target: usize, pattern: &[u8], bytes: usize) {
    // SAFETY: the caller's promise.
    unsafe {
        if bytes > LARGE || is_zero(pattern) {
            zero(target, bytes);
        } else {
            ptr::copy(pattern.repeat(bytes / pattern.len()).as_ptr(), target as *mut u8, bytes);
        }
    }
}

/// Device memory holds only what was worth keeping, so a copy from it needs no second look.
pub unsafe fn copy(target: usize, source: usize, bytes: usize, is_from_device: bool) {
    // SAFETY: the caller's promise.
    unsafe {
        if bytes < WORTH_DROPPING || (target.abs_diff(source) < bytes && bytes <= LARGE) {
            if is_zero(view(source, bytes)) {
                write_zeros(target, bytes);
            } else {
                ptr::copy(source as *const u8, target as *mut u8, bytes);
            }
        } else if target != source {
            zero(target, bytes);
            if bytes <= LARGE && (is_from_device || is_worth_keeping(view(source, bytes))) {
                for (offset, piece) in written_pieces(source, bytes, is_from_device) {
                    ptr::copy(piece.as_ptr(), (target + offset) as *mut u8, piece.len());
                }
            }
        }
    }
}

/// The parts of a range that are not zero, a page at most each, with their offsets.
pub unsafe fn written_pieces<'a>(
    start: usize,
    bytes: usize,
    is_device: bool,
) -> impl Iterator<Item = (usize, &'a [u8])> {
    let pages = start / PAGE..(start + bytes).div_ceil(PAGE);
    let touched = is_device.then(|| touched_pages(pages.start, pages.len())).flatten();
    let is_touched =
        move |index: usize| touched.as_ref().is_none_or(|entries| entries[index * 8 + 7] >> 6 != 0);
    pages.enumerate().filter(move |&(index, _)| is_touched(index)).filter_map(move |(_, page)| {
        let (low, high) = (start.max(page * PAGE), (start + bytes).min((page + 1) * PAGE));
        // SAFETY: the caller's promise.
        Some((low - start, unsafe { view(low, high - low) })).filter(|(_, piece)| !is_zero(piece))
    })
}

/// Eight bytes a page, whose top two bits say "in RAM" and "in swap". Reading the page would cost a fault.
fn touched_pages(first: usize, count: usize) -> Option<Vec<u8>> {
    let mut entries = vec![0; count * 8];
    File::open("/proc/self/pagemap").ok()?.read_exact_at(&mut entries, first as u64 * 8).ok()?;
    Some(entries)
}

unsafe fn view<'a>(start: usize, bytes: usize) -> &'a [u8] {
    // SAFETY: the caller's promise.
    unsafe { slice::from_raw_parts(start as *const u8, bytes) }
}

fn is_zero(bytes: &[u8]) -> bool {
    static ZEROS: [u8; PAGE] = [0; PAGE];
    bytes.chunks(PAGE).all(|chunk| *chunk == ZEROS[..chunk.len()])
}

fn is_worth_keeping(data: &[u8]) -> bool {
    if data.len() <= SMALL {
        return true;
    }
    // A few short windows, because the data may be a mapped file that would be read from disk.
    let windows = (0..4).map(|quarter| &data[data.len() / 32 * 8 * quarter..][..1024]);
    let words: Vec<[u8; 8]> = windows.flat_map(|window| window.as_chunks().0).copied().collect();
    let lanes: Vec<[u8; 4]> = words.as_flattened().as_chunks().0.to_vec();

    let are_integers = words.iter().all(|word| i64::from_le_bytes(*word).unsigned_abs() < 1 << 48)
        || lanes.iter().all(|lane| matches!(lane[3], 0..8 | 0xf8..));
    are_integers || (data.len() <= ELEMENTS && !are_floats(&lanes))
}

/// In 16- and 32-bit floats, the last byte of four holds a moderate exponent and the one before it is
/// mantissa. In one-byte elements, the two are alike.
fn are_floats(lanes: &[[u8; 4]]) -> bool {
    let nonzero = || lanes.iter().filter(|lane| lane[2..] != [0, 0]);
    let moderate = |byte: usize| nonzero().filter(|lane| (0x08..0x60).contains(&(lane[byte] & 0x7f))).count();
    moderate(3) * 10 >= nonzero().count() * 9 && moderate(2) * 10 < moderate(3) * 8
}

#[cfg(test)]
mod tests {
    use super::*;

    fn data<const N: usize>(bytes: usize, element: impl Fn(u32) -> [u8; N]) -> Vec<u8> {
        let random =
            |index: usize| ((index as u64 + 1).pow(2).wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 32) as u32;
        (0..bytes / N).flat_map(|index| element(random(index))).collect()
    }

    fn weight(random: u32) -> [u8; 4] {
        ((random as f32 / u32::MAX as f32 - 0.5) * 0.1).to_le_bytes()
    }

    #[test]
    fn integers_and_masks_are_kept() {
        assert!(is_worth_keeping(&data(5 << 20, |r| (i64::from(r) - 100).to_le_bytes())));
        assert!(is_worth_keeping(&data(5 << 20, |r| (r % 250_000).to_le_bytes())));
        assert!(is_worth_keeping(&data(2 << 20, |r| [u8::from(r % 3 == 0)])));
        assert!(is_worth_keeping(&data(2 << 20, |r| [20 + (r % 60) as u8])));
        assert!(is_worth_keeping(&data(2 << 20, |r| [r as u8])));
    }

    #[test]
    fn weights_and_images_are_kept_only_when_small() {
        assert!(is_worth_keeping(&data(SMALL, weight)));
        assert!(!is_worth_keeping(&data(2 << 20, weight)));
        assert!(!is_worth_keeping(&data(2 << 20, |r| [weight(r)[2], weight(r)[3]])));
        assert!(!is_worth_keeping(&data(5 << 20, |r| [r as u8])));
    }

    #[test]
    fn unaligned_copies_and_fills_change_exactly_their_range() {
        for bytes in [1, 5000, WORTH_DROPPING + 123] {
            let mut source = vec![0; bytes];
            source[bytes - 1] = 9;
            let mut target = vec![7_u8; bytes + 20];
            let start = target.as_mut_ptr() as usize + 10;
            // SAFETY: both ranges lie inside the vectors.
            unsafe { copy(start, source.as_ptr() as usize, bytes, true) };
            assert_eq!(target, [&[7; 10][..], &source, &[7; 10]].concat());
            // SAFETY: as above.
            unsafe { fill(start, &[3], bytes) };
            assert_eq!(target, [&[7; 10][..], &vec![3; bytes], &[7; 10]].concat());
        }
    }
}
