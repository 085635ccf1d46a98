//! PyTorch's CPU allocator: `c10::alloc_cpu` and `c10::free_cpu`.
//!
//! `attach` redirects them in a PyTorch that is loaded. They are exported under PyTorch's names too,
//! so that preloading this library does the same with no Python.

use std::ffi::CStr;
use std::sync::{Mutex, OnceLock, PoisonError};

use memfit_pool::{Error, Stream};

use crate::arena::{self, HOST};
use crate::exceptions::{self, C10};
use crate::linker;

const ALLOCATE: &CStr = c"_ZN3c109alloc_cpuEm";
const FREE: &CStr = c"_ZN3c108free_cpuEPv";

/// For tensors made before `attach`. It need not be libc's `free`: some builds use mimalloc.
static ORIGINAL_FREE: OnceLock<unsafe extern "C" fn(usize)> = OnceLock::new();

pub fn attach() -> Result<(), String> {
    static IS_ATTACHED: Mutex<bool> = Mutex::new(false);
    let mut is_attached = IS_ATTACHED.lock().unwrap_or_else(PoisonError::into_inner);
    if *is_attached {
        return Ok(());
    }
    let (Some(original_allocate), Some(original_free)) =
        (linker::find(C10, ALLOCATE), linker::find(C10, FREE))
    else {
        return Err("no libc10.so with c10::alloc_cpu and c10::free_cpu is loaded".into());
    };
    exceptions::check_available()?;
    arena::watch_forks();
    arena::lock(HOST).map(|mut host| host.start(HOST).map(drop)).transpose().map_err(|e| e.to_string())?;
    // SAFETY: the mangled name spells this signature.
    ORIGINAL_FREE.get_or_init(|| unsafe { linker::function(original_free) });
    // `free` first, so that no block of ours can reach the original.
    linker::redirect(FREE, original_free, free as *const () as usize)?;
    linker::redirect(ALLOCATE, original_allocate, allocate as *const () as usize)?;
    *is_attached = true;
    Ok(())
}

extern "C-unwind" fn allocate(bytes: usize) -> usize {
    if bytes == 0 {
        return 0;
    }
    // The lock is released before anything is thrown.
    let result = arena::lock(HOST).map_or(Ok(0), |mut host| host.allocate(HOST, bytes, Stream::DEFAULT));
    match result {
        Ok(address) => address,
        // accelerate and Lightning look for the opening words.
        Err(Error::OutOfMemory(refusal)) => exceptions::throw_out_of_memory(&format!(
            "DefaultCPUAllocator: can't allocate memory: you tried to allocate {bytes} bytes. \
             memfit's host pool is {refusal}."
        )),
        Err(error) => exceptions::throw_error(&format!("memfit's host pool failed: {error}")),
    }
}

extern "C" fn free(address: usize) {
    if address == 0 {
        return;
    }
    let is_ours = |host: &arena::Arena| host.pool().is_some_and(|pool| pool.contains(address));
    if let Some(mut host) = arena::lock(HOST).filter(|host| is_ours(host)) {
        host.free(address);
    } else if let Some(original_free) = ORIGINAL_FREE.get() {
        // SAFETY: what did not come from the pool came from the original allocator.
        unsafe { original_free(address) };
    }
}

// These two are apart from those above, whose addresses must not be looked up by name.
#[unsafe(export_name = "_ZN3c109alloc_cpuEm")]
extern "C-unwind" fn preloaded_allocate(bytes: usize) -> usize {
    arena::watch_forks();
    allocate(bytes)
}

#[unsafe(export_name = "_ZN3c108free_cpuEPv")]
extern "C" fn preloaded_free(address: usize) {
    // Keeps the optimiser from merging this with `free`.
    free(std::hint::black_box(address));
}
