//! The readers of snapshots and saved traces, on good files and on broken ones.

use std::io::{self, Read, Write};

use flate2::Compression;
use flate2::read::GzDecoder;
use flate2::write::GzEncoder;
use memfit_trace::{
    About, Card, Category, Caveat, Coverage, Described, Device, DeviceBuilder, Event, Evidence, Extent,
    FindingKind, Form, Frame, MAGIC, Needless, Phase, ReadError, Relabel, SegmentAction, Trace, read, write,
};
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

const PROTOCOL_2: &[u8] = include_bytes!("data/protocol-2.pickle");
const PROTOCOL_5: &[u8] = include_bytes!("data/protocol-5.pickle");
/// Never write this file again: it stands for the traces that users have kept.
const VERSION_1: &[u8] = include_bytes!("data/version-1.trace");
const MIB: u64 = 1 << 20;

fn saved(trace: &Trace) -> Vec<u8> {
    let mut bytes = Vec::new();
    write(trace, &mut bytes).unwrap();
    bytes
}

fn gzip(prefix: &[u8], content: &[u8]) -> Vec<u8> {
    let mut encoder = GzEncoder::new(prefix.to_vec(), Compression::default());
    encoder.write_all(content).unwrap();
    encoder.finish().unwrap()
}

/// The header of the saved sample, and its sections unpacked.
fn sections() -> (&'static [u8], Vec<u8>) {
    let (header, body) = VERSION_1.split_at(MAGIC.len() + 4);
    let mut sections = Vec::new();
    GzDecoder::new(body).read_to_end(&mut sections).unwrap();
    (header, sections)
}

/// A trace that uses every field of format 1.
fn sample() -> Trace {
    let mut trace = read(PROTOCOL_5).unwrap();
    trace.about = About {
        command: vec!["python".into(), "train.py".into()],
        framework: Some("PyTorch 2.5.1".into()),
        card: Some(Card { name: "t4".into(), total_bytes: 1024 * MIB, overhead_bytes: 100 * MIB }),
        coverage: Some(Coverage { optimizer_steps: 1, saw_evaluation: true, ..Coverage::default() }),
        caveats: vec![Caveat::of_code("code", "A message.")],
        notes: vec!["A note.".into()],
        ..About::default()
    };
    trace.modules = vec!["encoder.0".into()];
    let gpu = &mut trace.devices[0];
    (gpu.allocations[0].category, gpu.allocations[0].module) = (Some(Category::Temporaries), Some(0));
    gpu.relabels.push(Relabel { event: 1, allocation: 0, category: Category::Activations });
    gpu.outline.steps.push(3);
    gpu.outline.phases.push(Phase { event: 0, name: "forward".into() });
    let mut host = DeviceBuilder::new(Device::Host);
    let stack = trace.stacks.intern([Frame { file: "données.py".into(), line: 3, function: "load".into() }]);
    host.allocate(Extent { address: 4096, size: 100, stream: 0 }, stack);
    trace.devices.push(host.finish());
    trace.evidence.push(Evidence {
        kind: FindingKind::PinnedByView,
        device: Device::Cuda(0),
        holder: Some("state[\"row\"]".into()),
        file: Some("train.py".into()),
        line: Some(9),
        needless: vec![Needless { allocation: 1, from: 0, kept_bytes: 512 }],
        bytes: Some(4 * MIB),
        growth_bytes_per_step: Some(1),
        unread_steps: Some(2),
        message: Some("Seen.".into()),
        fix: Some("Change.".into()),
        ..Evidence::default()
    });
    trace
}

#[test]
fn a_snapshot_is_worked_back_to_its_start() {
    let trace = read(PROTOCOL_2).unwrap();
    assert_eq!(trace, read(PROTOCOL_5).unwrap());
    assert_eq!(trace, read(gzip(&[], PROTOCOL_5).as_slice()).unwrap());
    let [first, second] = trace.devices.as_slice() else { panic!("there are two devices") };
    let expected = [
        Event::Allocate(0),
        Event::FreeRequested(1),
        Event::Free(1),
        Event::Segment(SegmentAction::Free, 0),
        Event::OutOfMemory(1),
        Event::Marker,
    ];
    assert_eq!(first.events, expected);
    assert_eq!((first.allocations[0].block_bytes, first.allocations[1].predates), (2 * MIB, true));
    assert_eq!((first.outline.start.len(), first.outline.end.len()), (2, 1));
    assert!(second.outline.start.is_empty() && !first.outline.inconsistent && !second.outline.inconsistent);
    let lines: Vec<u32> = trace.stacks.get(first.allocations[0].stack).map(|frame| frame.line).collect();
    assert_eq!(lines, [125, 9]);
}

#[test]
fn format_1_still_opens() {
    assert_eq!(read(VERSION_1).unwrap(), sample());
}

