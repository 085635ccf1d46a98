//! `memfit calibrate`: its flags, and its file.

use std::ffi::OsString;
use std::path::PathBuf;

use memfit_engine::Failure;
use memfit_engine::calibrate::calibrate;

use crate::destination::{Destination, Kind};
use crate::exit::Exit;
use crate::output::{self, Format};
use crate::terminal::Terminal;

#[derive(clap::Args)]
#[command(after_help = "Example:\n  memfit calibrate --output cluster.json    # on the card's machine\n  \
    memfit fit --gpu cluster.json -- python train.py --batch-size {batch}    # anywhere")]
pub struct Arguments {
    /// The card file to write
    #[arg(long, short, value_name = "FILE", default_value = "card.json")]
    output: PathBuf,
    /// Replace that file even if it is no card file
    #[arg(long)]
    force: bool,
    /// A Python whose torch can use the card
    #[arg(long, value_name = "PROGRAM", default_value = "python3")]
    python: OsString,
    #[command(flatten)]
    format: Format,
}

pub fn run(Arguments { output, force, python, format }: &Arguments) -> Result<Exit, Failure> {
    let destination = Destination::prepare(output, Kind::Card, &[python.into()], *force)?;
    let (calibration, caveats) = calibrate(python, &Terminal::default())?;
    destination.write(|file| {
        serde_json::to_writer_pretty(&mut *file, &calibration.card)?;
        writeln!(file)
    })?;
    format.answer(&calibration, &caveats);
    output::note(&format!("wrote {}, which --gpu takes on any machine", output.display()));
    Ok(Exit::of_check(calibration.agrees))
}
