//! What the machine that will run the job has, and this one lacks.

use std::collections::BTreeSet;

use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
pub struct Elsewhere {
    /// Its RAM, if that is known.
    pub host_memory_bytes: Option<u64>,
    /// The size of the training set.
    pub samples: Option<u64>,
    /// The probe stands in for these, unless they are installed.
    pub packages: BTreeSet<Package>,
    /// The user has said that there are no others, so an import that fails here fails there too.
    pub has_no_others: bool,
}

/// One that needs `nvcc` to install, and that the probe has a stand-in for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
#[serde(rename_all = "kebab-case")]
pub enum Package {
    FlashAttn,
    Xformers,
    Apex,
}

impl Package {
    pub const ALL: [Self; 3] = [Self::FlashAttn, Self::Xformers, Self::Apex];

    pub fn name(self) -> &'static str {
        match self {
            Self::FlashAttn => "flash-attn",
            Self::Xformers => "xformers",
            Self::Apex => "apex",
        }
    }

    /// However it is spelt there, as in `flash_attn` or "Flash Attention 2".
    pub fn is_named_in(self, text: &str) -> bool {
        let letters: String = text.to_lowercase().chars().filter(char::is_ascii_alphabetic).collect();
        let names: &[&str] = match self {
            Self::FlashAttn => &["flashattn", "flashattention"],
            Self::Xformers => &["xformers", "xops"],
            Self::Apex => &["apex", "fusedadam", "fusedlayernorm", "fusedrmsnorm"],
        };
        names.iter().any(|name| letters.contains(name))
    }
}
