//! The JSON object that every command prints, on failure too.

use memfit_protocol::{Caveat, Verdict, judge};
use serde::Serialize;

const SCHEMA: u32 = 1;

/// For a report that has no verdict, and so no keys for `provisional` and `caveats`.
pub fn to_json(report: &impl Serialize, caveats: &[Caveat]) -> String {
    #[derive(Serialize)]
    struct WithCaveats<'a, Report> {
        #[serde(flatten)]
        report: &'a Report,
        provisional: bool,
        caveats: &'a [Caveat],
    }
    let provisional = judge(Verdict::Fits, None, caveats).provisional;
    judged_to_json(&WithCaveats { report, provisional, caveats })
}

pub fn judged_to_json(report: &impl Serialize) -> String {
    #[derive(Serialize)]
    struct Envelope<'a, Report> {
        schema: u32,
        #[serde(flatten)]
        report: &'a Report,
    }
    serde_json::to_string_pretty(&Envelope { schema: SCHEMA, report }).unwrap_or_else(|error| {
        let error = serde_json::json!({"code": "internal", "message": error.to_string()});
        serde_json::json!({"schema": SCHEMA, "provisional": false, "caveats": [], "error": error}).to_string()
    })
}
