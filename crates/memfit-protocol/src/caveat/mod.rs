//! What an answer could not see. Each caveat is a row of `rows.rs`, and a function of this module.

mod rows;

use serde::{Deserialize, Serialize};

pub use rows::*;

/// Its fields are keys of the JSON contract. A saved trace may hold codes that have no row.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(from = "Saved")]
pub struct Caveat {
    pub code: String,
    pub message: String,
    pub severity: Severity,
}

/// A trace need not say how severe a caveat is.
#[derive(Deserialize)]
struct Saved {
    code: String,
    message: String,
    severity: Option<Severity>,
}

impl From<Saved> for Caveat {
    fn from(Saved { code, message, severity }: Saved) -> Self {
        let listed = Self::of_code(&code, &message);
        Self { severity: severity.unwrap_or(listed.severity), ..listed }
    }
}

impl Caveat {
    /// With the severity of the code's first row. One that has no row could be about anything.
    pub fn of_code(code: &str, message: &str) -> Self {
        let severity = ROWS.iter().find(|row| row.code == code).map_or(Severity::Unseen, |row| row.severity);
        Self { code: code.to_owned(), message: message.to_owned(), severity }
    }

    pub(crate) fn brief(&self) -> &'static str {
        let row = ROWS.iter().find(|row| row.code == self.code && row.severity == self.severity);
        row.map_or("see the caveats", |row| row.brief)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Severity {
    /// For information: the figures stand.
    Note,
    /// A figure rests on an estimate.
    Estimate,
    /// A real run is known to fail.
    Fatal,
    /// Part of the run or of its memory went unseen, which could change the answer.
    #[serde(other)]
    Unseen,
}

/// Keeps the first caveat of each code and severity, in order. Every answer's caveats pass through here.
pub fn merge(caveats: impl IntoIterator<Item = Caveat>) -> Vec<Caveat> {
    let mut merged: Vec<Caveat> = Vec::new();
    for caveat in caveats {
        let repeats = REPEATING.contains(&caveat.code.as_str());
        let is_alike = |known: &Caveat| (&known.code, known.severity) == (&caveat.code, caveat.severity);
        if !merged.iter().any(|known| if repeats { *known == caveat } else { is_alike(known) }) {
            merged.push(caveat);
        }
    }
    merged
}
