//! cuBLAS: the settings of a handle, which cuDNN's handles share, descriptors, and copies of matrices.

use std::collections::BTreeMap;

use super::{change, forget, load, store};
use crate::abi::{Handle, In, Out, new_handle};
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

/// A cuBLASLt descriptor's attributes by number. XLA reads back the types that it set.
struct Attributes(BTreeMap<u32, Vec<u8>>);

/// The arguments of a create call are its descriptor's first attributes.
fn create(descriptor: Out<Handle>, first: &[u32]) -> Status {
    let handle = new_handle();
    descriptor.set(handle)?;
    store(handle, Attributes((0..).zip(first.iter().map(|value| value.to_le_bytes().to_vec())).collect()))
}

#[unsafe(no_mangle)]
extern "C" fn cublasLtMatmulDescCreate(
    descriptor: Out<Handle>,
    compute_type: u32,
    scale_type: u32,
) -> Status {
    create(descriptor, &[compute_type, scale_type])
}

#[unsafe(no_mangle)]
extern "C" fn cublasLtMatrixLayoutCreate(
    layout: Out<Handle>,
    kind: u32,
    rows: u32,
    columns: u32,
    step: u32,
) -> Status {
    const BY_COLUMN: u32 = 0;
    const BATCH: u32 = 1;
    create(layout, &[kind, BY_COLUMN, rows, columns, step, BATCH])
}

#[unsafe(no_mangle)]
extern "C" fn cublasLtMatrixLayoutSetAttribute(
    descriptor: Handle,
    number: u32,
    value: In<u8>,
    bytes: usize,
) -> Status {
    let value = value.get_all(bytes)?;
    change(descriptor, |attributes: &mut Attributes| drop(attributes.0.insert(number, value)))
}

/// One that was never set is 0.
#[unsafe(no_mangle)]
extern "C" fn cublasLtMatrixLayoutGetAttribute(
    descriptor: Handle,
    number: u32,
    value: Out<u8>,
    room: usize,
    written: Out<usize>,
) -> Status {
    let mut bytes = change(descriptor, |attributes: &mut Attributes| attributes.0.get(&number).cloned())?
        .unwrap_or_default();
    bytes.resize(room, 0);
    written.offer(room);
    value.set_all(&bytes)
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
