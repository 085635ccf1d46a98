//! Runs a command on a bare null GPU, with no probe and no protection for files.
#![allow(clippy::print_stderr)]

use std::{env, error::Error, os::unix::fs::symlink, process::Command, process::ExitCode};

use memfit_null_card::{CARD_VARIABLE, CardSpec, LIBRARY_FILE, LINK_NAMES, NullCard};

fn main() -> Result<ExitCode, Box<dyn Error>> {
    let number = |name: &str, default: u64| env::var(name).map_or(Ok(default), |text| text.parse());
    let capability = number("CAPABILITY", 89)? as u32;
    let spec = CardSpec {
        name: "Null GPU".into(),
        capability: (capability / 10, capability % 10),
        multiprocessors: number("MULTIPROCESSORS", 128)? as u32,
        total_bytes: number("MEMORY_MIB", 24_000)? << 20,
        held_bytes: number("HELD_MIB", 0)? << 20,
        workspace_bytes: number("WORKSPACE_MIB", 0)? << 20,
        devices: number("DEVICES", 1)? as u32,
        overcommit: number("OVERCOMMIT", 0)? != 0,
    };
    let folder = tempfile::tempdir()?;
    let card = NullCard::create(folder.path(), &spec)?;
    let library = env::current_exe()?.with_file_name("..").join(LIBRARY_FILE).canonicalize()?;
    for name in LINK_NAMES {
        symlink(&library, folder.path().join(name))?;
    }
    let status = Command::new(env::args_os().nth(1).ok_or("usage: on_null_card COMMAND...")?)
        .args(env::args_os().skip(2))
        .env(CARD_VARIABLE, folder.path())
        .env("LD_LIBRARY_PATH", folder.path())
        .env("LD_PRELOAD", library)
        .status()?;
    eprintln!("{status}; {:?}", card.observe()?);
    Ok(ExitCode::from(status.code().unwrap_or(125) as u8))
}
