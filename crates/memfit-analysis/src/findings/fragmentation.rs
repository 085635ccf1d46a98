//! Free memory that cannot be released, because live blocks pin its segments.
//!
//! Cache in wholly free segments is no finding: PyTorch gives it back when the card is full.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use memfit_device::{MIB, Size};
use memfit_trace::{EventIndex, FindingKind, Segment};

use super::weigh::SMALLEST_SHARE;
use crate::caching::PoolKey;
use crate::explain::explanation::{DeviceExplanation, Finding, Pin, SegmentMap, Tenant};
use crate::explain::lifetimes::Lifetimes;
use crate::explain::replay::{Recorded, cold_peak};
use crate::explain::sites::Sites;

/// Unless it makes a request fail, waste counts from this size, and from one part in this many of what is pinned.
const SMALLEST_WASTE: u64 = 64 * MIB;
const SMALLEST_WASTED_SHARE: u64 = 4;
const MOST_PINS: usize = 10;
const MOST_SEGMENTS: usize = 24;
/// Blocks with less than one part in this many of their segment between them are drawn as one.
const FINEST_GAP: u64 = 256;

/// The segments that hold a live block at one moment.
#[derive(Default)]
struct Pinned {
    bytes: u64,
    free_bytes: u64,
    /// The whole pages within the free space, which expandable segments could give back.
    free_page_bytes: u64,
    pins: Vec<Pin>,
    segments: Vec<SegmentMap>,
}

pub fn fragmentation(
    lifetimes: &Lifetimes,
    sites: &Sites,
    recorded: &Recorded,
    explanation: &DeviceExplanation,
    settings: Option<&str>,
) -> Option<Finding> {
    if recorded.expandable || lifetimes.device.outline.inconsistent {
        return None;
    }
    let at = |moment| Pinned::at(lifetimes, sites, &recorded.block_bytes, moment);
    let peak = explanation.peaks.peak_allocated_bytes;
    let refusal = explanation.failed_requests.iter().find_map(|request| {
        let pinned = at(request.event);
        // With more free on the card than was asked for, a limit on the process refused it.
        let missing =
            request.requested_bytes.checked_sub(request.device_free_bytes).unwrap_or(request.requested_bytes);
        (pinned.free_bytes >= missing.max(peak / SMALLEST_SHARE)).then_some((request.requested_bytes, pinned))
    });
    let (pinned, saving, circumstance) = if let Some((requested, pinned)) = refusal {
        let saving = pinned.free_page_bytes;
        (pinned, saving, format!("When a request for {} failed, ", Size(requested)))
    } else {
        let pinned = at(recorded.most_pinned.unwrap_or(lifetimes.end()));
        let waste = pinned.bytes.saturating_sub(peak);
        let runs_expandable = |budget| {
            peak <= budget && cold_peak(lifetimes.device, true, recorded.tie_break, budget).is_some()
        };
        let spoils_the_fit = explanation.fits == Some(false)
            && explanation.replay.is_some()
            && explanation.budget_bytes.is_some_and(runs_expandable);
        let counts = if spoils_the_fit {
            peak / SMALLEST_SHARE
        } else {
            SMALLEST_WASTE.max(pinned.bytes / SMALLEST_WASTED_SHARE)
        };
        if waste < counts.max(1) {
            return None;
        }
        let saving = (explanation.replay).map_or(pinned.free_page_bytes, |replay| {
            replay.default_bytes.saturating_sub(replay.expandable_bytes)
        });
        (pinned, saving, String::new())
    };
    let fix = if saving >= pinned.bytes / SMALLEST_SHARE {
        format!("Set {}.", with_expandable_segments(settings))
    } else if pinned.free_page_bytes >= pinned.bytes / SMALLEST_SHARE {
        format!(
            "Set {}. With room to spare the peak stays, but a full card then gets the free pages back.",
            with_expandable_segments(settings)
        )
    } else {
        "Make the long-lived tensors before the short-lived ones, or move them to the CPU. Expandable segments would not help.".to_owned()
    };
    let first = pinned.pins.iter().find(|pin| pin.file.is_some());
    Some(Finding {
        kind: FindingKind::Fragmentation,
        device: explanation.device,
        bytes: pinned.free_bytes,
        peak_saving_bytes: saving,
        file: first.and_then(|pin| pin.file.clone()),
        line: first.and_then(|pin| pin.line),
        message: format!(
            "{circumstance}{} was free but could not be released, in pieces between the live tensors of {} of segments.",
            Size(pinned.free_bytes),
            Size(pinned.bytes)
        ),
        fix,
        pins: pinned.pins,
        segments: pinned.segments,
        ..Finding::default()
    })
}

