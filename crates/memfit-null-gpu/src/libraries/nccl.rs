//! NCCL, as if every other rank held the same data as this one. Reductions return that data unchanged.

use std::cell::RefCell;

use memfit_null_card::MAX_DEVICES;

use super::{forget, load, nccl_buffers, store};
use crate::abi::{Handle, In, Out, new_handle};
use crate::driver::context::{self, ordinal_of};
use crate::driver::copies::{cuMemcpy, cuMemsetD8_v2};
use crate::driver::device::{Ordinal, on_card};
use crate::status::{Result, Status, require};

#[derive(Clone, Copy)]
struct Communicator {
    ranks: u32,
    rank: u32,
}

/// Passed by value, on the stack.
#[repr(C)]
struct UniqueId([u8; 128]);

fn join(ranks: u32, rank: u32, device: usize) -> Result<Handle> {
    let handle = new_handle();
    nccl_buffers::open(handle, device, ranks)?;
    store(handle, Communicator { ranks, rank }).map(|()| handle)
}

fn current_device() -> Result<usize> {
    on_card(context::current().map_or(0, ordinal_of))
}

/// For an exchange with single peers, and not through the communicator's ring.
fn connect(communicator: Handle, peers: impl IntoIterator<Item = u32>) -> Status {
    let own = load::<Communicator>(communicator)?.rank;
    peers
        .into_iter()
        .filter(|peer| *peer != own)
        .try_for_each(|peer| nccl_buffers::connect(communicator, peer))
}

fn bytes(count: usize, data_type: u32) -> usize {
    count.saturating_mul(match data_type {
        2 | 3 | 7 => 4,
        4 | 5 | 8 => 8,
        6 | 9 => 2,
        _ => 1,
    })
}

/// One rank's part. Large ones are weights or gradients, which steer nothing and come by the gigabyte.
fn pass_on(target: usize, source: usize, bytes: usize) -> Status {
    const LARGEST_KEPT: usize = 1 << 20;
    if bytes <= LARGEST_KEPT || target == source {
        cuMemcpy(target, source, bytes)
    } else {
        cuMemsetD8_v2(target, 0, bytes)
    }
}

#[unsafe(no_mangle)]
extern "C" fn ncclCommInitRank(communicator: Out<Handle>, ranks: u32, _: UniqueId, rank: u32) -> Status {
    communicator.set(join(ranks, rank, current_device()?)?)
}

/// One rank for each of several devices in this process.
#[unsafe(no_mangle)]
extern "C" fn ncclCommInitAll(communicators: Out<Handle>, ranks: u32, ordinals: In<Ordinal>) -> Status {
    require(ranks as usize <= MAX_DEVICES)?;
    let listed = ordinals.get_all(ranks as usize).unwrap_or_else(|_| (0..ranks).collect());
    let joined = (0..).zip(listed).map(|(rank, ordinal)| join(ranks, rank, on_card(ordinal)?));
    communicators.set_all(&joined.collect::<Result<Vec<_>>>()?)
}

#[unsafe(no_mangle)]
extern "C" fn ncclCommDestroy(communicator: Handle) -> Status {
    nccl_buffers::close(communicator);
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

#[unsafe(no_mangle)]
extern "C" fn ncclCommInitRankScalable(communicator: Out<Handle>, ranks: u32, rank: u32) -> Status {
    communicator.set(join(ranks, rank, current_device()?)?)
}

/// Also reduces and broadcasts, where a rank that is not the root may leave out one buffer.
#[unsafe(no_mangle)]
extern "C" fn ncclAllReduce(source: usize, target: usize, count: usize, data_type: u32) -> Status {
    if source == 0 || target == 0 { Ok(()) } else { pass_on(target, source, bytes(count, data_type)) }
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
    ranks.try_for_each(|rank| pass_on(target + rank * bytes, source, bytes))
}

#[unsafe(no_mangle)]
extern "C" fn ncclGather(
    source: usize,
    target: usize,
    count: usize,
    data_type: u32,
    root: u32,
    communicator: Handle,
) -> Status {
    let Communicator { ranks, rank } = load(communicator)?;
    let is_root = rank == root;
    connect(communicator, if is_root { 0..ranks } else { root..root + 1 })?;
    if is_root { ncclAllGather(source, target, count, data_type, communicator) } else { Ok(()) }
}

/// Every rank sends this one the part that it would send itself.
#[unsafe(no_mangle)]
extern "C" fn ncclAlltoAll(
    source: usize,
    target: usize,
    count: usize,
    data_type: u32,
    communicator: Handle,
) -> Status {
    let Communicator { ranks, rank } = load(communicator)?;
    connect(communicator, 0..ranks)?;
    let own_part = rank as usize * bytes(count, data_type);
    ncclAllGather(source + own_part, target, count, data_type, communicator)
}

/// Calls between `ncclGroupStart` and `ncclGroupEnd`. PyTorch builds a gather from one broadcast for each
/// rank, and an exchange from sends and receives, so what this rank gave stands for what the others did.
#[derive(Default)]
struct Group {
    depth: u32,
    /// Address and size, of what this rank last gave and of what it is to be given.
    given: Option<(usize, usize)>,
    awaited: Vec<(usize, usize)>,
}

thread_local! {
    static GROUP: RefCell<Group> = RefCell::default();
}

fn note_in_group(buffer: (usize, usize), is_given: bool) {
    GROUP.with_borrow_mut(|group| match group.depth {
        0 => {}
        _ if is_given => group.given = Some(buffer),
        _ => group.awaited.push(buffer),
    });
}

#[unsafe(no_mangle)]
#[expect(clippy::unnecessary_wraps, reason = "NCCL's signature")]
extern "C" fn ncclGroupStart() -> Status {
    GROUP.with_borrow_mut(|group| group.depth += 1);
    Ok(())
}

#[unsafe(no_mangle)]
extern "C" fn ncclGroupEnd() -> Status {
    let group = GROUP.take();
    match group {
        Group { depth: 2.., .. } => GROUP.set(Group { depth: group.depth - 1, ..group }),
        Group { given: Some((source, given_bytes)), awaited, .. } => {
            for (target, bytes) in awaited {
                cuMemcpy(target, source, bytes.min(given_bytes))?;
            }
        }
        Group { .. } => {}
    }
    Ok(())
}

#[unsafe(no_mangle)]
extern "C" fn ncclBroadcast(
    source: usize,
    target: usize,
    count: usize,
    data_type: u32,
    root: u32,
    communicator: Handle,
) -> Status {
    let is_root = load::<Communicator>(communicator)?.rank == root;
    note_in_group((target, bytes(count, data_type)), is_root);
    if is_root { ncclAllReduce(source, target, count, data_type) } else { Ok(()) }
}

#[unsafe(no_mangle)]
extern "C" fn ncclSend(
    source: usize,
    count: usize,
    data_type: u32,
    peer: u32,
    communicator: Handle,
) -> Status {
    note_in_group((source, bytes(count, data_type)), true);
    connect(communicator, [peer])
}

#[unsafe(no_mangle)]
extern "C" fn ncclRecv(
    target: usize,
    count: usize,
    data_type: u32,
    peer: u32,
    communicator: Handle,
) -> Status {
    note_in_group((target, bytes(count, data_type)), false);
    connect(communicator, [peer])
}
