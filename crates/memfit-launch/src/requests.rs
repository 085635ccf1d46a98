//! Reads the allocator events that the probe saved: four native 64-bit words each.

use std::collections::HashMap;

use memfit_trace::{Request, TieBreak, Workload};

const ALLOCATE: u64 = 0;
const FREE: u64 = 1;
const RELEASE: u64 = 2;
const MAP_PAGES: u64 = 3;

/// `None` if the history is not whole, as when the job recorded one of its own.
pub fn parse(bytes: &[u8], tie_break: TieBreak) -> Option<Workload> {
    let mut workload = Workload { tie_break, ..Workload::default() };
    let mut live = HashMap::new();
    let mut allocations = 0;
    for event in bytes.as_chunks::<8>().0.as_chunks::<4>().0 {
        let [action, address, bytes, stream] = event.map(u64::from_ne_bytes);
        match action {
            ALLOCATE => {
                live.insert(address, allocations);
                allocations += 1;
                workload.requests.push(Request::Allocate { bytes, stream });
            }
            FREE => workload.requests.push(Request::Free { allocation: live.remove(&address)? }),
            RELEASE if workload.requests.last() != Some(&Request::ReleaseCache) => {
                workload.requests.push(Request::ReleaseCache);
            }
            MAP_PAGES => workload.expandable = true,
            _ => {}
        }
    }
    (allocations > 0).then_some(workload)
}
