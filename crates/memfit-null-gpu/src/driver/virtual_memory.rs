//! Addresses and physical memory taken apart, under the real driver's rules.

use std::collections::{BTreeMap, HashMap};

use super::context::primary;
use super::device::on_card;
use super::memory::{Kind, Memory, Region, charge, memory, refund};
use crate::abi::{Handle, In, Out, new_handle};
use crate::address_space::GRANULE;
use crate::contents::{self, PAGE};
use crate::process::note_context;
use crate::status::{INVALID_VALUE, NOT_SUPPORTED, Result, Status, require};

const PINNED: u32 = 1;
const FILE_DESCRIPTOR: u32 = 1;
const READ_WRITE: u32 = 3;

#[derive(Clone, Copy)]
#[repr(C)]
pub struct Location {
    kind: u32,
    pub id: u32,
}

impl Location {
    /// The card's device, or none for the host.
    pub fn device(self) -> Result<Option<usize>> {
        match self.kind {
            1 => on_card(self.id).map(Some),
            2..=4 => Ok(None),
            _ => Err(INVALID_VALUE),
        }
    }

    fn access_bit(self) -> Result<u32> {
        Ok(1 << self.device()?.unwrap_or(31))
    }
}

#[derive(Clone, Copy)]
#[repr(C)]
pub struct Properties {
    pub kind: u32,
    pub handle_kinds: u32,
    pub location: Location,
    pub windows_metadata: usize,
    pub flags: usize,
}

#[derive(Clone, Copy)]
#[repr(C)]
struct Access {
    location: Location,
    flags: u32,
}

/// Memory that lives until its last reference and its last mapping are gone.
struct Physical {
    bytes: usize,
    properties: Properties,
    references: usize,
    mappings: usize,
    /// What it held when it was last unmapped, by offset.
    saved: Vec<(usize, Vec<u8>)>,
}

#[derive(Default)]
pub struct VirtualMemory {
    /// The size of each reservation, by its start.
    reservations: BTreeMap<usize, usize>,
    physical: HashMap<Handle, Physical>,
}

impl VirtualMemory {
    fn referenced(&mut self, handle: Handle) -> Result<&mut Physical> {
        self.physical.get_mut(&handle).filter(|physical| physical.references > 0).ok_or(INVALID_VALUE)
    }

    fn free_if_unused(&mut self, handle: Handle) {
        if self.physical.get(&handle).is_some_and(|physical| physical.references + physical.mappings == 0)
            && let Some(physical) = self.physical.remove(&handle)
            && let Ok(Some(device)) = physical.properties.location.device()
        {
            refund(device, physical.bytes);
        }
    }

    /// A range may run over reservations that touch.
    fn is_reserved(&self, mut start: usize, end: usize) -> bool {
        while start < end {
            match self.reservations.range(..=start).next_back() {
                Some((low, bytes)) if low + bytes > start => start = low + bytes,
                _ => return false,
            }
        }
        true
    }
}

/// The mappings that make up a range exactly, with the physical memory of each.
fn whole_mappings(memory: &Memory, start: usize, bytes: usize) -> Result<Vec<(Region, Handle)>> {
    let regions = memory.regions_covering(start, bytes)?;
    require(regions.first().is_some_and(|first| first.start == start))?;
    require(regions.last().is_some_and(|last| last.end() == start + bytes))?;
    regions.into_iter().map(|region| Ok((region, mapping(Some(region))?.0))).collect()
}

fn mapping(region: Option<Region>) -> Result<(Handle, u32)> {
    match region.map(|region| region.kind) {
        Some(Kind::Mapped { physical, access }) => Ok((physical, access)),
        _ => Err(INVALID_VALUE),
    }
}

#[unsafe(no_mangle)]
extern "C" fn cuMemGetAllocationGranularity(
    bytes: Out<usize>,
    properties: In<Properties>,
    option: u32,
) -> Status {
    properties.get()?.location.device()?;
    require(option <= 1)?;
    bytes.set(GRANULE)
}

