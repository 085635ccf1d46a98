//! Memory that a job needs outside the card's peak, in bytes.

use memfit_device::{Budget, Size};
use memfit_launch::Run;
use memfit_protocol::{HostParts, caveat};
use serde::Serialize;

use crate::card::{ChosenCard, HostMemory};

/// Where a trial ran out of memory, if it was the machine's that it went past.
pub const HOST_RAM: &str = "the host's RAM";

/// Field names are keys of the JSON contract.
#[derive(Clone, Copy, Debug, Default, Serialize)]
pub struct OffCardUse {
    /// The RAM of one node, with all its ranks, and its parts.
    pub host_peak_bytes: Option<u64>,
    pub host: Option<HostParts>,
    /// The part of that in large CPU tensors and pinned memory, such as offloaded state.
    pub host_tensor_bytes: u64,
    /// What the machine has, if that is known.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub host_memory_bytes: Option<u64>,
    /// For one card: what the driver may move to the host, and the least that it must.
    pub managed_bytes: u64,
    pub paging_bytes: u64,
    /// The weights that a device map had no room for on the card.
    pub offloaded_ram_bytes: u64,
    pub offloaded_disk_bytes: u64,
}

impl OffCardUse {
    pub fn of(run: &Run, card: &ChosenCard, budget: Budget) -> Self {
        let used = &run.off_card;
        // The driver knows of no margin.
        let room = budget.whole_card().bytes().saturating_sub(run.peaks.peak_reserved_bytes + run.nccl_bytes);
        let paging_bytes = used.managed_bytes.saturating_sub(room);
        let paged = paging_bytes * u64::from(used.ranks);
        let host = used.host.map(|parts| HostParts { process_bytes: parts.process_bytes + paged, ..parts });
        Self {
            host_peak_bytes: host.map(HostParts::total),
            host,
            host_tensor_bytes: used.host_tensor_bytes,
            host_memory_bytes: card.host_memory.map(HostMemory::bytes),
            managed_bytes: used.managed_bytes,
            paging_bytes,
            offloaded_ram_bytes: used.offloaded_ram_bytes,
            offloaded_disk_bytes: used.offloaded_disk_bytes,
        }
    }

    pub fn offloaded_bytes(&self) -> u64 {
        self.offloaded_ram_bytes + self.offloaded_disk_bytes
    }

    /// How far the job goes past the machine's RAM.
    pub fn host_excess(&self) -> Option<u64> {
        self.host_peak_bytes?.checked_sub(self.host_memory_bytes?).filter(|excess| *excess > 0)
    }

    /// The same as [`Self::of`], for the run that an answer is about. It gets the caveats.
    pub fn with_caveats(run: &mut Run, card: &ChosenCard, budget: Budget) -> Self {
        let used = Self::of(run, card, budget);
        run.caveats.extend(match (used.managed_bytes, used.paging_bytes) {
            (0, _) => None,
            (bytes, 0) => Some(caveat::managed_memory_that_stays(Size(bytes))),
            (bytes, paging) => Some(caveat::managed_memory(Size(bytes), Size(paging))),
        });
        let (ram, disk) = (Size(used.offloaded_ram_bytes), Size(used.offloaded_disk_bytes));
        run.caveats.extend((used.offloaded_bytes() > 0).then(|| caveat::offloaded(ram, disk)));
        run.caveats.extend((run.nccl_bytes > 0).then(|| caveat::nccl_buffers(Size(run.nccl_bytes))));
        run.caveats.extend(match (used.host_peak_bytes, card.host_memory) {
            (None, Some(HostMemory::Given(_))) => Some(caveat::host_not_measured()),
            (Some(needed), Some(HostMemory::Of(instance))) if needed > instance.host_bytes() => Some(
                caveat::instance_ram_too_small(Size(needed), &instance.name, Size(instance.host_bytes())),
            ),
            _ => None,
        });
        let runs_here = card.free_bytes.is_some() && card.card.name != crate::HOST_NAME;
        let words =
            if runs_here { caveat::shared_memory_of_local_card } else { caveat::shared_memory_too_small };
        let needed = Size(run.off_card.most_shared_bytes);
        run.caveats.extend(run.off_card.too_small_shared_memory().map(|size| words(needed, Size(size))));
        used
    }
}