/// The job's other settings stay, in the variable that it has.
fn with_expandable_segments(settings: Option<&str>) -> String {
    let (name, value) = settings.and_then(|it| it.split_once('=')).unwrap_or_default();
    let name = if name == "PYTORCH_ALLOC_CONF" { name } else { "PYTORCH_CUDA_ALLOC_CONF" };
    // This goes into a shell, and the settings may come from anybody's file.
    let is_plain = |part: &str| part.chars().all(|it| it.is_ascii_alphanumeric() || "_:.[]>".contains(it));
    let parts = value
        .split(',')
        .map(str::trim)
        .filter(|it| !it.is_empty() && is_plain(it) && !it.contains("expandable"));
    let value = parts.chain(["expandable_segments:True"]).collect::<Vec<_>>().join(",");
    if value.contains(['[', '>']) { format!("{name}='{value}'") } else { format!("{name}={value}") }
}

impl Pinned {
    fn at(lifetimes: &Lifetimes, sites: &Sites, block_bytes: &[u64], moment: EventIndex) -> Self {
        let mut live: Vec<_> = lifetimes.live_at(moment).collect();
        live.sort_by_key(|(_, allocation)| allocation.address);
        let mut pinned = Self::default();
        let mut pins: BTreeMap<_, Pin> = BTreeMap::new();
        // Free space in a CUDA graph's pool is where its temporaries go.
        for segment in lifetimes.device.segments_at(moment).into_iter().filter(|segment| !segment.private) {
            let Segment { address: start, size, stream, small, .. } = segment;
            let below = |address| live.partition_point(|(_, allocation)| allocation.address < address);
            let tenants = &live[below(start)..below(start + size)];
            let used: u64 = tenants.iter().map(|(id, _)| block_bytes[*id]).sum();
            if used == 0 {
                continue;
            }
            let free = size.saturating_sub(used);
            pinned.bytes += size;
            pinned.free_bytes += free;
            let page = PoolKey { stream, small }.page();
            let gap_starts =
                [start].into_iter().chain(tenants.iter().map(|(id, it)| it.address + block_bytes[*id]));
            let gap_ends = tenants.iter().map(|(_, it)| it.address).chain([start + size]);
            pinned.free_page_bytes +=
                gap_starts.zip(gap_ends).map(|(from, to)| to.saturating_sub(from) / page * page).sum::<u64>();
            let mut drawn: Vec<Tenant> = Vec::new();
            for (id, allocation) in tenants.iter().filter(|_| free > 0) {
                let frame = sites.line(allocation.stack);
                let (offset, bytes) = (allocation.address - start, block_bytes[*id]);
                match drawn.last_mut().filter(|last| offset <= last.offset + last.bytes + size / FINEST_GAP) {
                    Some(last) => last.bytes = offset + bytes - last.offset,
                    None => drawn.push(Tenant {
                        offset,
                        bytes,
                        place: frame.map(|frame| (frame.file.clone(), frame.line)),
                    }),
                }
                let pin = pins.entry(frame.map(|frame| (&frame.file, frame.line))).or_insert_with(|| Pin {
                    file: frame.map(|frame| frame.file.clone()),
                    line: frame.map(|frame| frame.line),
                    ..Pin::default()
                });
                pin.allocations += 1;
                pin.bytes += allocation.bytes;
                pin.pinned_bytes +=
                    (u128::from(free) * u128::from(block_bytes[*id]) / u128::from(used)) as u64;
            }
            pinned.segments.extend((free > 0).then_some(SegmentMap {
                bytes: size,
                free_bytes: free,
                tenants: drawn,
            }));
        }
        pinned.pins = pins.into_values().collect();
        pinned.pins.sort_by_key(|pin| Reverse(pin.pinned_bytes));
        pinned.pins.truncate(MOST_PINS);
        pinned.segments.sort_by_key(|segment| Reverse(segment.free_bytes));
        pinned.segments.truncate(MOST_SEGMENTS);
        pinned
    }
}
