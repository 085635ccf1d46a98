//! Questions about an address.

use super::context::ordinal_of;
use super::memory::{Kind, Region, memory};
use crate::abi::{In, Out};
use crate::process::missing;
use crate::status::{INVALID_VALUE, NOT_FOUND, Status};

pub const HOST_MEMORY: u32 = 1;
pub const DEVICE_MEMORY: u32 = 2;

/// An address that the driver does not know reads as zero in every attribute.
fn write_attribute(value: Out<usize>, attribute: u32, address: usize, region: Option<Region>) -> Status {
    let word = |read: &dyn Fn(Region) -> usize| value.set(region.map_or(0, read));
    let number = |read: &dyn Fn(Region) -> u32| value.cast().set(region.map_or(0, read));
    match attribute {
        1 => word(&|region| region.context),
        2 => number(&|region| if region.is_host() { HOST_MEMORY } else { DEVICE_MEMORY }),
        3 => word(&|_| address),
        4 => word(&|region| if region.is_host() || region.kind == Kind::Managed { address } else { 0 }),
        // A buffer's id, and the start of its range.
        7 | 11 => word(&|region| region.start),
        8 => number(&|region| (region.kind == Kind::Managed).into()),
        9 => number(&|region| ordinal_of(region.context)),
        12 => word(&|region| region.bytes),
        13 => number(&|_| 1),
        // The kinds of handle that it can be exported as, and whether a network card can reach it.
        14 | 15 => number(&|_| 0),
        17 => word(&|region| if let Kind::Pooled { pool } = region.kind { pool } else { 0 }),
        _ => missing(&format!("cuPointerGetAttribute (attribute {attribute})")),
    }
}

#[unsafe(no_mangle)]
extern "C" fn cuPointerGetAttribute(value: Out<usize>, attribute: u32, address: usize) -> Status {
    let region = memory()?.region_at(address).ok_or(INVALID_VALUE)?;
    write_attribute(value, attribute, address, Some(region))
}

#[unsafe(no_mangle)]
extern "C" fn cuPointerGetAttributes(
    count: u32,
    attributes: In<u32>,
    values: In<Out<usize>>,
    address: usize,
) -> Status {
    let region = memory()?.region_at(address);
    let mut wanted = attributes.get_all(count as usize)?.into_iter().zip(values.get_all(count as usize)?);
    wanted.try_for_each(|(attribute, value)| write_attribute(value, attribute, address, region))
}

#[unsafe(no_mangle)]
extern "C" fn cuMemGetAddressRange_v2(start: Out<usize>, bytes: Out<usize>, address: usize) -> Status {
    let region = memory()?.region_at(address).ok_or(NOT_FOUND)?;
    start.offer(region.start);
    bytes.offer(region.bytes);
    Ok(())
}

#[unsafe(no_mangle)]
extern "C" fn cuMemHostGetDevicePointer_v2(device_address: Out<usize>, address: usize) -> Status {
    memory()?.region_at(address).filter(Region::is_host).ok_or(INVALID_VALUE)?;
    device_address.set(address)
}
