//! The runtime's memory calls that differ from the driver's.

use super::{Entry, with_context, with_driver};
use crate::abi::{Out, Word};
use crate::driver::context::ordinal_of;
use crate::driver::copies::copy_rows;
use crate::driver::memory::{Kind, SharingHandle, cuIpcOpenMemHandle_v2, memory};
use crate::driver::pointers::{DEVICE_MEMORY, HOST_MEMORY};
use crate::status::Status;

#[unsafe(no_mangle)]
extern "C" fn cudaMalloc(address: Out<usize>, bytes: usize) -> Status {
    static ALLOCATE: Entry = Entry::new(c"cuMemAlloc", 12000);
    address.offer(0);
    with_context(|| if bytes == 0 { Ok(()) } else { ALLOCATE.call(&[address.into(), Word(bytes)]) })
}

#[unsafe(no_mangle)]
extern "C" fn cudaMallocPitch(address: Word, pitch: Word, width: Word, height: Word) -> Status {
    static ALLOCATE: Entry = Entry::new(c"cuMemAllocPitch", 12000);
    const ELEMENT_BYTES: Word = Word(4);
    with_context(|| ALLOCATE.call(&[address, pitch, width, height, ELEMENT_BYTES]))
}

#[unsafe(no_mangle)]
extern "C" fn cudaMemcpy2D(
    target: usize,
    target_pitch: usize,
    source: usize,
    source_pitch: usize,
    width: usize,
    rows: usize,
) -> Status {
    with_context(|| copy_rows((target, target_pitch), (source, source_pitch), width, rows))
}

#[unsafe(no_mangle)]
extern "C" fn cudaIpcOpenMemHandle(address: Out<usize>, handle: SharingHandle) -> Status {
    with_context(|| cuIpcOpenMemHandle_v2(address, handle))
}

/// A device variable's shadow on the host is as large as the variable, and no kernel will read either.
#[unsafe(no_mangle)]
extern "C" fn cudaGetSymbolAddress(address: Out<usize>, shadow: usize) -> Status {
    with_context(|| address.set(shadow))
}

/// All of CUDA 12's structure, and the start of CUDA 13's.
#[derive(Clone, Copy)]
#[repr(C)]
struct PointerAttributes {
    kind: u32,
    ordinal: i32,
    device_address: usize,
    host_address: usize,
}

#[unsafe(no_mangle)]
extern "C" fn cudaPointerGetAttributes(attributes: Out<PointerAttributes>, address: usize) -> Status {
    const MANAGED_MEMORY: u32 = 3;
    const UNREGISTERED: PointerAttributes =
        PointerAttributes { kind: 0, ordinal: -2, device_address: 0, host_address: 0 };
    with_driver(|| {
        let Some(region) = memory()?.region_at(address) else {
            return attributes.set(PointerAttributes { host_address: address, ..UNREGISTERED });
        };
        let (kind, host_address) = match region.kind {
            Kind::Managed => (MANAGED_MEMORY, address),
            _ if region.is_host() => (HOST_MEMORY, address),
            _ => (DEVICE_MEMORY, 0),
        };
        let ordinal = ordinal_of(region.context).cast_signed();
        attributes.set(PointerAttributes { kind, ordinal, device_address: address, host_address })
    })
}
