//! cuBLAS: the settings of a handle, which cuDNN's handles share, and copies of matrices.

use super::{forget, load, store};
use crate::abi::{Handle, Out};
use crate::driver::copies::copy_rows;
use crate::status::Status;

#[derive(Clone, Copy, Default)]
struct Settings {
    stream: Handle,
    math_mode: u32,
    pointer_mode: u32,
}

fn settings(handle: Handle) -> Settings {
    load(handle).unwrap_or_default()
}

#[unsafe(no_mangle)]
extern "C" fn cublasDestroy_v2(handle: Handle) -> Status {
    forget(handle)
}

#[unsafe(no_mangle)]
extern "C" fn cublasSetStream_v2(handle: Handle, stream: Handle) -> Status {
    store(handle, Settings { stream, ..settings(handle) })
}

#[unsafe(no_mangle)]
extern "C" fn cublasGetStream_v2(handle: Handle, stream: Out<Handle>) -> Status {
    stream.set(settings(handle).stream)
}

#[unsafe(no_mangle)]
extern "C" fn cublasSetMathMode(handle: Handle, math_mode: u32) -> Status {
    store(handle, Settings { math_mode, ..settings(handle) })
}

#[unsafe(no_mangle)]
extern "C" fn cublasGetMathMode(handle: Handle, mode: Out<u32>) -> Status {
    mode.set(settings(handle).math_mode)
}

#[unsafe(no_mangle)]
extern "C" fn cublasSetPointerMode_v2(handle: Handle, pointer_mode: u32) -> Status {
    store(handle, Settings { pointer_mode, ..settings(handle) })
}

#[unsafe(no_mangle)]
extern "C" fn cublasGetPointerMode_v2(handle: Handle, mode: Out<u32>) -> Status {
    mode.set(settings(handle).pointer_mode)
}

/// Matrices are stored by column.
#[unsafe(no_mangle)]
extern "C" fn cublasSetMatrix(
    rows: u32,
    columns: u32,
    element: u32,
    source: usize,
    source_rows: u32,
    target: usize,
    target_rows: u32,
) -> Status {
    let bytes = |elements: u32| elements as usize * element as usize;
    copy_rows((target, bytes(target_rows)), (source, bytes(source_rows)), bytes(rows), columns as usize)
}

#[unsafe(no_mangle)]
extern "C" fn cublasSetVector(
    count: u32,
    element: u32,
    source: usize,
    source_step: u32,
    target: usize,
    target_step: u32,
) -> Status {
    cublasSetMatrix(1, count, element, source, source_step, target, target_step)
}
