//! Puts the limit library in the driver's place, and checks that it loads there.

use std::ffi::{CStr, CString, OsStr};
use std::fs;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};

use super::RunError;
use crate::{Environment, Installation};

const LIBRARY_FILE: &str = "libmemfit_limit.so";
/// The names under which jobs open the driver.
const DRIVER_NAMES: [&str; 2] = ["libcuda.so.1", "libcuda.so"];
/// The name under which the limit library depends on the real driver; see its build script.
const DRIVER_LINK: &str = "libmemfit_driver.so";

pub struct Libraries {
    limit: PathBuf,
    driver: PathBuf,
}

impl Libraries {
    pub fn locate() -> Result<Self, RunError> {
        let limit = Installation::locate().and_then(|installation| installation.library(LIBRARY_FILE));
        let limit = limit.map_err(|error| RunError::CannotAttach(error.to_string()))?;
        // A call that the limit does not hook leads to the real driver, even from inside another job.
        let driver = library_with(Path::new(DRIVER_NAMES[0]), c"cuDriverGetVersion").map_err(|reason| {
            RunError::CannotAttach(format!("the CUDA driver does not load ({reason}); check LD_LIBRARY_PATH"))
        })?;
        Ok(Self { limit, driver })
    }

    /// Makes links in the job's folder, and adds them to its environment.
    pub fn attach(&self, folder: &Path, environment: &mut Environment) -> Result<(), RunError> {
        let links = folder.join("lib");
        let named = DRIVER_NAMES.map(|name| (&self.limit, name));
        fs::create_dir(&links)
            .and_then(|()| symlink(&self.driver, links.join(DRIVER_LINK)))
            .and_then(|()| named.iter().try_for_each(|(library, name)| symlink(library, links.join(name))))
            .map_err(|error| {
                RunError::CannotAttach(format!("{} cannot be made ({error})", links.display()))
            })?;

        // The loader only warns about a preload that fails, and the job would run without its limit.
        let preload = links.join(DRIVER_NAMES[0]);
        library_with(&preload, c"cuMemAlloc_v2").map_err(|reason| {
            RunError::CannotAttach(format!(
                "{} does not load ({reason}); reinstall memfit",
                self.limit.display()
            ))
        })?;
        // Either alone leaves a way round: a preload is not found as `libcuda.so`, and a path can come too late.
        environment.prepend("LD_PRELOAD", &preload);
        environment.prepend("LD_LIBRARY_PATH", &links);
        Ok(())
    }
}

/// Loads a library, and gives the file that its function comes from.
#[expect(unsafe_code)]
fn library_with(library: &Path, function: &CStr) -> Result<PathBuf, String> {
    let name = CString::new(library.as_os_str().as_bytes()).map_err(|error| error.to_string())?;
    // SAFETY: the names are C strings, and the loader's own texts are null or C strings. The libraries are
    // the driver and the limit, whose initialisers do not start CUDA.
    let file = unsafe {
        let handle = libc::dlopen(name.as_ptr(), libc::RTLD_LAZY | libc::RTLD_LOCAL);
        let address = if handle.is_null() { handle } else { libc::dlsym(handle, function.as_ptr()) };
        let mut info: libc::Dl_info = std::mem::zeroed();
        if address.is_null() || libc::dladdr(address, &raw mut info) == 0 || info.dli_fname.is_null() {
            let reason = libc::dlerror();
            let reason = if reason.is_null() { c"no reason given" } else { CStr::from_ptr(reason) };
            return Err(reason.to_string_lossy().into_owned());
        }
        CStr::from_ptr(info.dli_fname)
    };
    fs::canonicalize(OsStr::from_bytes(file.to_bytes())).map_err(|error| error.to_string())
}
