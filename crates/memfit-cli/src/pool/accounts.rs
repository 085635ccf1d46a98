//! Reads what each process of a run left in its folder. `memfit-hooks` and the probe write it.

use std::collections::{HashMap, HashSet};
use std::fs;
use std::path::Path;

use serde::Deserialize;

/// Pools are numbered: the host's, then one for each CUDA device.
pub const HOST: usize = 0;

/// Kept current in a mapped file, so they outlive a process that is killed.
#[derive(Clone, Copy, Debug, Default)]
pub struct Gauges {
    pub limit_bytes: Option<u64>,
    pub live_bytes: u64,
    pub peak_live_bytes: u64,
    pub peak_held_bytes: u64,
    pub refusals: u64,
}

#[derive(Clone, Copy, Debug)]
pub struct Block {
    pub pool: usize,
    pub address: u64,
    pub bytes: u64,
    /// An index into [`Ending::labels`].
    pub label: usize,
    /// The reading of its label's clock when it was made.
    pub tick: u64,
}

#[derive(Clone, Debug, Deserialize)]
pub struct Label {
    pub text: String,
    /// An index into [`Ending::clocks`].
    pub clock: usize,
}

/// What Python knew of a block.
#[derive(Clone, Debug, Deserialize)]
pub struct Owner {
    /// Such as "parameters", for a part of a model's state.
    pub role: Option<String>,
    /// The variable that leads to it.
    pub holder: String,
}

/// A process's state as its script ended.
#[derive(Clone, Debug, Default, Deserialize)]
pub struct Ending {
    pub labels: Vec<Label>,
    /// How many steps of training, and of inference, there were.
    pub clocks: Vec<u64>,
    /// By address.
    pub owners: HashMap<u64, Owner>,
    /// The addresses that nothing could reach.
    pub lost: HashSet<u64>,
    pub searched_all: bool,
    #[serde(skip)]
    pub blocks: Vec<Block>,
    /// The addresses that were still live after the interpreter had shut down.
    #[serde(skip)]
    pub survivors: HashSet<u64>,
}

#[derive(Clone, Debug, Default)]
pub struct Account {
    /// By pool; `None` for one that was never made.
    pub gauges: Vec<Option<Gauges>>,
    pub ending: Option<Ending>,
}

/// The accounts, and why a process could not attach to PyTorch, if one could not.
pub fn read_all(folder: &Path) -> (Vec<Account>, Option<String>) {
    let mut paths: Vec<_> = fs::read_dir(folder).into_iter().flatten().flatten().map(|e| e.path()).collect();
    paths.sort();
    let accounts = paths.iter().filter_map(|path| read(path)).collect();
    (accounts, fs::read_to_string(folder.join("failure")).ok())
}

fn read(folder: &Path) -> Option<Account> {
    let gauges = records(&folder.join("gauges"))?.into_iter().map(
        |[in_use, limit, live_bytes, peak_live_bytes, peak_held_bytes, refusals]| {
            let limit_bytes = (limit != u64::MAX).then_some(limit);
            (in_use != 0).then_some(Gauges {
                limit_bytes,
                live_bytes,
                peak_live_bytes,
                peak_held_bytes,
                refusals,
            })
        },
    );
    Some(Account { gauges: gauges.collect(), ending: read_ending(folder) })
}

fn read_ending(folder: &Path) -> Option<Ending> {
    let named: Ending = serde_json::from_slice(&fs::read(folder.join("ending.json")).ok()?).ok()?;
    let blocks = records(&folder.join("blocks"))?.into_iter().map(|[pool, address, bytes, label]| Block {
        pool: pool as usize,
        address,
        bytes,
        label: label as u32 as usize,
        tick: label >> 32,
    });
    let survivors = records(&folder.join("survivors")).unwrap_or_default().into_iter();
    Some(Ending {
        blocks: blocks.collect(),
        survivors: survivors.map(|[address]| address).collect(),
        ..named
    })
}

/// A file of records, each of `N` native 64-bit words.
fn records<const N: usize>(path: &Path) -> Option<Vec<[u64; N]>> {
    let bytes = fs::read(path).ok()?;
    Some(
        bytes
            .as_chunks::<8>()
            .0
            .as_chunks::<N>()
            .0
            .iter()
            .map(|words| words.map(u64::from_ne_bytes))
            .collect(),
    )
}
