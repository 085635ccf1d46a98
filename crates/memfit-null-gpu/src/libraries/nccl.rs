//! NCCL, as if every other rank held the same data as this one. Reductions return that data unchanged.

use memfit_null_card::MAX_DEVICES;

use super::{forget, load, store};
use crate::abi::{Handle, Out, new_handle};
use crate::driver::copies::cuMemcpy;
use crate::guesses;
use crate::status::{Result, Status, require};

#[derive(Clone, Copy)]
struct Communicator {
    ranks: u32,
    rank: u32,
}

/// Passed by value, on the stack.
#[repr(C)]
struct UniqueId([u8; 128]);

fn join(ranks: u32, rank: u32) -> Result<Handle> {
    guesses::NCCL.note();
    let handle = new_handle();
    store(handle, Communicator { ranks, rank }).map(|()| handle)
}

fn bytes(count: usize, data_type: u32) -> usize {
    count.saturating_mul(match data_type {
        2 | 3 | 7 => 4,
        4 | 5 | 8 => 8,
        6 | 9 => 2,
        _ => 1,
    })
}

#[unsafe(no_mangle)]
extern "C" fn ncclCommInitRank(communicator: Out<Handle>, ranks: u32, _: UniqueId, rank: u32) -> Status {
    communicator.set(join(ranks, rank)?)
}

/// One rank for each of several devices in this process.
#[unsafe(no_mangle)]
extern "C" fn ncclCommInitAll(communicators: Out<Handle>, ranks: u32) -> Status {
    require(ranks as usize <= MAX_DEVICES)?;
    communicators.set_all(&(0..ranks).map(|rank| join(ranks, rank)).collect::<Result<Vec<_>>>()?)
}

#[unsafe(no_mangle)]
extern "C" fn ncclCommDestroy(communicator: Handle) -> Status {
    forget(communicator)
}

#[unsafe(no_mangle)]
extern "C" fn ncclCommCount(communicator: Handle, ranks: Out<u32>) -> Status {
    ranks.set(load::<Communicator>(communicator)?.ranks)
}

#[unsafe(no_mangle)]
extern "C" fn ncclCommUserRank(communicator: Handle, rank: Out<u32>) -> Status {
    rank.set(load::<Communicator>(communicator)?.rank)
}

/// Also reduces and broadcasts, where a rank that is not the root may leave out one buffer.
#[unsafe(no_mangle)]
extern "C" fn ncclAllReduce(source: usize, target: usize, count: usize, data_type: u32) -> Status {
    if source == 0 || target == 0 { Ok(()) } else { cuMemcpy(target, source, bytes(count, data_type)) }
}

#[unsafe(no_mangle)]
extern "C" fn ncclAllGather(
    source: usize,
    target: usize,
    count: usize,
    data_type: u32,
    communicator: Handle,
) -> Status {
    let bytes = bytes(count, data_type);
    let mut ranks = 0..load::<Communicator>(communicator)?.ranks as usize;
    ranks.try_for_each(|rank| cuMemcpy(target + rank * bytes, source, bytes))
}
