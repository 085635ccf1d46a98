//! Physical allocations, whose memory goes back only when every handle is released and every mapping undone.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use crate::driver::{self, Address, Handle, Out, Properties, Status, peek};
use crate::process::{Charge, card, process, process_if_joined};

/// Only memory that this process made. What it imports is on its maker's account.
#[derive(Default)]
pub struct Physical {
    /// One for each release that is still to come.
    handles: HashMap<Handle, Vec<Arc<Charge>>>,
    /// By their start, with their size.
    mappings: BTreeMap<Address, (u64, Arc<Charge>)>,
}

impl Physical {
    fn hold(&mut self, handle: Handle, charge: Arc<Charge>) {
        self.handles.entry(handle).or_default().push(charge);
    }

    fn release(&mut self, handle: Handle) -> Option<Arc<Charge>> {
        let references = self.handles.get_mut(&handle)?;
        let charge = references.pop();
        if references.is_empty() {
            self.handles.remove(&handle);
        }
        charge
    }
}

/// The thread needs no context, so the card comes from the properties.
#[unsafe(no_mangle)]
pub extern "C" fn cuMemCreate(
    handle: Out<Handle>,
    bytes: u64,
    properties: Option<&Properties>,
    flags: u64,
) -> Status {
    let charge =
        properties.and_then(Properties::device).map(|device| card(device)?.charge(bytes)).transpose()?;
    let handle = peek(handle, |handle| driver::cuMemCreate(handle, bytes, properties, flags))?;
    if let Some(charge) = charge {
        charge.card.note_peak();
        process().physical.lock().hold(handle, charge);
    }
    Ok(())
}

#[unsafe(no_mangle)]
pub extern "C" fn cuMemRelease(handle: Handle) -> Status {
    let charge = process_if_joined().and_then(|process| process.physical.lock().release(handle));
    let status = driver::cuMemRelease(handle);
    if let Some(charge) = charge.filter(|_| status.is_err()) {
        process().physical.lock().hold(handle, charge);
    }
    status
}

#[unsafe(no_mangle)]
pub extern "C" fn cuMemRetainAllocationHandle(handle: Out<Handle>, address: Address) -> Status {
    let handle = peek(handle, |handle| driver::cuMemRetainAllocationHandle(handle, address))?;
    let mut physical = process().physical.lock();
    let below = physical.mappings.range(..=address).next_back();
    if let Some((_, (_, charge))) = below.filter(|(start, (bytes, _))| address - *start < *bytes) {
        let charge = charge.clone();
        physical.hold(handle, charge);
    }
    Ok(())
}

#[unsafe(no_mangle)]
pub extern "C" fn cuMemMap(start: Address, bytes: u64, offset: u64, handle: Handle, flags: u64) -> Status {
    driver::cuMemMap(start, bytes, offset, handle, flags)?;
    let mut physical = process().physical.lock();
    if let Some(charge) = physical.handles.get(&handle).and_then(|references| references.last()).cloned() {
        physical.mappings.insert(start, (bytes, charge));
    }
    Ok(())
}

/// One call may undo many mappings.
#[unsafe(no_mangle)]
pub extern "C" fn cuMemUnmap(start: Address, bytes: u64) -> Status {
    let Some(process) = process_if_joined() else { return driver::cuMemUnmap(start, bytes) };
    let range = start..start.saturating_add(bytes);
    let undone: Vec<_> = process.physical.lock().mappings.extract_if(range, |_, _| true).collect();
    driver::cuMemUnmap(start, bytes).inspect_err(|_| process.physical.lock().mappings.extend(undone))
}
