//! A job's limit on each card, as people type it: a size or a percentage.

use std::str::FromStr;

use crate::size::{SizeError, parse_size};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Limit {
    Bytes(u64),
    Percent(f64),
}

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum LimitError {
    #[error(transparent)]
    Size(SizeError),
    #[error("{0} has no unit; write a size such as {0}GiB or a percentage such as 25%")]
    NoUnit(String),
    #[error("a percentage is a number above 0 and at most 100, such as 25% or 12.5%")]
    Percentage,
}

impl FromStr for Limit {
    type Err = LimitError;

    fn from_str(text: &str) -> Result<Self, LimitError> {
        let Some(number) = text.trim().strip_suffix('%') else {
            return parse_size(text).map(Self::Bytes).map_err(|error| match error {
                SizeError::NoUnit(number) => LimitError::NoUnit(number),
                other => LimitError::Size(other),
            });
        };
        let percent = number.trim().parse().ok().filter(|percent| *percent > 0.0 && *percent <= 100.0);
        percent.map(Self::Percent).ok_or(LimitError::Percentage)
    }
}

impl Limit {
    /// Rounds down, so that shares that add up to 100% fit together.
    pub fn bytes_of(self, total_bytes: u64) -> u64 {
        match self {
            Self::Bytes(bytes) => bytes,
            Self::Percent(percent) => (total_bytes as f64 * percent / 100.0) as u64,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_limit_is_a_size_or_a_percentage() {
        let of_1001 = |text: &str| text.parse().map(|limit: Limit| limit.bytes_of(1001));
        assert_eq!(["2KiB", "25%", " 12.5 % ", "100%"].map(of_1001), [2048, 250, 125, 1001].map(Ok));
        for text in ["0%", "101%", "-5%", "nan%", "%", "1,5%"] {
            assert_eq!(of_1001(text), Err(LimitError::Percentage), "{text}");
        }
        assert_eq!(of_1001("0.25"), Err(LimitError::NoUnit("0.25".into())));
    }
}
