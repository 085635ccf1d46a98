//! What NCCL keeps on a card, outside the framework's allocator. These are estimates from public reports.

use std::collections::{BTreeMap, BTreeSet};

use crate::abi::Handle;
use crate::driver::memory::{charge, refund};
use crate::process::process;
use crate::status::{Error, INVALID_VALUE, Status};

/// Each takes 0.5 to 1.6 GB in NVIDIA/nccl 864 and 964. One of a single rank connects to nothing.
const COMMUNICATOR_BYTES: usize = 1 << 30;
const LONE_COMMUNICATOR_BYTES: usize = 512 << 20;
/// An all-to-all among eight H100s added 3.3 GB in NVIDIA/nccl 1685. Peers on other nodes share their buffers.
const PEER_BYTES: usize = 480 << 20;
const MOST_PEERS: usize = 7;
const UNHANDLED_CUDA_ERROR: Error = Error::new(1);

#[derive(Default)]
pub struct Buffers(BTreeMap<Handle, Held>);

#[derive(Default)]
struct Held {
    device: usize,
    bytes: usize,
    peers: BTreeSet<u32>,
}

pub fn open(communicator: Handle, device: usize, ranks: u32) -> Status {
    let mut buffers = process().nccl.lock();
    buffers.0.insert(communicator, Held { device, ..Held::default() });
    buffers.take(communicator, if ranks > 1 { COMMUNICATOR_BYTES } else { LONE_COMMUNICATOR_BYTES })
}

pub fn connect(communicator: Handle, peer: u32) -> Status {
    let mut buffers = process().nccl.lock();
    let peers = &mut buffers.0.get_mut(&communicator).ok_or(INVALID_VALUE)?.peers;
    if peers.len() < MOST_PEERS && peers.insert(peer) {
        buffers.take(communicator, PEER_BYTES)
    } else {
        Ok(())
    }
}

pub fn close(communicator: Handle) {
    if let Some(held) = process().nccl.lock().0.remove(&communicator).filter(|held| held.bytes > 0) {
        refund(held.device, held.bytes);
    }
}

impl Buffers {
    fn take(&mut self, communicator: Handle, bytes: usize) -> Status {
        let card = &process().card;
        if !card.spec().charges_nccl {
            return Ok(());
        }
        let device = self.0.get(&communicator).ok_or(INVALID_VALUE)?.device;
        let before: usize = self.0.values().filter(|held| held.device == device).map(|held| held.bytes).sum();
        card.note_nccl((before + bytes) as u64);
        charge(device, bytes).map_err(|_| UNHANDLED_CUDA_ERROR)?;
        self.0.entry(communicator).or_default().bytes += bytes;
        Ok(())
    }
}
