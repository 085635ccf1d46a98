//! Questions about kernels. Every kernel is a light one, compiled for this very device.

use crate::abi::{Handle, Out};
use crate::hardware::{self, BLOCKS_PER_MULTIPROCESSOR, THREADS_PER_MULTIPROCESSOR};
use crate::process::process;
use crate::status::{Status, require};

/// An attribute by its number in the driver API.
pub fn attribute(number: u32) -> u32 {
    match number {
        0 => 1024, // threads in a block
        4 => 32,   // registers in a thread
        5 | 6 => {
            // PTX and binary versions. CUB refuses one that PyTorch's wheels are not built for.
            match process().card.spec().capability {
                (7, 5..) => 75,
                (8, 6..) => 86,
                (major, _) => major * 10,
            }
        }
        8 => 48 << 10, // dynamic shared memory
        _ => 0,
    }
}

#[unsafe(no_mangle)]
extern "C" fn cuFuncGetAttribute(value: Out<u32>, number: u32) -> Status {
    value.set(attribute(number))
}

#[unsafe(no_mangle)]
extern "C" fn cuOccupancyMaxActiveBlocksPerMultiprocessor(
    blocks: Out<u32>,
    _: Handle,
    threads: u32,
) -> Status {
    require(threads > 0)?;
    let spec = process().card.spec();
    let by_threads = hardware::attribute(&spec, 0, THREADS_PER_MULTIPROCESSOR) / threads;
    blocks.set(by_threads.clamp(1, hardware::attribute(&spec, 0, BLOCKS_PER_MULTIPROCESSOR)))
}

#[unsafe(no_mangle)]
extern "C" fn cuLinkComplete(_: Handle, image: Out<*const u8>, bytes: Out<usize>) -> Status {
    static EMPTY_IMAGE: [u8; 64] = [0; 64];
    bytes.offer(EMPTY_IMAGE.len());
    image.set(EMPTY_IMAGE.as_ptr())
}