#[test]
fn shapes_are_saved_and_must_be_in_the_table() {
    let mut trace = sample();
    trace.devices[0].described.push(Described { allocation: 1, form: 0 });
    let saved = |trace: &Trace| {
        let mut bytes = Vec::new();
        write(trace, &mut bytes).unwrap();
        read(bytes.as_slice())
    };
    assert!(saved(&trace).is_err());
    trace.forms.push(Form { shape: vec![2, 3], dtype: "float32".into(), operator: Some("mm".into()) });
    assert_eq!(saved(&trace).unwrap(), trace);
}

#[test]
fn a_later_memfit_can_add_sections_but_a_new_format_is_named() {
    let (header, sections) = sections();
    let extended = [b"NEWS".as_slice(), &3u64.to_le_bytes(), b"abc", &sections].concat();
    assert_eq!(read(gzip(header, &extended).as_slice()).unwrap(), sample());
    let newer = gzip(&[MAGIC, &2u32.to_le_bytes()].concat(), &sections);
    assert!(matches!(read(newer.as_slice()), Err(ReadError::Newer(2))));
}

#[test]
fn every_cut_is_called_truncated() {
    for file in [PROTOCOL_2, PROTOCOL_5, VERSION_1, &gzip(&[], PROTOCOL_5)] {
        for length in 2..file.len() {
            let result = read(&file[..length]);
            assert!(matches!(result, Err(ReadError::Truncated)), "{length} of {}: {result:?}", file.len());
        }
    }
}

#[test]
fn endless_and_self_multiplying_files_are_refused() {
    let refusal = |file: &mut dyn Read| read(file).unwrap_err().to_string();
    for opcode in *b"(]\x85" {
        assert!(refusal(&mut b"\x80\x04N".chain(io::repeat(opcode))).contains("nesting"));
    }
    let nested = [b"\x80\x04".as_slice(), &[b']'; 5000], &[b'a'; 4999], b"."].concat();
    assert!(refusal(&mut nested.as_slice()).contains("nesting"));
    assert!(refusal(&mut b"\x80\x04\x8d\0\0\0\0\0\x01\0\0".as_slice()).contains("limit"));
    assert!(refusal(&mut b"\x80\x04Nr\xff\xff\xff\xff.".as_slice()).contains("damaged"));

    // One segment 5,000 times over, with one block 5,000 times over.
    let segment =
        b"\x80\x04](}\x94(\x8c\x07addressK\0\x8c\x0atotal_sizeK\0\x8c\x06blocks](}\x94\x8c\x04sizeK\0s";
    let repeated = [segment.as_slice(), &b"h\x01".repeat(5000), b"eu", &b"h\0".repeat(5000), b"e."].concat();
    assert!(refusal(&mut repeated.as_slice()).contains("limit"));
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::with_cases(1000) })]

    #[test]
    fn any_recording_survives_saving(calls in prop::collection::vec((0..6u8, 0..8u64, 0..1u64 << 50, any::<u64>()), 0..40)) {
        let mut builder = DeviceBuilder::new(Device::Cuda(3));
        for (call, slot, size, stream) in calls {
            let extent = Extent { address: slot << 44, size, stream };
            match call {
                0 => _ = builder.allocate(extent, 0),
                1 => builder.free_requested(extent, 0),
                2 => builder.free(extent, 0),
                3 => builder.segment(SegmentAction::Map, extent),
                4 => builder.segment(SegmentAction::Unmap, extent),
                _ => builder.out_of_memory(size, stream, slot),
            }
        }
        let trace = Trace { devices: vec![builder.finish()], ..Trace::default() };
        prop_assert_eq!(read(saved(&trace).as_slice()).unwrap(), trace);
    }

    #[test]
    fn a_damaged_file_gives_a_sound_trace_or_an_error(
        kind in 0..3usize,
        changes in prop::collection::vec((any::<prop::sample::Index>(), any::<u8>()), 1..4),
    ) {
        let (header, sections) = sections();
        let mut file = [PROTOCOL_2, PROTOCOL_5, &sections][kind].to_vec();
        for (place, byte) in changes {
            *place.get_mut(&mut file) = byte;
        }
        let file = if kind == 2 { gzip(header, &file) } else { file };
        if let Ok(trace) = read(file.as_slice()) {
            prop_assert_eq!(read(saved(&trace).as_slice()).unwrap(), trace);
        }
    }

    #[test]
    fn no_flipped_bit_changes_a_saved_trace(place: prop::sample::Index, bit in 0..8) {
        let mut file = VERSION_1.to_vec();
        let at = place.index(file.len());
        file[at] ^= 1u8 << bit;
        prop_assert!(read(file.as_slice()).ok().is_none_or(|trace| trace == sample()));
    }
}
