//! Contexts. Each handle carries its device's ordinal in its low byte.

use std::cell::Cell;

use memfit_null_card::MAX_DEVICES;

use super::device::{Ordinal, on_card, visible_devices};
use crate::abi::{Handle, Out, new_handle};
use crate::process::{note_context, process};
use crate::status::{INVALID_CONTEXT, INVALID_VALUE, Result, Status};

const PRIMARY: Handle = 0x1000;
const MAX_DEPTH: usize = 32;

thread_local! {
    // Plain cells have no destructor, so they still work while a thread or the process is exiting.
    static STACK: [Cell<Handle>; MAX_DEPTH] = const { [const { Cell::new(0) }; MAX_DEPTH] };
    static DEPTH: Cell<usize> = const { Cell::new(0) };
}

#[derive(Default)]
pub struct Contexts {
    /// References to each device's primary context.
    references: [u32; MAX_DEVICES],
    /// Whether one of those is the runtime's.
    pub held_by_runtime: [bool; MAX_DEVICES],
}

pub fn primary(ordinal: Ordinal) -> Handle {
    PRIMARY + ordinal as usize
}

pub fn ordinal_of(context: Handle) -> Ordinal {
    (context & 0xff) as Ordinal
}

pub fn current() -> Result<Handle> {
    visible_devices()?;
    let top = DEPTH.get().checked_sub(1).ok_or(INVALID_CONTEXT)?;
    Ok(STACK.with(|stack| stack[top].get()))
}

#[unsafe(no_mangle)]
extern "C" fn cuDevicePrimaryCtxRetain(context: Out<Handle>, ordinal: Ordinal) -> Status {
    on_card(ordinal)?;
    context.set(primary(ordinal))?;
    note_context();
    process().contexts.lock().references[ordinal as usize] += 1;
    Ok(())
}

#[unsafe(no_mangle)]
extern "C" fn cuDevicePrimaryCtxRelease_v2(ordinal: Ordinal) -> Status {
    on_card(ordinal)?;
    let references = &mut process().contexts.lock().references[ordinal as usize];
    *references = references.checked_sub(1).ok_or(INVALID_CONTEXT)?;
    if *references == 0 { cuDevicePrimaryCtxReset_v2(ordinal) } else { Ok(()) }
}

#[unsafe(no_mangle)]
extern "C" fn cuDevicePrimaryCtxReset_v2(ordinal: Ordinal) -> Status {
    on_card(ordinal)?;
    process().memory.lock().free_all_of(primary(ordinal));
    Ok(())
}

#[unsafe(no_mangle)]
extern "C" fn cuDevicePrimaryCtxGetState(ordinal: Ordinal, flags: Out<u32>, is_active: Out<u32>) -> Status {
    on_card(ordinal)?;
    flags.offer(0);
    is_active.set((process().contexts.lock().references[ordinal as usize] > 0).into())
}

#[unsafe(no_mangle)]
extern "C" fn cuCtxCreate_v2(context: Out<Handle>, _flags: u32, ordinal: Ordinal) -> Status {
    on_card(ordinal)?;
    let created = new_handle() + ordinal as usize;
    context.set(created)?;
    note_context();
    cuCtxPushCurrent_v2(created)
}

#[unsafe(no_mangle)]
extern "C" fn cuCtxCreate_v4(context: Out<Handle>, _options: usize, flags: u32, ordinal: Ordinal) -> Status {
    cuCtxCreate_v2(context, flags, ordinal)
}

#[unsafe(no_mangle)]
extern "C" fn cuCtxDestroy_v2(context: Handle) -> Status {
    check(context)?;
    if current() == Ok(context) {
        DEPTH.set(DEPTH.get() - 1);
    }
    process().memory.lock().free_all_of(context);
    Ok(())
}

fn check(context: Handle) -> Status {
    let is_known = context >= PRIMARY && (ordinal_of(context) as usize) < visible_devices()?.len();
    if is_known { Ok(()) } else { Err(INVALID_CONTEXT) }
}

#[unsafe(no_mangle)]
extern "C" fn cuCtxPushCurrent_v2(context: Handle) -> Status {
    check(context)?;
    STACK.with(|stack| stack.get(DEPTH.get()).map(|top| top.set(context))).ok_or(INVALID_VALUE)?;
    DEPTH.set(DEPTH.get() + 1);
    Ok(())
}

#[unsafe(no_mangle)]
extern "C" fn cuCtxPopCurrent_v2(context: Out<Handle>) -> Status {
    context.offer(current()?);
    DEPTH.set(DEPTH.get() - 1);
    Ok(())
}

#[unsafe(no_mangle)]
pub extern "C" fn cuCtxSetCurrent(context: Handle) -> Status {
    if context != 0 {
        check(context)?;
    }
    DEPTH.set(DEPTH.get().saturating_sub(1));
    if context == 0 { Ok(()) } else { cuCtxPushCurrent_v2(context) }
}

#[unsafe(no_mangle)]
extern "C" fn cuCtxGetCurrent(context: Out<Handle>) -> Status {
    visible_devices()?;
    context.set(current().unwrap_or(0))
}

#[unsafe(no_mangle)]
extern "C" fn cuCtxGetDevice(ordinal: Out<Ordinal>) -> Status {
    cuCtxGetDevice_v2(ordinal, 0)
}

#[unsafe(no_mangle)]
extern "C" fn cuCtxGetDevice_v2(ordinal: Out<Ordinal>, context: Handle) -> Status {
    ordinal.set(ordinal_of(if context == 0 { current()? } else { context }))
}

#[unsafe(no_mangle)]
extern "C" fn cuCtxGetId(context: Handle, id: Out<Handle>) -> Status {
    id.set(if context == 0 { current()? } else { context })
}

#[unsafe(no_mangle)]
extern "C" fn cuCtxSynchronize() -> Status {
    current()?;
    super::streams::finish_work();
    Ok(())
}
