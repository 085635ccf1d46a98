//! What a run holds outside the card's own memory.

use memfit_null_card::Observations;
use memfit_protocol::{HostParts, HostUse, Record, WorkerCopies};

/// One machine's RAM, as a real run would fill it.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct OffCard {
    /// Of all the node's ranks. `None` if no PyTorch process reported.
    pub host: Option<HostParts>,
    /// The part of that in large CPU tensors and pinned memory, such as offloaded state.
    pub host_tensor_bytes: u64,
    /// The most that loaders have in `/dev/shm` at one time.
    pub most_shared_bytes: u64,
    pub worker_copies: Vec<WorkerCopies>,
    /// Of one rank: what the driver may move between the card and the host.
    pub managed_bytes: u64,
    pub ranks: u32,
    /// The weights that a device map had no room for on the card.
    pub offloaded_ram_bytes: u64,
    pub offloaded_disk_bytes: u64,
}

impl OffCard {
    pub(crate) fn of(records: &[Record], on_card: &Observations, ranks_per_node: u32) -> Self {
        let (mut processes, mut worker_copies) = (Vec::new(), Vec::new());
        let (mut offloaded_ram_bytes, mut offloaded_disk_bytes) = (0, 0);
        for record in records {
            match record {
                Record::Host(used) => processes.push(used),
                Record::WorkerCopies(copies) if !worker_copies.contains(copies) => {
                    worker_copies.push(copies.clone());
                }
                Record::Offloaded { ram_bytes, disk_bytes } => {
                    offloaded_ram_bytes += ram_bytes;
                    offloaded_disk_bytes += disk_bytes;
                }
                _ => {}
            }
        }
        let ranks = u64::from(ranks_per_node);
        let on_node = |bytes: fn(&HostUse) -> u64| -> u64 {
            processes.iter().map(|it| bytes(it) * if it.uses_card { ranks } else { 1 }).sum()
        };
        let pinned = on_card.pinned_bytes * ranks;
        Self {
            host: processes.iter().map(|it| it.library_bytes).max().map(|library_bytes| HostParts {
                process_bytes: on_node(|it| it.private_bytes),
                library_bytes,
                worker_bytes: on_node(|it| it.worker_bytes),
                shared_bytes: on_node(|it| it.shared_bytes),
                pinned_bytes: on_node(|it| it.pinned_bytes) + pinned,
            }),
            host_tensor_bytes: on_node(|it| it.tensor_bytes) + pinned,
            most_shared_bytes: on_node(|it| it.most_shared_bytes),
            worker_copies,
            managed_bytes: on_card.managed_bytes,
            ranks: ranks_per_node,
            offloaded_ram_bytes,
            offloaded_disk_bytes,
        }
    }

    /// The size of this machine's `/dev/shm`, if the loaders need more.
    pub fn too_small_shared_memory(&self) -> Option<u64> {
        let mount = rustix::fs::statvfs("/dev/shm").ok()?;
        // A tmpfs with no limit has no blocks.
        Some(mount.f_blocks * mount.f_frsize).filter(|size| (1..self.most_shared_bytes).contains(size))
    }
}
