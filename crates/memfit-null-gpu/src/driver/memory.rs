//! Every range of memory that the driver knows, and plain allocation.

use std::collections::BTreeMap;
use std::sync::MutexGuard;

use memfit_protocol::caveat;

use super::context::{self, ordinal_of};
use super::device::{on_card, visible_devices};
use super::pools::Pools;
use super::virtual_memory::VirtualMemory;
use crate::abi::{Handle, Out};
use crate::address_space::{AddressSpace, GRANULE};
use crate::contents::PAGE;
use crate::process::{guess, process};
use crate::status::{
    ALREADY_REGISTERED, INVALID_VALUE, NOT_REGISTERED, OUT_OF_MEMORY, Result, Status, require, stop,
};
use crate::xla;

pub const ALIGNMENT: usize = 512;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Kind {
    Plain,
    Pooled {
        pool: Handle,
    },
    /// `access` has a bit for each device that may use it.
    Mapped {
        physical: Handle,
        access: u32,
    },
    Managed,
    /// Another process's memory, which is charged to that process.
    Imported,
    Pinned,
    Registered,
}

#[derive(Clone, Copy)]
pub struct Region {
    pub start: usize,
    pub bytes: usize,
    pub context: Handle,
    pub kind: Kind,
}

impl Region {
    pub fn end(&self) -> usize {
        self.start + self.bytes
    }

    pub fn is_host(&self) -> bool {
        matches!(self.kind, Kind::Pinned | Kind::Registered)
    }
}

#[derive(Default)]
pub struct Memory {
    pub device_space: AddressSpace,
    /// Apart from device memory, so that a loader's thread cannot change where segments land.
    pinned_space: AddressSpace,
    /// By start. They never overlap.
    pub regions: BTreeMap<usize, Region>,
    pub(super) pools: Pools,
    pub(super) virtual_ranges: VirtualMemory,
}

/// The memory of a process whose driver has started.
pub fn memory() -> Result<MutexGuard<'static, Memory>> {
    visible_devices()?;
    Ok(process().memory.lock())
}

pub fn charge(device: usize, bytes: usize) -> Status {
    match process().card.charge(device, bytes as u64) {
        Ok(true) => {
            xla::note_taken(device, bytes);
            Ok(())
        }
        Ok(false) => Err(OUT_OF_MEMORY),
        Err(error) => stop(&format!("cannot use the null card: {error}")),
    }
}

pub fn refund(device: usize, bytes: usize) {
    xla::note_given_back(device, bytes);
    process().card.refund(device, bytes as u64);
}

/// The driver packs small allocations together, and gives others whole granules.
fn unit(bytes: usize) -> usize {
    if bytes > GRANULE / 2 { GRANULE } else { ALIGNMENT }
}

/// A size that no card has stays too large, and does not wrap around.
pub fn round_up(bytes: usize, unit: usize) -> usize {
    bytes.min(usize::MAX / 4).next_multiple_of(unit)
}

fn footprint(bytes: usize) -> usize {
    round_up(bytes, unit(bytes))
}

impl Memory {
    pub fn region_at(&self, address: usize) -> Option<Region> {
        self.last_region_in(address, 1)
    }

    pub fn last_region_in(&self, start: usize, bytes: usize) -> Option<Region> {
        let (_, region) = self.regions.range(..start.saturating_add(bytes)).next_back()?;
        (region.end() > start).then_some(*region)
    }

    /// The regions that cover a range from end to end.
    pub fn regions_covering(&self, start: usize, bytes: usize) -> Result<Vec<Region>> {
        let end = start.checked_add(bytes).ok_or(INVALID_VALUE)?;
        let mut regions: Vec<Region> = Vec::new();
        while let next = regions.last().map_or(start, Region::end)
            && next < end
        {
            regions.push(self.region_at(next).ok_or(INVALID_VALUE)?);
        }
        Ok(regions)
    }

    /// Finds addresses for memory that has been paid for.
    pub fn place(&mut self, bytes: usize, context: Handle, kind: Kind) -> Result<usize> {
        let start = match kind {
            Kind::Pinned => self.pinned_space.take(footprint(bytes), PAGE)?,
            _ => self.device_space.take(footprint(bytes), unit(bytes))?,
        };
        self.regions.insert(start, Region { start, bytes, context, kind });
        Ok(start)
    }

    /// Frees the region that starts here, if it is of a kind that the calling function frees.
    fn free(&mut self, start: usize, accepts: impl Fn(Kind) -> bool) -> Status {
        let region = *self.regions.get(&start).filter(|region| accepts(region.kind)).ok_or(INVALID_VALUE)?;
        self.regions.remove(&start);
        match region.kind {
            Kind::Plain => refund(on_card(ordinal_of(region.context))?, footprint(region.bytes)),
            Kind::Pooled { pool } => self.pools.give_back(pool, region.bytes),
            _ => {}
        }
        match region.kind {
            Kind::Registered => {}
            Kind::Pinned => self.pinned_space.give_back(start, footprint(region.bytes)),
            _ => self.device_space.give_back(start, footprint(region.bytes)),
        }
        Ok(())
    }

    /// Pools and virtual memory belong to the device, and outlive a context.
    pub fn free_all_of(&mut self, context: Handle) {
        let starts: Vec<usize> =
            self.regions.values().filter(|r| r.context == context).map(|r| r.start).collect();
        for start in starts {
            let _ = self.free(start, |kind| !matches!(kind, Kind::Pooled { .. } | Kind::Mapped { .. }));
        }
    }
}

