//! What the null GPU asks of the dynamic loader.

use std::ffi::{CStr, CString};
use std::mem::MaybeUninit;

/// The path of the library that holds this address.
pub fn library_at(address: usize) -> Option<CString> {
    let mut info = MaybeUninit::<libc::Dl_info>::zeroed();
    // SAFETY: `dladdr` accepts any address, and on success fills `info` with a null or valid name.
    unsafe {
        let is_found = libc::dladdr(address as *const _, info.as_mut_ptr()) != 0;
        let name = info.assume_init().dli_fname;
        (is_found && !name.is_null()).then(|| CStr::from_ptr(name).to_owned())
    }
}

/// A function of a library that is already loaded.
pub fn function_in(library: &CStr, name: &CStr) -> Option<usize> {
    // SAFETY: both names are C strings, and `RTLD_NOLOAD` runs no initialisers.
    let address = unsafe {
        let library = libc::dlopen(library.as_ptr(), libc::RTLD_LAZY | libc::RTLD_NOLOAD);
        if library.is_null() { library } else { libc::dlsym(library, name.as_ptr()) }
    };
    (!address.is_null()).then_some(address as usize)
}

/// One of our own exports, whatever is preloaded in front of us.
pub fn own_function(name: &str) -> Option<usize> {
    function_in(&library_at(own_function as *const () as usize)?, &CString::new(name).ok()?)
}
