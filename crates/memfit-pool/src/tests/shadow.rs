//! Random use of a pool on the test card, with each step checked against a plain map of the blocks.

use std::collections::BTreeMap;

use super::card::card;
use super::random::Random;
use crate::backing::PAGE_BYTES;
use crate::{Block, Error, Limit, OutOfMemory, Pool, Shortage, Stream};

pub struct Shadow {
    pub pool: Pool,
    random: Random,
    streams: usize,
    blocks: BTreeMap<usize, Block>,
    pub refusals: Vec<Shortage>,
    /// The driver's failures that the pool passed on.
    pub failures: usize,
}

fn end(block: &Block) -> usize {
    block.address + block.bytes.max(1)
}

impl Shadow {
    pub fn new(pool: Pool, seed: u64, streams: usize) -> Self {
        Self {
            pool,
            random: Random(seed),
            streams,
            blocks: BTreeMap::new(),
            refusals: Vec::new(),
            failures: 0,
        }
    }

    pub fn step(&mut self) {
        let stream = Stream(self.random.below(self.streams));
        let chosen = self.blocks.values().nth(self.random.below(self.blocks.len().max(1))).copied();
        let result = match (self.random.below(100), chosen) {
            (0..40, Some(block)) => self.free(block),
            (40..48, Some(block)) => {
                card(|card| card.launch(stream, block.address..end(&block)));
                self.pool.record_stream(block.address, stream)
            }
            (48..52, _) => {
                card(|card| card.finish(stream));
                Ok(())
            }
            (52, _) => self.trim(),
            (53, _) => self.change_limit(),
            _ => self.allocate(stream),
        };
        match result {
            Err(Error::Backing { .. }) => self.failures += 1,
            result => result.unwrap(),
        }
    }

    fn allocate(&mut self, stream: Stream) -> Result<(), Error> {
        let (bytes, label) = (self.random.size(25), self.random.below(usize::MAX) as u64);
        let address = match self.pool.allocate(bytes, stream, label) {
            Err(Error::OutOfMemory(refusal)) => {
                self.judge(refusal, bytes);
                return Ok(());
            }
            result => result?,
        };
        let block = Block { address, bytes, stream, label };
        assert!(
            address.is_multiple_of(512) && self.pool.contains(address) && self.pool.contains(end(&block) - 1)
        );
        let below = self.blocks.range(..end(&block)).next_back();
        assert!(below.is_none_or(|(_, below)| end(below) <= address), "blocks do not overlap");
        card(|card| {
            assert!(!card.would_race(stream, &(address..end(&block))), "no other stream is still using it");
            card.launch(stream, address..end(&block));
        });
        self.blocks.insert(address, block);
        Ok(())
    }

    /// A refusal is right only if the request would not have fitted on fresh pages either.
    fn judge(&mut self, refusal: OutOfMemory, bytes: usize) {
        let stats = self.pool.stats();
        let OutOfMemory { requested_bytes, live_bytes, held_bytes, limit_bytes, cause } = refusal;
        assert_eq!((requested_bytes, live_bytes), (bytes, stats.live_bytes));
        assert_eq!((held_bytes, limit_bytes), (stats.held_bytes, stats.limit_bytes));
        assert_eq!(stats.needed_bytes, self.touched_bytes(), "nothing is left waiting");
        let at_worst = stats.needed_bytes + bytes.max(1).next_multiple_of(PAGE_BYTES);
        card(|card| match cause {
            Shortage::Limit => assert!(at_worst > limit_bytes.unwrap()),
            Shortage::Memory => {
                assert!(
                    at_worst > (card.total_pages - card.foreign_pages) * PAGE_BYTES || card.fault.is_some()
                );
            }
            Shortage::Addresses => {
                let pages = self
                    .blocks
                    .values()
                    .map(|block| (block.address / PAGE_BYTES, end(block).div_ceil(PAGE_BYTES)));
                let widest = pages
                    .clone()
                    .zip(pages.skip(1))
                    .map(|(below, above)| above.0.saturating_sub(below.1))
                    .max();
                assert!(widest.unwrap_or(0) * PAGE_BYTES < bytes.max(1), "no run of free pages holds it");
            }
        });
        self.refusals.push(cause);
    }

    fn free(&mut self, block: Block) -> Result<(), Error> {
        let address = block.address;
        assert_eq!(self.pool.free(address + 64), Err(Error::NotLive { address: address + 64 }));
        assert_eq!(self.pool.free(address)?, block);
        assert_eq!(self.pool.free(address), Err(Error::NotLive { address }));
        self.blocks.remove(&address);
        Ok(())
    }

    fn trim(&self) -> Result<(), Error> {
        let before = self.pool.stats().held_bytes;
        assert_eq!(before - self.pool.trim()?, self.touched_bytes());
        Ok(())
    }

    fn change_limit(&mut self) -> Result<(), Error> {
        let bytes = self.random.below(96 * PAGE_BYTES);
        match self.pool.set_limit(Limit::Bytes(bytes)) {
            Err(Error::LimitTooLow { .. }) => assert!(bytes < self.touched_bytes()),
            result => result?,
        }
        Ok(())
    }

    fn touched_bytes(&self) -> usize {
        let touched = |block: &Block| block.address / PAGE_BYTES..end(block).div_ceil(PAGE_BYTES);
        let mut pages: Vec<usize> = self.blocks.values().flat_map(touched).collect();
        pages.dedup();
        pages.len() * PAGE_BYTES
    }

    pub fn check(&self) {
        self.pool.check();
        let stats = self.pool.stats();
        assert!(self.pool.live_blocks().iter().eq(self.blocks.values()));
        assert_eq!(stats.live_bytes, self.blocks.values().map(|block| block.bytes).sum());
        assert_eq!((stats.live_blocks, stats.refusals as usize), (self.blocks.len(), self.refusals.len()));
        assert!(self.touched_bytes() <= stats.needed_bytes && stats.needed_bytes <= stats.held_bytes);
        assert!(stats.held_bytes <= stats.limit_bytes.unwrap_or(usize::MAX).min(stats.peak_held_bytes));
        assert_eq!((stats.pages_mapped - stats.pages_released) as usize * PAGE_BYTES, stats.held_bytes);
        card(|card| {
            card.assert_lawful();
            // A page that the driver would not take back stays with the backing until its next call.
            let strays = card.used_pages() - stats.held_bytes / PAGE_BYTES;
            assert!(strays <= usize::from(card.fault.is_some()));
        });
    }

    pub fn free_all(&mut self) {
        while let Some(block) = self.blocks.values().next().copied() {
            self.free(block).unwrap();
        }
    }
}
