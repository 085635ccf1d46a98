//! `cuGetProcAddress`, through which NVIDIA's libraries find every call: it must give out the hooks too.

use std::ffi::{CStr, c_char};

use crate::driver::{self, Out, Status};
use crate::{contexts, plain, pools, virtual_memory};

const PER_THREAD_STREAM: u64 = 2;

/// The hook with the signature that `name` has in this CUDA version. Before 3020, sizes had 32 bits.
fn hook(name: &[u8], version: i32, flags: u64) -> Option<*const ()> {
    Some(match (name, version, flags & PER_THREAD_STREAM != 0) {
        (b"cuGetProcAddress", 12000.., _) => cuGetProcAddress_v2 as _,
        (b"cuGetProcAddress", ..) => cuGetProcAddress as _,

        (b"cuDevicePrimaryCtxRetain", ..) => contexts::cuDevicePrimaryCtxRetain as _,
        (b"cuDevicePrimaryCtxRelease", 11000.., _) => contexts::cuDevicePrimaryCtxRelease_v2 as _,
        (b"cuDevicePrimaryCtxRelease", ..) => contexts::cuDevicePrimaryCtxRelease as _,
        (b"cuDevicePrimaryCtxReset", 11000.., _) => contexts::cuDevicePrimaryCtxReset_v2 as _,
        (b"cuDevicePrimaryCtxReset", ..) => contexts::cuDevicePrimaryCtxReset as _,
        (b"cuCtxCreate", 12050.., _) => contexts::cuCtxCreate_v4 as _,
        (b"cuCtxCreate", 11040.., _) => contexts::cuCtxCreate_v3 as _,
        (b"cuCtxCreate", 3020.., _) => contexts::cuCtxCreate_v2 as _,
        (b"cuCtxDestroy", 4000.., _) => contexts::cuCtxDestroy_v2 as _,

        (b"cuMemAlloc", 3020.., _) => plain::cuMemAlloc_v2 as _,
        (b"cuMemAllocManaged", ..) => plain::cuMemAllocManaged as _,
        (b"cuMemAllocPitch", 3020.., _) => plain::cuMemAllocPitch_v2 as _,
        (b"cuMemFree", 3020.., _) => plain::cuMemFree_v2 as _,
        (b"cuMemGetInfo", 3020.., _) => plain::cuMemGetInfo_v2 as _,
        (b"cuDeviceTotalMem", 3020.., _) => plain::cuDeviceTotalMem_v2 as _,

        (b"cuMemCreate", ..) => virtual_memory::cuMemCreate as _,
        (b"cuMemRelease", ..) => virtual_memory::cuMemRelease as _,
        (b"cuMemRetainAllocationHandle", ..) => virtual_memory::cuMemRetainAllocationHandle as _,
        (b"cuMemMap", ..) => virtual_memory::cuMemMap as _,
        (b"cuMemUnmap", ..) => virtual_memory::cuMemUnmap as _,

        (b"cuMemAllocAsync", _, false) => pools::cuMemAllocAsync as _,
        (b"cuMemAllocAsync", _, true) => pools::cuMemAllocAsync_ptsz as _,
        (b"cuMemAllocFromPoolAsync", _, false) => pools::cuMemAllocFromPoolAsync as _,
        (b"cuMemAllocFromPoolAsync", _, true) => pools::cuMemAllocFromPoolAsync_ptsz as _,
        (b"cuMemFreeAsync", _, false) => pools::cuMemFreeAsync as _,
        (b"cuMemFreeAsync", _, true) => pools::cuMemFreeAsync_ptsz as _,
        (b"cuMemPoolCreate", ..) => pools::cuMemPoolCreate as _,
        (b"cuMemPoolTrimTo", ..) => pools::cuMemPoolTrimTo as _,
        (b"cuMemPoolDestroy", ..) => pools::cuMemPoolDestroy as _,
        _ => return None,
    })
}

/// Replaces only what the driver found, so that its answer on what exists stands.
fn substitute(name: *const c_char, function: Out<usize>, version: i32, flags: u64) {
    if let Some(function) = function.filter(|function| **function != 0) {
        // SAFETY: the driver has just found a function by this name, so it is a C string.
        let name = unsafe { CStr::from_ptr(name) };
        *function = hook(name.to_bytes(), version, flags).map_or(*function, |hook| hook as usize);
    }
}

#[unsafe(no_mangle)]
extern "C" fn cuGetProcAddress(
    name: *const c_char,
    mut function: Out<usize>,
    version: i32,
    flags: u64,
) -> Status {
    driver::cuGetProcAddress(name, function.as_deref_mut(), version, flags)
        .map(|()| substitute(name, function, version, flags))
}

#[unsafe(no_mangle)]
extern "C" fn cuGetProcAddress_v2(
    name: *const c_char,
    mut function: Out<usize>,
    version: i32,
    flags: u64,
    outcome: Out<u32>,
) -> Status {
    driver::cuGetProcAddress_v2(name, function.as_deref_mut(), version, flags, outcome)
        .map(|()| substitute(name, function, version, flags))
}
