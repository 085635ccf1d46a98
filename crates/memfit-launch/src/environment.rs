//! The variables that put the probe and the null GPU into a job, beside the user's own.

use std::collections::BTreeMap;
use std::ffi::{OsStr, OsString};
use std::path::Path;

use memfit_protocol::variable;

const NULL_GPU_DEFAULTS: &[(&str, &str)] = &[
    // These libraries would otherwise go to the network when they see a GPU.
    // The first means no, in words that the probe can tell from the user's own.
    ("USE_HUB_KERNELS", "not-in-a-dry-run"),
    ("NO_GCE_CHECK", "true"),
    ("TPU_SKIP_MDS_QUERY", "1"),
    // Where cores are busy, OpenMP's spinning makes each value that is computed wait for a time slice.
    ("OMP_WAIT_POLICY", "PASSIVE"),
];

#[derive(Clone)]
pub struct Environment(pub BTreeMap<OsString, OsString>);

impl Environment {
    pub fn inherited() -> Self {
        Self(std::env::vars_os().collect())
    }

    pub fn set(&mut self, name: &str, value: impl AsRef<OsStr>) {
        self.0.insert(name.into(), value.as_ref().to_owned());
    }

    pub fn set_default(&mut self, name: &str, value: &str) {
        self.0.entry(name.into()).or_insert_with(|| value.into());
    }

    pub fn add_probe(&mut self, probe: &Path, run_folder: &Path) {
        self.prepend("PYTHONPATH", &probe.join("boot"));
        self.set(variable::PROBE, run_folder);
    }

    /// `links` holds the null GPU under the driver's names.
    pub fn add_null_gpu(&mut self, links: &Path, card: &Path) {
        self.prepend("LD_PRELOAD", &links.join("libcuda.so.1"));
        self.prepend("LD_LIBRARY_PATH", links);
        self.set("TRITON_LIBCUDA_PATH", links);
        self.set(variable::NULL_CARD, card);
        // It speaks of this machine's cards, and is often empty where there are none.
        self.0.remove(OsStr::new("CUDA_VISIBLE_DEVICES"));
        for (name, value) in NULL_GPU_DEFAULTS {
            self.set_default(name, value);
        }
    }

    /// Trials then compile a kernel once between them, and choices tuned on the null GPU's invented
    /// timings stay out of the user's caches, with or without protection.
    pub(crate) fn keep_compiled_kernels_in(&mut self, folder: &Path) {
        self.set("TORCHINDUCTOR_CACHE_DIR", folder.join("inductor"));
        self.set("TRITON_CACHE_DIR", folder.join("triton"));
        for remote in ["FX_GRAPH", "AUTOTUNE", "BUNDLED_AUTOTUNE", "AUTOGRAD"] {
            self.set(&format!("TORCHINDUCTOR_{remote}_REMOTE_CACHE"), "0");
        }
    }

    pub(crate) fn prepend(&mut self, name: &str, entry: &Path) {
        let mut list = entry.as_os_str().to_owned();
        // An empty entry would stand for the working directory.
        if let Some(users) = self.0.get(OsStr::new(name)).filter(|users| !users.is_empty()) {
            list.push(":");
            list.push(users);
        }
        self.set(name, list);
    }

    pub(crate) fn append(&mut self, name: &str, entry: &Path) {
        let list = self.0.entry(name.into()).or_default();
        if !list.is_empty() {
            list.push(":");
        }
        list.push(entry);
    }
}
