//! `memfit top`.

use crate::failure::{Exit, Failure};

#[derive(clap::Args)]
pub struct Arguments {}

pub fn run(_arguments: &Arguments) -> Result<Exit, Failure> {
    Err(Failure::new(Exit::NoAnswer, "internal", "memfit top is not built yet"))
}
