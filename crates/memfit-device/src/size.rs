//! Reading and printing byte counts. Every unit is binary, as in GPU tools.

use std::fmt;

pub const KIB: u64 = 1 << 10;
pub const MIB: u64 = 1 << 20;
pub const GIB: u64 = 1 << 30;
const TIB: u64 = 1 << 40;

/// Leaves room to add sizes without overflow, and is far above any machine.
const LARGEST: u64 = 1024 * TIB;

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum SizeError {
    #[error("{0} has no unit and could be bytes, MiB or GiB; write {0}MiB or {0}GiB")]
    NoUnit(String),
    #[error("the comma could mark decimals or thousands; write {decimal} or {grouped}")]
    Comma { decimal: String, grouped: String },
    #[error("the unit {0:?} is unknown; use B, KiB, MiB, GiB or TiB")]
    UnknownUnit(String),
    #[error("a size is a number and a unit, such as 8GiB or 512MiB")]
    NotANumber,
    #[error("a size cannot be negative")]
    Negative,
    #[error("that is over 1024 TiB; check the unit")]
    TooLarge,
}

/// Reads `8GiB`, `8G`, `8 GB`, `1.5g`, `8Gi` and the like as bytes.
pub fn parse_size(text: &str) -> Result<u64, SizeError> {
    let text = text.trim();
    if text.starts_with('-') {
        return Err(SizeError::Negative);
    }
    let number_end = text.find(|c: char| !matches!(c, '0'..='9' | '.' | ',')).unwrap_or(text.len());
    let (number, unit) = text.split_at(number_end);
    if number.contains(',') {
        return Err(SizeError::Comma { decimal: text.replace(',', "."), grouped: text.replace(',', "") });
    }
    let value: f64 = number.parse().map_err(|_| SizeError::NotANumber)?;
    let unit = unit.trim();
    let scale = match unit.to_ascii_lowercase().as_str() {
        "" if value == 0.0 => 0,
        "" => return Err(SizeError::NoUnit(number.to_owned())),
        "b" | "byte" | "bytes" => 1,
        "k" | "kb" | "ki" | "kib" => KIB,
        "m" | "mb" | "mi" | "mib" => MIB,
        "g" | "gb" | "gi" | "gib" => GIB,
        "t" | "tb" | "ti" | "tib" => TIB,
        _ => return Err(SizeError::UnknownUnit(unit.to_owned())),
    };
    let bytes = (value * scale as f64).round() as u64;
    if bytes > LARGEST { Err(SizeError::TooLarge) } else { Ok(bytes) }
}

/// Shows bytes as `512 B`, `20.0 MiB` or `7.98 GiB`.
#[derive(Clone, Copy, Debug)]
pub struct Size(pub u64);

impl fmt::Display for Size {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let in_units = |unit: u64| self.0 as f64 / unit as f64;
        formatter.pad(&match self.0 {
            ..KIB => format!("{} B", self.0),
            KIB..MIB => format!("{:.1} KiB", in_units(KIB)),
            MIB..GIB => format!("{:.1} MiB", in_units(MIB)),
            GIB.. => format!("{:.2} GiB", in_units(GIB)),
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_spelling_is_binary() {
        for text in ["8GiB", "8G", "8 GB", "8gb", "8192MiB", "8Gi", " 8.0\u{a0}gib ", "8589934592B"] {
            assert_eq!(parse_size(text), Ok(8 * GIB), "{text}");
        }
        assert_eq!(parse_size("1.5g"), Ok(1536 * MIB));
        assert_eq!(parse_size(".5G"), Ok(512 * MIB));
        assert_eq!(parse_size("0"), Ok(0));
    }

    #[test]
    fn ambiguous_and_wrong_sizes_are_refused() {
        assert_eq!(parse_size("8"), Err(SizeError::NoUnit("8".into())));
        assert!(parse_size("1,5G").unwrap_err().to_string().ends_with("write 1.5G or 15G"));
        assert_eq!(parse_size("8 gigs"), Err(SizeError::UnknownUnit("gigs".into())));
        assert_eq!(parse_size("-1G"), Err(SizeError::Negative));
        assert_eq!(parse_size("99999999999999999999999T"), Err(SizeError::TooLarge));
        for text in ["", "GiB", "1.2.3G", "nan", "inf"] {
            assert_eq!(parse_size(text), Err(SizeError::NotANumber), "{text}");
        }
    }

    #[test]
    fn sizes_print_in_the_largest_unit() {
        let shown = [0, 1536, 20 * MIB, 8 * GIB - 20 * MIB].map(|bytes| Size(bytes).to_string());
        assert_eq!(shown, ["0 B", "1.5 KiB", "20.0 MiB", "7.98 GiB"]);
    }
}