#[unsafe(no_mangle)]
pub extern "C" fn cuMemAlloc_v2(address: Out<usize>, bytes: usize) -> Status {
    let context = context::current()?;
    let device = on_card(ordinal_of(context))?;
    require(bytes > 0)?;
    address.set_with(|| {
        charge(device, footprint(bytes))?;
        memory()?.place(bytes, context, Kind::Plain).inspect_err(|_| refund(device, footprint(bytes)))
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuMemAllocPitch_v2(
    address: Out<usize>,
    pitch: Out<usize>,
    width: usize,
    height: usize,
) -> Status {
    let row = round_up(width, ALIGNMENT);
    pitch.set(row)?;
    cuMemAlloc_v2(address, row.saturating_mul(height))
}

/// For memory that the card is not charged for.
fn allocate_uncharged(address: Out<usize>, bytes: usize, kind: Kind) -> Status {
    let context = context::current()?;
    address.set_with(|| if bytes == 0 { Ok(0) } else { memory()?.place(bytes, context, kind) })?;
    let memory = memory()?;
    let held = |kind| memory.regions.values().filter(|it| it.kind == kind).map(|it| it.bytes as u64).sum();
    process().card.note_uncharged(held(Kind::Managed), held(Kind::Pinned));
    Ok(())
}

#[unsafe(no_mangle)]
extern "C" fn cuMemAllocManaged(address: Out<usize>, bytes: usize) -> Status {
    allocate_uncharged(address, bytes, Kind::Managed)
}

#[unsafe(no_mangle)]
pub extern "C" fn cuMemFree_v2(address: usize) -> Status {
    let accepts = |kind| matches!(kind, Kind::Plain | Kind::Pooled { .. } | Kind::Managed);
    if address == 0 { Ok(()) } else { memory()?.free(address, accepts) }
}

#[unsafe(no_mangle)]
extern "C" fn cuMemGetInfo_v2(free: Out<u64>, total: Out<u64>) -> Status {
    let device = on_card(ordinal_of(context::current()?))?;
    free.offer(process().card.free_bytes(device));
    total.offer(process().card.spec().total_bytes);
    Ok(())
}

#[unsafe(no_mangle)]
extern "C" fn cuMemHostAlloc(address: Out<usize>, bytes: usize) -> Status {
    allocate_uncharged(address, bytes, Kind::Pinned)
}

#[unsafe(no_mangle)]
extern "C" fn cuMemFreeHost(address: usize) -> Status {
    if address == 0 { Ok(()) } else { memory()?.free(address, |kind| kind == Kind::Pinned) }
}

#[unsafe(no_mangle)]
extern "C" fn cuMemHostRegister_v2(start: usize, bytes: usize) -> Status {
    let context = context::current()?;
    require(start != 0 && bytes > 0 && start.checked_add(bytes).is_some())?;
    let mut memory = memory()?;
    if memory.last_region_in(start, bytes).is_some() {
        return Err(ALREADY_REGISTERED);
    }
    memory.regions.insert(start, Region { start, bytes, context, kind: Kind::Registered });
    Ok(())
}

#[unsafe(no_mangle)]
extern "C" fn cuMemHostUnregister(start: usize) -> Status {
    memory()?.free(start, |kind| kind == Kind::Registered).or(Err(NOT_REGISTERED))
}

/// The size of the shared allocation, and padding.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct SharingHandle([usize; 8]);

#[unsafe(no_mangle)]
extern "C" fn cuIpcGetMemHandle(handle: Out<SharingHandle>, address: usize) -> Status {
    let region = memory()?.region_at(address).ok_or(INVALID_VALUE)?;
    // Receivers cache by handle, so two allocations must not get the same one.
    handle.set(SharingHandle([region.bytes, region.start, std::process::id() as usize, 0, 0, 0, 0, 0]))
}

#[unsafe(no_mangle)]
pub extern "C" fn cuIpcOpenMemHandle_v2(address: Out<usize>, handle: SharingHandle) -> Status {
    guess(caveat::shared_device_memory());
    allocate_uncharged(address, handle.0[0], Kind::Imported)
}

#[unsafe(no_mangle)]
extern "C" fn cuIpcCloseMemHandle(address: usize) -> Status {
    memory()?.free(address, |kind| kind == Kind::Imported)
}

#[cfg(test)]
mod tests {
    use memfit_null_card::{CardSpec, NullCard};

    use super::*;
    use crate::driver::context::{cuCtxSetCurrent, primary};

    #[test]
    fn memory_is_charged_to_the_device_behind_the_ordinal() {
        let folder = tempfile::tempdir().unwrap();
        let spec = CardSpec {
            name: "Test card".into(),
            capability: (9, 0),
            multiprocessors: 132,
            total_bytes: 3 * GRANULE as u64,
            held_bytes: 0,
            workspace_bytes: None,
            devices: 3,
            overcommit: false,
            charges_nccl: false,
        };
        let card = NullCard::create(folder.path(), &spec).unwrap();
        // SAFETY: other tests read the environment only through `std`, which locks it.
        unsafe { std::env::set_var(memfit_protocol::variable::NULL_CARD, folder.path()) };
        process().visible.set(vec![2, 0]).unwrap();
        let allocate = |ordinal, bytes| {
            cuCtxSetCurrent(primary(ordinal)).and_then(|()| Out::capture(|out| cuMemAlloc_v2(out, bytes)))
        };

        let on_first = allocate(0, 3 * GRANULE).unwrap();
        assert_eq!(allocate(0, 1), Err(OUT_OF_MEMORY));
        assert!(allocate(1, GRANULE).is_ok());
        assert!(allocate(2, 1).is_err());
        assert_eq!(cuMemFree_v2(on_first), Ok(()));
        assert_eq!(process().card.free_bytes(2), spec.total_bytes);
        assert_eq!(card.observe().unwrap().peak_bytes, [GRANULE as u64, 0, spec.total_bytes]);
    }
}
