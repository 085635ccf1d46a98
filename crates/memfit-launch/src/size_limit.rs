//! Limits other than memory at which a large batch fails, on a card as in a dry run.

use memfit_null_card::{Observations, RefusedLaunch};

const INDEXING: &str = "PyTorch's 32-bit indexing";

/// How PyTorch words its own checks, in lower case, and the limit that each stands for.
const CHECKS: &[(&str, &str)] = &[
    ("canuse32bitindexmath", INDEXING),
    ("32-bit index", INDEXING),
    ("32 bit index", INDEXING),
    ("32bit index", INDEXING),
    ("32-bit math", INDEXING),
    ("numeric_limits<int32_t>::max()", INDEXING),
    ("numeric_limits<int>::max()", INDEXING),
    ("int_max elements", INDEXING),
    ("integer out of range", INDEXING),
    ("must be less than int_max", INDEXING),
    ("must be non-negative and less than 2147483647", INDEXING),
    ("batch size exceeds (65535)", "the 65,535 rows that attention can launch"),
];

#[derive(Clone, Debug, PartialEq)]
pub struct SizeLimit {
    /// Goes after "goes past".
    pub name: String,
    /// The share of what was asked that the limit allows, if that is known.
    pub share: Option<f64>,
}

impl SizeLimit {
    /// `None` for an empty launch, which a smaller batch does not mend.
    pub(crate) fn of_launch(launch: &RefusedLaunch) -> Option<Self> {
        let name = format!("the {} {} that a kernel can be launched with", launch.most, launch.what);
        (launch.asked > 0).then(|| Self { name, share: Some(launch.most as f64 / launch.asked as f64) })
    }

    /// The limit behind a job's failure, if there is one.
    pub fn behind(output: &str, on_card: &Observations) -> Option<Self> {
        if let Some(limit) = on_card.refused_launch.as_ref().and_then(Self::of_launch) {
            return Some(limit);
        }
        let error = crate::last_error(output)?.to_lowercase();
        let (_, name) = CHECKS.iter().find(|(words, _)| error.contains(words))?;
        Some(Self { name: (*name).to_owned(), share: None })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_jobs_last_error_counts() {
        let behind = |output| SizeLimit::behind(output, &Observations::default()).map(|limit| limit.name);
        let check = "RuntimeError: input tensor must fit into 32-bit index math";
        assert_eq!(behind(check).as_deref(), Some(INDEXING));
        assert_eq!(behind(&format!("{check}\nKeyError: 'labels'")), None);
    }
}
