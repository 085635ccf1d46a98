//! Pairs the allocations of two runs of one job at different batch sizes.
//!
//! The runs make nearly the same allocations in the same order. They differ where a kernel needs
//! scratch space at one size only, or where one run made more steps.

/// How many allocations either run may have inserted at one place.
const WIDEST_SKIP: usize = 24;
/// How many allocations ahead are compared to judge a pairing.
const WINDOW: usize = 32;
/// After a wider difference, such as an epoch of another length, how far ahead to look.
const FARTHEST_JUMP: usize = 200_000;
/// Bounds the time spent on runs that have little in common.
const MOST_FAILED_JUMPS: usize = 32;

/// For each size in `larger`, its partner in `smaller`. `ratio` is that of their batch sizes.
pub fn partners(smaller: &[u64], larger: &[u64], ratio: f64) -> Vec<Option<u64>> {
    let runs = Runs { smaller, larger, ratio };
    let mut partners = vec![None; larger.len()];
    let (mut at_smaller, mut at_larger, mut failed_jumps) = (0, 0, 0);
    while at_larger < larger.len() {
        if runs.likeness(at_smaller, at_larger) < EXACT {
            let (score, near) = runs.best_nearby(at_smaller, at_larger);
            let mut best = near;
            if score < WINDOW as u32 && failed_jumps < MOST_FAILED_JUMPS && larger.len() - at_larger > WINDOW
            {
                let far = runs.far_match(at_smaller, at_larger);
                failed_jumps += usize::from(far.is_none());
                best = far.unwrap_or(near);
            }
            (at_smaller, at_larger) = best;
        }
        if runs.likeness(at_smaller, at_larger) > 0 {
            partners[at_larger] = Some(smaller[at_smaller]);
        }
        at_smaller += 1;
        at_larger += 1;
    }
    partners
}

const EXACT: u32 = 2;

struct Runs<'a> {
    smaller: &'a [u64],
    larger: &'a [u64],
    ratio: f64,
}

impl Runs<'_> {
    /// `EXACT` for sizes that are equal or scale by a power of the ratio, 1 for plausible growth.
    fn likeness(&self, at_smaller: usize, at_larger: usize) -> u32 {
        let (Some(&small), Some(&large)) = (self.smaller.get(at_smaller), self.larger.get(at_larger)) else {
            return 0;
        };
        let (growth, squared) = (large as f64 / small as f64, self.ratio * self.ratio);
        if [1.0, self.ratio, squared].iter().any(|power| (growth / power - 1.0).abs() < 1e-9) {
            EXACT
        } else {
            // Padded batches can shrink a little by chance.
            u32::from((0.5..squared * 2.0).contains(&growth))
        }
    }

    fn score(&self, at_smaller: usize, at_larger: usize, length: usize) -> u32 {
        (0..length).map(|ahead| self.likeness(at_smaller + ahead, at_larger + ahead)).sum()
    }

    /// The best place to go on from, skipping as little as possible.
    fn best_nearby(&self, at_smaller: usize, at_larger: usize) -> (u32, (usize, usize)) {
        let mut best = (self.score(at_smaller, at_larger, WINDOW), (at_smaller, at_larger));
        for skip in 1..=WIDEST_SKIP {
            for place in [(at_smaller + skip, at_larger), (at_smaller, at_larger + skip)] {
                let score = self.score(place.0, place.1, WINDOW).saturating_sub(skip as u32 / 2);
                if score > best.0 && self.likeness(place.0, place.1) == EXACT {
                    best = (score, place);
                }
            }
        }
        best
    }

    /// Where a long stretch of `larger` recurs in `smaller`: ahead, or in an earlier step.
    fn far_match(&self, at_smaller: usize, at_larger: usize) -> Option<(usize, usize)> {
        let ahead = at_smaller..self.smaller.len().min(at_smaller + FARTHEST_JUMP);
        let behind = (at_smaller.saturating_sub(FARTHEST_JUMP)..at_smaller.min(self.smaller.len())).rev();
        ahead
            .chain(behind)
            .find(|&place| (0..WINDOW).all(|ahead| self.likeness(place + ahead, at_larger + ahead) == EXACT))
            .map(|place| (place, at_larger))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Weights and activations by turns, each of its own size.
    fn step(batch: u64) -> Vec<u64> {
        (0..100u64)
            .map(|layer| (1000 + layer * layer * 37 % 9001) * if layer % 3 == 0 { 1 } else { batch })
            .collect()
    }

    #[test]
    fn scratch_space_in_one_run_does_not_shift_the_rest() {
        let (mut smaller, mut larger) = (step(2), step(4));
        smaller.insert(70, 4);
        larger.splice(20..20, [8, 8]);
        let mut expected: Vec<_> = step(2).into_iter().map(Some).collect();
        expected.splice(20..20, [None, None]);
        assert_eq!(partners(&smaller, &larger, 2.0), expected);
    }

    #[test]
    fn further_steps_are_paired_with_earlier_ones() {
        let paired = partners(&step(2), &step(4).repeat(50), 2.0);
        assert_eq!(paired, step(2).repeat(50).into_iter().map(Some).collect::<Vec<_>>());
    }
}
