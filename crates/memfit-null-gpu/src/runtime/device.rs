//! The runtime's device calls, with the property structures of CUDA 12 and 13.

use super::{Entry, select, selected, with_driver};
use crate::abi::{Out, Word};
use crate::driver::device::{self as driver, Ordinal, on_card};
use crate::driver::kernels;
use crate::process::process;
use crate::status::Status;
use crate::{hardware, visible};

const CUDA_12_BYTES: usize = 1032;
const CUDA_13_BYTES: usize = 1008;

/// For each field of `cudaDeviceProp`: its attribute, and its offsets in CUDA 12 and 13 (0 if dropped).
/// The values are below 2^32, so a `size_t` needs only its low half written.
#[rustfmt::skip]
const FIELDS: &[(u32, usize, usize)] = &[
    (8, 296, 296),   // sharedMemPerBlock
    (12, 304, 304),  // regsPerBlock
    (10, 308, 308),  // warpSize
    (11, 312, 312),  // memPitch
    (1, 320, 320),   // maxThreadsPerBlock
    (2, 324, 324), (3, 328, 328), (4, 332, 332), // maxThreadsDim
    (5, 336, 336), (6, 340, 340), (7, 344, 344), // maxGridSize
    (13, 348, 0),    // clockRate
    (9, 352, 352),   // totalConstMem
    (75, 360, 360),  // major
    (76, 364, 364),  // minor
    (14, 368, 368),  // textureAlignment
    (51, 376, 376),  // texturePitchAlignment
    (15, 384, 0),    // deviceOverlap
    (16, 388, 384),  // multiProcessorCount
    (19, 400, 392),  // canMapHostMemory
    (31, 576, 560),  // concurrentKernels
    (33, 584, 568),  // pciBusID
    (40, 600, 584),  // asyncEngineCount
    (41, 604, 588),  // unifiedAddressing
    (36, 608, 0),    // memoryClockRate
    (37, 612, 592),  // memoryBusWidth
    (38, 616, 596),  // l2CacheSize
    (39, 624, 604),  // maxThreadsPerMultiProcessor
    (78, 628, 608),  // streamPrioritiesSupported
    (79, 632, 612),  // globalL1CacheSupported
    (80, 636, 616),  // localL1CacheSupported
    (81, 640, 624),  // sharedMemPerMultiprocessor
    (82, 648, 632),  // regsPerMultiprocessor
    (83, 652, 636),  // managedMemory
    (89, 676, 656),  // concurrentManagedAccess
    (90, 680, 660),  // computePreemptionSupported
    (91, 684, 664),  // canUseHostPointerForRegisteredMem
    (95, 688, 668),  // cooperativeLaunch
    (97, 696, 672),  // sharedMemPerBlockOptin
    (106, 712, 688), // maxBlocksPerMultiProcessor
    (111, 720, 696), // reservedSharedMemPerBlock
    (99, 728, 704),  // hostRegisterSupported
    (115, 744, 720), // memoryPoolsSupported
    (125, 768, 744), // ipcEventSupported
    (120, 772, 748), // clusterLaunch
];

fn write_properties(properties: Out<u8>, ordinal: Ordinal, bytes: usize) -> Status {
    static TOTAL: Entry = Entry::new(c"cuDeviceTotalMem", 12000);
    let (device, spec) = (on_card(ordinal)?, process().card.spec());
    let total = Out::<u64>::capture(|total| TOTAL.call(&[total.into(), Word(ordinal as usize)]))?;
    let mut structure = vec![0; bytes];
    let mut put = |offset: usize, value: &[u8]| structure[offset..][..value.len()].copy_from_slice(value);
    put(0, &spec.name.as_bytes()[..spec.name.len().min(255)]);
    put(256, &visible::uuid(device));
    put(288, &total.to_le_bytes());
    for &(attribute, in_12, in_13) in FIELDS {
        if let offset @ 1.. = if bytes == CUDA_12_BYTES { in_12 } else { in_13 } {
            put(offset, &hardware::attribute(&spec, device, attribute).to_le_bytes());
        }
    }
    properties.set_all(&structure)
}

/// CUDA 12's headers send this name to `_v2`, so only CUDA 13 calls it.
#[unsafe(no_mangle)]
extern "C" fn cudaGetDeviceProperties(properties: Out<u8>, ordinal: Ordinal) -> Status {
    with_driver(|| write_properties(properties, ordinal, CUDA_13_BYTES))
}

#[unsafe(no_mangle)]
extern "C" fn cudaGetDeviceProperties_v2(properties: Out<u8>, ordinal: Ordinal) -> Status {
    with_driver(|| write_properties(properties, ordinal, CUDA_12_BYTES))
}

#[unsafe(no_mangle)]
extern "C" fn cudaGetDeviceCount(count: Out<u32>) -> Status {
    count.offer(0);
    with_driver(|| driver::cuDeviceGetCount(count))
}

#[unsafe(no_mangle)]
extern "C" fn cudaGetDevice(ordinal: Out<Ordinal>) -> Status {
    with_driver(|| ordinal.set(selected()?))
}

#[unsafe(no_mangle)]
extern "C" fn cudaSetDevice(ordinal: Ordinal) -> Status {
    with_driver(|| select(ordinal))
}

#[unsafe(no_mangle)]
extern "C" fn cudaDeviceReset() -> Status {
    static RESET: Entry = Entry::new(c"cuDevicePrimaryCtxReset", 12000);
    with_driver(|| RESET.call(&[Word(selected()? as usize)]))
}

#[unsafe(no_mangle)]
extern "C" fn cudaDeviceGetAttribute(value: Out<u32>, number: u32, ordinal: Ordinal) -> Status {
    with_driver(|| driver::cuDeviceGetAttribute(value, number, ordinal))
}

#[unsafe(no_mangle)]
extern "C" fn cudaDeviceGetPCIBusId(id: Out<u8>, capacity: u32, ordinal: Ordinal) -> Status {
    with_driver(|| driver::cuDeviceGetPCIBusId(id, capacity, ordinal))
}

#[unsafe(no_mangle)]
extern "C" fn cudaDeviceCanAccessPeer(can: Out<u32>, ordinal: Ordinal, peer: Ordinal) -> Status {
    with_driver(|| driver::cuDeviceCanAccessPeer(can, ordinal, peer))
}

#[unsafe(no_mangle)]
extern "C" fn cudaFuncGetAttributes(attributes: Out<[u32; 36]>) -> Status {
    let mut structure = [0; 36];
    // After three sizes: threads, registers, the two versions, the cache mode and dynamic shared memory.
    structure[6..12].copy_from_slice(&[0, 4, 5, 6, 7, 8].map(kernels::attribute));
    with_driver(|| attributes.set(structure))
}
