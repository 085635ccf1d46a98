//! The parts of a safetensors file that a dry run needs: its header, and the tensors that could steer the job.

use std::collections::BTreeMap;
use std::ops::Range;

use serde::Deserialize;

use crate::hollow::{Fetching, joined};
use crate::{Error, Result};

const FIRST_READ_BYTES: u64 = 4096;
/// The format's own limit.
const MOST_HEADER_BYTES: u64 = 100_000_000;
/// Scales, thresholds, anchors, shapes and bitsandbytes' settings. Such tensors are fetched whatever they cost.
const TINY_BYTES: u64 = 256;
/// Larger ones, up to this, are fetched while the bounds below allow: indices and masks first, then floats.
const SMALL_BYTES: u64 = 64 << 10;
const SHARE_OF_FILE: u64 = 100;
const BUDGET_BYTES: (u64, u64) = (16 << 10, 8 << 20);
const MOST_REQUESTS: usize = 128;

#[derive(Deserialize)]
struct Tensor {
    dtype: String,
    data_offsets: (u64, u64),
}

pub fn fetch(file: &mut Fetching) -> Result<()> {
    let damaged = || Error::Unusable("it is not a safetensors file".to_owned());
    let length = u64::from_le_bytes(*file.get(0..FIRST_READ_BYTES)?.first_chunk().ok_or_else(damaged)?);
    if length > MOST_HEADER_BYTES.min(file.size() - 8) {
        return Err(damaged());
    }
    let (data, size) = (8 + length, file.size());
    let mut header: BTreeMap<String, serde_json::Value> =
        serde_json::from_slice(file.get(8..data)?).map_err(|_| damaged())?;
    header.remove("__metadata__");
    let place = |entry| {
        let Tensor { dtype, data_offsets: (start, end) } = serde_json::from_value(entry).ok()?;
        let is_float = dtype.starts_with(['F', 'C']) || dtype == "BF16";
        (start <= end && end <= size - data).then(|| (is_float, data + start..data + end))
    };
    let tensors = header.into_values().map(place).collect::<Option<_>>().ok_or_else(damaged)?;
    file.get_all(wanted(tensors, size))
}

/// `tensors` are whether each is of floats, and its place.
fn wanted(mut tensors: Vec<(bool, Range<u64>)>, file_bytes: u64) -> Vec<Range<u64>> {
    let bytes = |range: &Range<u64>| range.end - range.start;
    tensors.retain(|(_, range)| bytes(range) <= SMALL_BYTES);
    tensors.sort_by_key(|(is_float, range)| (bytes(range) > TINY_BYTES, *is_float, bytes(range)));
    let ranges: Vec<_> = tensors.into_iter().map(|(_, range)| range).collect();
    let (tiny, small) = ranges.split_at(ranges.partition_point(|range| bytes(range) <= TINY_BYTES));

    let mut budget = (file_bytes / SHARE_OF_FILE).clamp(BUDGET_BYTES.0, BUDGET_BYTES.1);
    let mut chosen = joined(tiny.to_vec());
    let most_requests = chosen.len() + MOST_REQUESTS;
    for range in small {
        if bytes(range) <= budget && chosen.len() < most_requests {
            budget -= bytes(range);
            chosen.push(range.clone());
            chosen = joined(chosen);
        }
    }
    chosen
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;
    use crate::hollow::tests::hollowed;

    /// Every byte of a tensor is 1. Also gives their places.
    fn saved(tensors: &[(&str, usize)]) -> (Vec<u8>, Vec<Range<usize>>) {
        let (mut header, mut places) = (serde_json::json!({"__metadata__": {"format": "pt"}}), vec![0..0; 1]);
        for (index, (dtype, bytes)) in tensors.iter().enumerate() {
            let start = places[index].end;
            header[index.to_string()] =
                serde_json::json!({"dtype": dtype, "data_offsets": [start, start + bytes]});
            places.push(start..start + bytes);
        }
        let text = header.to_string();
        let data = vec![1; places[tensors.len()].end];
        let moved = places[1..].iter().map(|it| it.start + 8 + text.len()..it.end + 8 + text.len());
        ([&text.len().to_le_bytes(), text.as_bytes(), &data].concat(), moved.collect())
    }

    #[test]
    fn indices_come_before_floats_and_weights_never() {
        let (real, places) = saved(&[("F32", 1 << 20), ("BF16", 9000), ("F32", 1 << 17), ("I64", 10_000)]);
        let (_, hollow, _) = hollowed("a.safetensors", &real).unwrap();
        let last_bytes: Vec<u8> = places.iter().map(|place| hollow[place.end - 1]).collect();
        assert_eq!(last_bytes, [0, 0, 0, 1]);
    }

    proptest! {
        #![proptest_config(ProptestConfig { cases: 64, rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

        #[test]
        fn the_header_and_tiny_tensors_are_real_and_little_else_is_fetched(
            tensors in prop::collection::vec(
                (prop::sample::select(&["F32", "U8", "I64"][..]), prop_oneof![0..300usize, 0..70_000usize]), 0..40,
            )
        ) {
            let (real, places) = saved(&[&tensors[..], &[("F16", 4 << 20)]].concat());
            let (_, hollow, fetched) = hollowed("a.safetensors", &real).unwrap();
            prop_assert_eq!(hollow.len(), real.len());
            prop_assert!(hollow[..places[0].start] == real[..places[0].start]);
            for place in places.into_iter().filter(|place| place.len() as u64 <= TINY_BYTES) {
                prop_assert!(hollow[place.clone()] == real[place]);
            }
            prop_assert!(fetched < real.len() / 40);
        }

        #[test]
        fn a_damaged_file_is_an_error_or_a_file(at in 0..120usize, byte: u8, cut in 0..400usize) {
            let (mut real, _) = saved(&[("I64", 8), ("F32", 2 << 20)]);
            real[at] = byte;
            real.truncate(real.len() - cut / 200 * cut);
            match hollowed("a.safetensors", &real) {
                Ok((_, hollow, _)) => prop_assert_eq!(hollow.len(), real.len()),
                Err(error) => prop_assert_eq!(error.to_string(), "it is not a safetensors file"),
            }
        }
    }
}
