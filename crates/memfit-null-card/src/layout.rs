//! The card's mapped file. Every field is atomic, since other processes write it at any time.

use std::fs::File;
use std::io;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicU8, AtomicU32, AtomicU64};

use memmap2::MmapRaw;

use crate::CardSpec;

/// The most devices that a card can have.
pub const MAX_DEVICES: usize = 16;
/// The most processes that can use the card at once.
pub(crate) const MAX_SHARES: usize = 1024;
/// Changes with the layout.
const MAGIC: u64 = u64::from_le_bytes(*b"nullcrd4");
const NOT_GIVEN: u64 = u64::MAX;

pub(crate) type PerDevice = [AtomicU64; MAX_DEVICES];

#[repr(C)]
pub(crate) struct Layout {
    magic: AtomicU64,
    /// Counts resets, so that a straggler from one trial cannot touch the next.
    pub generation: AtomicU64,
    /// Ends at the first zero.
    name: [AtomicU8; 255],
    capability: [AtomicU32; 2],
    multiprocessors: AtomicU32,
    pub devices: AtomicU32,
    pub total_bytes: AtomicU64,
    pub held_bytes: AtomicU64,
    workspace_bytes: AtomicU64,
    pub overcommit: AtomicU32,
    charges_nccl: AtomicU32,
    pub used_cuda: AtomicU32,
    pub was_shared: AtomicU32,
    pub refusals: AtomicU64,
    pub peak_bytes: PerDevice,
    pub managed_bytes: AtomicU64,
    pub pinned_bytes: AtomicU64,
    pub nccl_bytes: AtomicU64,
    /// Shares from this index on have never been taken.
    pub shares_taken: AtomicU32,
    pub shares: [PerDevice; MAX_SHARES],
}

impl Layout {
    /// Becomes an unused card of this kind.
    pub fn start(&self, spec: &CardSpec) {
        self.generation.fetch_add(1, SeqCst);
        let name = &spec.name[..spec.name.floor_char_boundary(self.name.len())];
        for (cell, byte) in self.name.iter().zip(name.bytes().chain(std::iter::repeat(0))) {
            cell.store(byte, SeqCst);
        }
        self.capability[0].store(spec.capability.0, SeqCst);
        self.capability[1].store(spec.capability.1, SeqCst);
        self.multiprocessors.store(spec.multiprocessors, SeqCst);
        self.devices.store(spec.devices, SeqCst);
        self.total_bytes.store(spec.total_bytes, SeqCst);
        self.held_bytes.store(spec.held_bytes, SeqCst);
        self.workspace_bytes.store(spec.workspace_bytes.unwrap_or(NOT_GIVEN), SeqCst);
        self.overcommit.store(spec.overcommit.into(), SeqCst);
        self.charges_nccl.store(spec.charges_nccl.into(), SeqCst);
        self.used_cuda.store(0, SeqCst);
        self.was_shared.store(0, SeqCst);
        self.refusals.store(0, SeqCst);
        for bytes in self.taken_shares().iter().flatten().chain(&self.peak_bytes).chain([
            &self.managed_bytes,
            &self.pinned_bytes,
            &self.nccl_bytes,
        ]) {
            bytes.store(0, SeqCst);
        }
        self.shares_taken.store(0, SeqCst);
        self.magic.store(MAGIC, SeqCst);
    }

    pub fn is_started(&self) -> bool {
        self.magic.load(SeqCst) == MAGIC
    }

    pub fn spec(&self) -> CardSpec {
        let name: Vec<u8> = self.name.iter().map(|byte| byte.load(SeqCst)).take_while(|&b| b != 0).collect();
        CardSpec {
            name: String::from_utf8_lossy(&name).into_owned(),
            capability: (self.capability[0].load(SeqCst), self.capability[1].load(SeqCst)),
            multiprocessors: self.multiprocessors.load(SeqCst),
            total_bytes: self.total_bytes.load(SeqCst),
            held_bytes: self.held_bytes.load(SeqCst),
            workspace_bytes: Some(self.workspace_bytes.load(SeqCst)).filter(|bytes| *bytes != NOT_GIVEN),
            devices: self.device_count() as u32,
            overcommit: self.overcommit.load(SeqCst) != 0,
            charges_nccl: self.charges_nccl.load(SeqCst) != 0,
        }
    }

    pub fn device_count(&self) -> usize {
        (self.devices.load(SeqCst) as usize).min(MAX_DEVICES)
    }

    pub fn taken_shares(&self) -> &[PerDevice] {
        &self.shares[..(self.shares_taken.load(SeqCst) as usize).min(MAX_SHARES)]
    }
}

/// A shared mapping that is large enough for a [`Layout`].
#[derive(Debug)]
pub(crate) struct Mapping(MmapRaw);

impl Mapping {
    pub fn new(file: &File) -> io::Result<Self> {
        if file.metadata()?.len() < size_of::<Layout>() as u64 {
            return Err(io::Error::new(io::ErrorKind::InvalidData, "the card's file is cut short"));
        }
        MmapRaw::map_raw(file).map(Self)
    }
}

impl std::ops::Deref for Mapping {
    type Target = Layout;

    #[expect(unsafe_code, clippy::cast_ptr_alignment)]
    fn deref(&self) -> &Layout {
        // SAFETY: the mapping is page-aligned and long enough, and any bytes are valid atomic integers.
        unsafe { &*self.0.as_ptr().cast::<Layout>() }
    }
}
