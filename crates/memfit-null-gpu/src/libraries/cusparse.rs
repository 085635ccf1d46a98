//! cuSPARSE: the shape of a sparse matrix, which callers read back after a sparse product.

use super::{load, store};
use crate::abi::{Handle, Out, new_handle};
use crate::status::Status;

#[derive(Clone, Copy)]
struct Shape {
    rows: u64,
    columns: u64,
    entries: u64,
}

#[unsafe(no_mangle)]
extern "C" fn cusparseCreateCsr(matrix: Out<Handle>, rows: u64, columns: u64, entries: u64) -> Status {
    let handle = new_handle();
    matrix.set(handle)?;
    store(handle, Shape { rows, columns, entries })
}

#[unsafe(no_mangle)]
extern "C" fn cusparseSpMatGetSize(
    matrix: Handle,
    rows: Out<u64>,
    columns: Out<u64>,
    entries: Out<u64>,
) -> Status {
    let shape: Shape = load(matrix)?;
    rows.set(shape.rows).and(columns.set(shape.columns)).and(entries.set(shape.entries))
}
