//! The card in this machine, read through NVML, which makes no CUDA context.

use nvml_wrapper::error::NvmlError;
use nvml_wrapper::{Device, Nvml};

use crate::cards::Card;

#[derive(Clone, Debug)]
pub struct LocalCard {
    pub card: Card,
    pub uuid: String,
    pub free_bytes: u64,
    /// The table's card that lent its multiprocessor count and overhead, if this one is not listed.
    pub modelled_on: Option<String>,
}

#[derive(Debug, thiserror::Error)]
pub enum NoLocalCard {
    #[error("this machine has no NVIDIA driver")]
    NoDriver,
    #[error("this machine has no NVIDIA card")]
    NoCard,
    #[error("CUDA_VISIBLE_DEVICES={0:?} leaves no card of this machine visible")]
    Hidden(String),
    #[error("this machine's card could not be read ({0})")]
    Unreadable(#[from] NvmlError),
}

impl LocalCard {
    /// The card that a job would get as `cuda:0`.
    pub fn first_visible() -> Result<Self, NoLocalCard> {
        let nvml = Nvml::init().map_err(|error| match error {
            NvmlError::LibloadingError(_) | NvmlError::DriverNotLoaded => NoLocalCard::NoDriver,
            other => other.into(),
        })?;
        let devices = (0..nvml.device_count()?).map(|index| nvml.device_by_index(index));
        let devices = devices.collect::<Result<Vec<_>, _>>()?;
        let uuids = devices.iter().map(Device::uuid).collect::<Result<Vec<_>, _>>()?;
        let index = match std::env::var("CUDA_VISIBLE_DEVICES") {
            _ if devices.is_empty() => return Err(NoLocalCard::NoCard),
            Ok(list) => first_listed(&list, &uuids).ok_or(NoLocalCard::Hidden(list))?,
            Err(_) => 0,
        };
        Ok(Self::read(&devices[index])?)
    }

    fn read(device: &Device) -> Result<Self, NvmlError> {
        let driver_name = device.name()?;
        let capability = device.cuda_compute_capability()?;
        let capability = (capability.major as u32, capability.minor as u32);
        let memory = device.memory_info()?;
        // CUDA's total leaves out what the driver keeps for itself.
        let total_bytes = memory.total.saturating_sub(memory.reserved);
        let (known, modelled_on) = if let Ok(card) = Card::named(&driver_name) {
            (card, None)
        } else {
            let similar = Card::most_like(capability, total_bytes);
            (Card { name: driver_name.clone(), ..similar.clone() }, Some(similar.name))
        };
        Ok(Self {
            card: Card { driver_name, capability, total_bytes, ..known },
            uuid: device.uuid()?,
            free_bytes: memory.free.min(total_bytes),
            modelled_on,
        })
    }
}

/// The first entry of `CUDA_VISIBLE_DEVICES`, which is an index or the start of a UUID.
fn first_listed(list: &str, uuids: &[String]) -> Option<usize> {
    let entry = list.split(',').next()?.trim();
    if entry.starts_with("GPU-") {
        uuids.iter().position(|uuid| uuid.starts_with(entry))
    } else {
        entry.parse().ok().filter(|index| *index < uuids.len())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn visible_devices_pick_by_index_or_uuid() {
        let uuids = ["GPU-aa11".to_owned(), "GPU-bb22".to_owned()];
        assert_eq!(first_listed("1,0", &uuids), Some(1));
        assert_eq!(first_listed("GPU-bb", &uuids), Some(1));
        for hidden in ["", "-1", "2", "GPU-cc"] {
            assert_eq!(first_listed(hidden, &uuids), None, "{hidden}");
        }
    }
}
