//! Gives the library the driver's soname, and makes it depend on the real driver under another name.

use std::error::Error;
use std::path::Path;
use std::process::Command;
use std::{env, fs};

/// The launcher puts a link of this name to the real driver beside the library.
const DRIVER_LINK: &str = "libmemfit_driver.so";

fn main() -> Result<(), Box<dyn Error>> {
    println!("cargo::rerun-if-changed=build.rs");
    println!("cargo::rustc-env=DRIVER_LINK={DRIVER_LINK}");

    // The linker records a dependency only on a library that it has seen, so it is shown an empty one.
    let out = env::var("OUT_DIR")?;
    let (source, stand_in) = (Path::new(&out).join("empty.rs"), Path::new(&out).join(DRIVER_LINK));
    fs::write(&source, "")?;
    let mut rustc = Command::new(env::var("RUSTC")?);
    rustc.args(["--crate-type=cdylib", "--target", &env::var("TARGET")?, "-o"]).arg(&stand_in).arg(source);
    rustc.arg(format!("-Clink-arg=-Wl,-soname,{DRIVER_LINK}"));
    rustc.args(env::var("RUSTC_LINKER").map(|linker| format!("-Clinker={linker}")));
    if !rustc.status()?.success() {
        return Err("the stand-in for the driver did not build".into());
    }

    let stand_in = stand_in.to_str().ok_or("the build folder's path is not UTF-8")?;
    // `nodelete`: the fork handler outlives any `dlclose`.
    let options = ["-Wl,-soname,libcuda.so.1,-Bsymbolic,-z,nodelete,-rpath,$ORIGIN,--no-as-needed", stand_in];
    for option in options {
        println!("cargo::rustc-link-arg-cdylib={option}");
    }
    Ok(())
}
