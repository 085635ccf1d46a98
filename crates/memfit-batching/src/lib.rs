//! Groups sequences of similar length into batches under a budget of padded tokens.

use std::cmp::Reverse;
use std::collections::BinaryHeap;

#[derive(Clone, Copy, Debug)]
pub struct Grouping {
    pub max_tokens: u64,
    pub max_batch: usize,
    /// Lengths count as rounded up to this.
    pub multiple_of: u64,
    pub ranks: usize,
    /// Without one, the longest sequences come first.
    pub seed: Option<u64>,
}

impl Grouping {
    fn padded(&self, length: u64) -> u64 {
        length.max(1).checked_next_multiple_of(self.multiple_of).unwrap_or(u64::MAX)
    }

    /// The first sequence that is over the budget by itself.
    pub fn too_long(&self, lengths: &[u64]) -> Option<usize> {
        lengths.iter().position(|&length| self.padded(length) > self.max_tokens)
    }

    /// The batches of one rank, as indices. Their number depends on neither the rank nor the seed.
    pub fn batches(&self, lengths: &[u64], rank: usize) -> Vec<Vec<usize>> {
        let mut random = self.seed.map(fastrand::Rng::with_seed);
        let mut order: Vec<usize> = (0..lengths.len()).collect();
        if let Some(random) = &mut random {
            random.shuffle(&mut order);
        }
        order.sort_by_key(|&index| Reverse(self.padded(lengths[index])));

        // Each batch is a size and a start in `order`.
        let (mut spans, mut start) = (BinaryHeap::new(), 0);
        while let Some(&longest) = order.get(start) {
            let room = (self.max_tokens / self.padded(lengths[longest])) as usize;
            let size = room.min(self.max_batch).clamp(1, order.len() - start);
            spans.push((size, start));
            start += size;
        }
        // Halving the fullest batches evens out the ranks without repeating or dropping a sample.
        while !spans.len().is_multiple_of(self.ranks)
            && let Some(&(size @ 2.., start)) = spans.peek()
        {
            spans.pop();
            spans.extend([(size / 2, start), (size - size / 2, start + size / 2)]);
        }
        let mut spans = spans.into_vec();
        spans.sort_unstable_by_key(|&(_, start)| start);
        let missing = spans.len().next_multiple_of(self.ranks) - spans.len();
        let repeats: Vec<_> = spans.iter().rev().cycle().take(missing).copied().collect();
        spans.extend(repeats);

        // Ranks take neighbouring batches in each step, so that none waits long for another.
        let mut own: Vec<_> = spans.into_iter().skip(rank).step_by(self.ranks).collect();
        if let Some(random) = &mut random {
            random.shuffle(&mut own);
        }
        own.into_iter().map(|(size, start)| order[start..start + size].to_vec()).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ranks_share_every_sample_in_equally_many_batches_under_the_budget() {
        let mut random = fastrand::Rng::with_seed(0);
        for _ in 0..500 {
            let lengths: Vec<u64> = (0..random.usize(0..60)).map(|_| random.u64(0..=48)).collect();
            let grouping = Grouping {
                max_tokens: random.u64(48..400),
                max_batch: random.usize(1..20),
                multiple_of: [1, 8][random.usize(0..2)],
                ranks: random.usize(1..6),
                seed: random.bool().then(|| random.u64(..)),
            };
            let shards: Vec<_> = (0..grouping.ranks).map(|rank| grouping.batches(&lengths, rank)).collect();
            let steps = Grouping { seed: None, ..grouping }.batches(&lengths, 0).len();
            assert!(shards.iter().all(|shard| shard.len() == steps));
            for batch in shards.iter().flatten() {
                let longest = batch.iter().map(|&index| grouping.padded(lengths[index])).max().unwrap();
                assert!(
                    longest * batch.len() as u64 <= grouping.max_tokens && batch.len() <= grouping.max_batch
                );
            }
            let mut seen = shards.concat().concat();
            assert_eq!(seen.len(), lengths.len().max(steps * grouping.ranks));
            seen.sort_unstable();
            seen.dedup();
            assert_eq!(seen, (0..lengths.len()).collect::<Vec<_>>());
        }
    }
}
