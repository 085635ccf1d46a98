//! Predicts whether a batch fits from two trials that did.
//!
//! The peak itself is a poor guide, since it moves between the phases of a step as the batch grows.
//! So each allocation is extrapolated on its own, and the result is played through the allocator.

use std::sync::Arc;

use foldhash::HashSet;

use super::bracket::Measured;
use super::{Allocator, align};

/// Of a size that counts as growing with the square.
const MOST_LINEAR_SHARE: f64 = 0.2;

/// `constant + linear × batch + square × batch²`.
#[derive(Clone, Copy, Debug)]
struct Curve {
    constant: f64,
    linear: f64,
    square: f64,
}

impl Curve {
    fn flat(bytes: u64) -> Self {
        Self { constant: bytes as f64, linear: 0.0, square: 0.0 }
    }

    /// A line through two points, or a parabola through the origin if they grow faster than that.
    fn through((small_batch, small): (f64, f64), (large_batch, large): (f64, f64)) -> Self {
        let (small_share, large_share) = (small / small_batch, large / large_batch);
        if large_share > small_share * 1.001 {
            let square = (large_share - small_share) / (large_batch - small_batch);
            let linear = large_share - square * large_batch;
            // A larger batch is also padded to a greater length, but that soon ends.
            if (-1e-6 * large_share..=MOST_LINEAR_SHARE * large_share).contains(&linear) {
                return Self { constant: 0.0, linear, square };
            }
            return Self { constant: 0.0, linear: large_share, square: 0.0 };
        }
        let linear = ((large - small) / (large_batch - small_batch)).max(0.0);
        Self { constant: large - linear * large_batch, linear, square: 0.0 }
    }

    fn at(self, batch: u64) -> u64 {
        let batch = batch as f64;
        (self.constant + (self.linear + self.square * batch) * batch).round() as u64
    }
}

pub struct Forecast {
    allocator: Allocator,
    /// Its workload is the one that is played. `None` if either trial had none.
    played: Option<Arc<Measured>>,
    /// One for each allocation of the workload, or without a workload one for the peak.
    curves: Vec<Curve>,
}

impl Forecast {
    pub fn new(smaller: &Measured, larger: Arc<Measured>, allocator: Allocator) -> Self {
        let (small_size, size) = (smaller.size as f64, larger.size as f64);
        let curve = |small: u64, large: u64| Curve::through((small_size, small as f64), (size, large as f64));
        let (Some(small_workload), Some(workload)) = (&smaller.workload, &larger.workload) else {
            let peak = curve(smaller.peaks.peak_allocated_bytes, larger.peaks.peak_allocated_bytes);
            return Self { allocator, played: None, curves: vec![peak] };
        };
        let (small_bytes, bytes): (Vec<u64>, Vec<u64>) =
            (small_workload.sizes().collect(), workload.sizes().collect());
        let partners = align::partners(&small_bytes, &bytes, size / small_size);
        let seen: HashSet<u64> = small_bytes.iter().copied().collect();
        let curves = std::iter::zip(partners, bytes)
            .map(|(partner, bytes)| match partner {
                Some(small) => curve(small, bytes),
                None if seen.contains(&bytes) => Curve::flat(bytes),
                None => Curve { constant: 0.0, linear: bytes as f64 / size, square: 0.0 },
            })
            .collect();
        Self { allocator, played: Some(larger), curves }
    }

    pub fn fits(&self, size: u64, budget_bytes: u64) -> bool {
        let Some(workload) = self.played.as_ref().and_then(|played| played.workload.as_ref()) else {
            return self.curves.iter().all(|peak| peak.at(size) <= budget_bytes);
        };
        self.allocator.fits(workload, budget_bytes, |allocation, _| self.curves[allocation].at(size))
    }
}