#[unsafe(no_mangle)]
extern "C" fn cuMemAddressReserve(
    address: Out<usize>,
    bytes: usize,
    alignment: usize,
    hint: usize,
    flags: u64,
) -> Status {
    require(bytes > 0 && bytes.is_multiple_of(PAGE) && hint.is_multiple_of(PAGE) && flags == 0)?;
    require(alignment == 0 || alignment.is_power_of_two())?;
    let mut memory = memory()?;
    address.set_with(|| {
        let start = memory.device_space.take(bytes, alignment.max(GRANULE))?;
        memory.virtual_ranges.reservations.insert(start, bytes);
        Ok(start)
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuMemAddressFree(start: usize, bytes: usize) -> Status {
    let mut memory = memory()?;
    require(memory.virtual_ranges.reservations.get(&start) == Some(&bytes))?;
    require(memory.last_region_in(start, bytes).is_none())?;
    memory.virtual_ranges.reservations.remove(&start);
    memory.device_space.give_back(start, bytes);
    Ok(())
}

#[unsafe(no_mangle)]
extern "C" fn cuMemCreate(
    handle: Out<Handle>,
    bytes: usize,
    properties: In<Properties>,
    flags: u64,
) -> Status {
    let mut memory = memory()?;
    let properties = properties.get()?;
    require(bytes > 0 && bytes.is_multiple_of(GRANULE) && flags == 0 && properties.kind == PINNED)?;
    if properties.handle_kinds > FILE_DESCRIPTOR {
        return Err(NOT_SUPPORTED);
    }
    handle.set_with(|| {
        note_context();
        if let Some(device) = properties.location.device()? {
            charge(device, bytes)?;
        }
        let handle = new_handle();
        let physical = Physical { bytes, properties, references: 1, mappings: 0, saved: Vec::new() };
        memory.virtual_ranges.physical.insert(handle, physical);
        Ok(handle)
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuMemRelease(handle: Handle) -> Status {
    let virtual_memory = &mut memory()?.virtual_ranges;
    virtual_memory.referenced(handle)?.references -= 1;
    virtual_memory.free_if_unused(handle);
    Ok(())
}

#[unsafe(no_mangle)]
extern "C" fn cuMemRetainAllocationHandle(handle: Out<Handle>, address: usize) -> Status {
    let mut memory = memory()?;
    let (physical, _) = mapping(memory.region_at(address))?;
    handle.set(physical)?;
    memory.virtual_ranges.physical.entry(physical).and_modify(|physical| physical.references += 1);
    Ok(())
}

#[unsafe(no_mangle)]
extern "C" fn cuMemGetAllocationPropertiesFromHandle(properties: Out<Properties>, handle: Handle) -> Status {
    properties.set(memory()?.virtual_ranges.referenced(handle)?.properties)
}

#[unsafe(no_mangle)]
extern "C" fn cuMemMap(start: usize, bytes: usize, offset: usize, handle: Handle, flags: u64) -> Status {
    require(bytes > 0 && bytes.is_multiple_of(GRANULE) && start.is_multiple_of(GRANULE) && flags == 0)?;
    let mut memory = memory()?;
    require(memory.virtual_ranges.is_reserved(start, start.saturating_add(bytes)))?;
    require(memory.last_region_in(start, bytes).is_none())?;
    let physical = memory.virtual_ranges.referenced(handle)?;
    require(offset == 0 && bytes <= physical.bytes)?;
    physical.mappings += 1;
    for (offset, piece) in physical.saved.iter().filter(|(offset, _)| *offset < bytes) {
        // SAFETY: the piece is at most a page, inside the reserved range that was just checked.
        unsafe { contents::copy(start + offset, piece.as_ptr() as usize, piece.len(), false) };
    }
    let context = primary(physical.properties.location.id);
    memory
        .regions
        .insert(start, Region { start, bytes, context, kind: Kind::Mapped { physical: handle, access: 0 } });
    Ok(())
}

#[unsafe(no_mangle)]
extern "C" fn cuMemUnmap(start: usize, bytes: usize) -> Status {
    let mut memory = memory()?;
    for (region, handle) in whole_mappings(&memory, start, bytes)? {
        memory.regions.remove(&region.start);
        if let Some(physical) = memory.virtual_ranges.physical.get_mut(&handle) {
            physical.mappings -= 1;
            // SAFETY: the region is device memory that is mapped until the zeroing below.
            let pieces = unsafe { contents::written_pieces(region.start, region.bytes, true) };
            physical.saved = pieces.map(|(offset, piece)| (offset, piece.to_vec())).collect();
        }
        memory.virtual_ranges.free_if_unused(handle);
    }
    // SAFETY: the range is device memory that its owner has given up.
    unsafe { contents::zero(start, bytes) };
    Ok(())
}

#[unsafe(no_mangle)]
extern "C" fn cuMemSetAccess(start: usize, bytes: usize, grants: In<Access>, count: usize) -> Status {
    let mut memory = memory()?;
    require(count > 0)?;
    let (mut named, mut granted) = (0, 0);
    for Access { location, flags } in grants.get_all(count)? {
        require(matches!(flags, 0 | 1 | READ_WRITE))?;
        named |= location.access_bit()?;
        granted |= if flags == 0 { 0 } else { location.access_bit()? };
    }
    for (region, physical) in whole_mappings(&memory, start, bytes)? {
        let access = mapping(Some(region))?.1 & !named | granted;
        memory.regions.insert(region.start, Region { kind: Kind::Mapped { physical, access }, ..region });
    }
    Ok(())
}

#[unsafe(no_mangle)]
extern "C" fn cuMemGetAccess(flags: Out<u64>, location: In<Location>, address: usize) -> Status {
    let (_, access) = mapping(memory()?.region_at(address))?;
    flags.set(if access & location.get()?.access_bit()? == 0 { 0 } else { READ_WRITE.into() })
}
