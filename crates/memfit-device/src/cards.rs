//! The table of cards, and finding one by the name that a user typed.

use crate::size::MIB;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Card {
    /// What `--gpu` takes.
    pub name: String,
    /// What the driver calls it, which scripts can read.
    pub driver_name: String,
    pub capability: (u32, u32),
    pub multiprocessors: u32,
    /// The total that CUDA reports, which is less than the figure on the box.
    pub total_bytes: u64,
    /// An allowance for the CUDA context and libraries.
    pub overhead_bytes: u64,
}

struct Row {
    name: &'static str,
    driver_name: &'static str,
    capability: (u32, u32),
    multiprocessors: u32,
    total_mib: u64,
    overhead_mib: u64,
}

const fn row(
    name: &'static str,
    driver_name: &'static str,
    capability: (u32, u32),
    multiprocessors: u32,
    total_mib: u64,
    overhead_mib: u64,
) -> Row {
    Row { name, driver_name, capability, multiprocessors, total_mib, overhead_mib }
}

/// Totals move with the driver and ECC, so each is the lowest seen in public logs. Where a model
/// comes in two sizes the smaller is first, and a name without a size means that one.
const TABLE: &[Row] = &[
    row("t4", "Tesla T4", (7, 5), 40, 14_930, 200),
    row("v100-16gb", "Tesla V100-SXM2-16GB", (7, 0), 80, 16_130, 450),
    row("v100-32gb", "Tesla V100-SXM2-32GB", (7, 0), 80, 32_494, 450),
    row("a10g", "NVIDIA A10G", (8, 6), 80, 22_587, 350),
    row("l4", "NVIDIA L4", (8, 9), 58, 22_563, 300),
    row("l40s", "NVIDIA L40S", (8, 9), 142, 45_589, 550),
    row("a100-40gb", "NVIDIA A100-SXM4-40GB", (8, 0), 108, 40_326, 550),
    row("a100-80gb", "NVIDIA A100-SXM4-80GB", (8, 0), 108, 81_038, 550),
    row("h100-80gb", "NVIDIA H100 80GB HBM3", (9, 0), 132, 81_079, 700),
    row("h200", "NVIDIA H200", (9, 0), 132, 143_156, 700),
    row("b200", "NVIDIA B200", (10, 0), 148, 182_631, 800),
    row("gtx-1050", "NVIDIA GeForce GTX 1050", (6, 1), 5, 4_042, 200),
    row("rtx-2080-ti", "NVIDIA GeForce RTX 2080 Ti", (7, 5), 68, 11_019, 300),
    row("rtx-3060", "NVIDIA GeForce RTX 3060", (8, 6), 28, 11_931, 200),
    row("rtx-3090", "NVIDIA GeForce RTX 3090", (8, 6), 82, 24_259, 350),
    row("rtx-4090", "NVIDIA GeForce RTX 4090", (8, 9), 128, 24_111, 500),
    row("rtx-5090", "NVIDIA GeForce RTX 5090", (12, 0), 170, 32_102, 650),
];

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
#[error(
    "unknown card {typed:?}; the nearest is {nearest}. `memfit gpus` lists them all, and --memory gives any of them another size"
)]
pub struct UnknownCard {
    pub typed: String,
    pub nearest: &'static str,
}

impl Row {
    fn card(&self) -> Card {
        Card {
            name: self.name.to_owned(),
            driver_name: self.driver_name.to_owned(),
            capability: self.capability,
            multiprocessors: self.multiprocessors,
            total_bytes: self.total_mib * MIB,
            overhead_bytes: self.overhead_mib * MIB,
        }
    }

    /// Every way to name this card, normalised: the model alone, or with its size.
    fn spellings(&self) -> Vec<String> {
        let sized = self.name.strip_suffix("gb").and_then(|name| name.rsplit_once('-'));
        let (model, size) = match sized {
            Some((model, size)) => (normalise(model), size.to_owned()),
            None => (normalise(self.name), self.box_gib().to_string()),
        };
        let mut spellings = ["", "g", "gb", "gib"].map(|unit| format!("{model}{size}{unit}")).to_vec();
        spellings.extend([model, normalise(self.driver_name)]);
        spellings
    }

    /// The size on the box: whole GiB on consumer cards, and a multiple of 4 on the others.
    fn box_gib(&self) -> u64 {
        let step = if self.driver_name.contains("GeForce") { 1 } else { 4 };
        self.total_mib.div_ceil(1024).next_multiple_of(step)
    }
}

/// Drops what does not tell cards apart: case, punctuation, the maker, the brand and the socket.
fn normalise(name: &str) -> String {
    let compact: String = name.to_lowercase().chars().filter(|c| c.is_alphanumeric()).collect();
    ["nvidia", "geforce", "tesla", "rtx", "gtx", "sxm2", "sxm4", "sxm5", "sxm", "pcie", "hbm3"]
        .iter()
        .fold(compact, |name, word| name.replace(word, ""))
}

impl Card {
    pub fn all() -> impl Iterator<Item = Card> {
        TABLE.iter().map(Row::card)
    }

    pub fn named(typed: &str) -> Result<Card, UnknownCard> {
        let wanted = normalise(typed);
        if let Some(row) = TABLE.iter().find(|row| row.spellings().contains(&wanted)) {
            return Ok(row.card());
        }
        let distance = |row: &Row| {
            let edits = row.spellings().iter().map(|name| strsim::damerau_levenshtein(name, &wanted)).min();
            // Among equals, the same generation: 4080 is nearer to 4090 than to 2080.
            let shared = normalise(row.name).chars().zip(wanted.chars()).take_while(|(a, b)| a == b).count();
            (edits, std::cmp::Reverse(shared))
        };
        let nearest = TABLE.iter().min_by_key(|row| distance(row)).map_or("", |row| row.name);
        Err(UnknownCard { typed: typed.to_owned(), nearest })
    }

    /// The known card that is most like one with this capability and size.
    pub fn most_like(capability: (u32, u32), total_bytes: u64) -> Card {
        let level = |(major, minor): (u32, u32)| major * 10 + minor;
        let difference = |row: &&Row| {
            (level(row.capability).abs_diff(level(capability)), (row.total_mib * MIB).abs_diff(total_bytes))
        };
        TABLE.iter().min_by_key(difference).unwrap_or(&TABLE[0]).card()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn found(typed: &str) -> String {
        Card::named(typed).unwrap().name
    }

    #[test]
    fn names_match_however_they_are_typed() {
        for typed in
            ["rtx-4090", "RTX4090", "NVIDIA GeForce RTX 4090", "geforce_rtx 4090", "4090", "4090 24GB"]
        {
            assert_eq!(found(typed), "rtx-4090");
        }
        assert_eq!(found("H100"), "h100-80gb");
        assert_eq!(found("a100"), "a100-40gb");
        assert_eq!(found("A100 80"), "a100-80gb");
        assert_eq!(found("NVIDIA A100 80GB PCIe"), "a100-80gb");
        assert_eq!(found("T4 16GB"), "t4");
    }

    #[test]
    fn every_card_is_found_by_both_its_names() {
        for card in Card::all() {
            assert_eq!(found(&card.name), card.name);
            assert_eq!(found(&card.driver_name), card.name);
        }
    }

    #[test]
    fn a_miss_suggests_the_nearest() {
        assert_eq!(Card::named("rtx-4900").unwrap_err().nearest, "rtx-4090");
        assert_eq!(Card::named("rtx 4080").unwrap_err().nearest, "rtx-4090");
        assert_eq!(Card::named("h1000").unwrap_err().nearest, "h100-80gb");
        assert!(Card::named("").is_err());
    }
}
