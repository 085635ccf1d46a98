//! Throws PyTorch's C++ exceptions, which unwind through our `C-unwind` functions to its handlers.

use std::ffi::{CStr, CString, c_char, c_void};

use crate::linker::{find, function};

pub const C10: &CStr = c"libc10.so";
const CHECK_FAIL: &CStr = c"_ZN3c106detail14torchCheckFailEPKcS2_jS2_";
const OUT_OF_MEMORY_TYPE: &CStr = c"_ZTIN3c1016OutOfMemoryErrorE";
/// In older releases, the type is only in the libraries that throw or catch it.
const HOMES_OF_THE_TYPE: [&CStr; 3] = [C10, c"libc10_cuda.so", c"libtorch_python.so"];
/// A `c10::Error` takes under 200 bytes.
const ERROR_BYTES: usize = 1024;

/// Making and destroying a `std::string`, and making a `c10::Error` of one. Wheels have used both of
/// libstdc++'s string layouts.
const STRING_LAYOUTS: [[&CStr; 3]; 2] = [
    [
        c"_ZNSt7__cxx1112basic_stringIcSt11char_traitsIcESaIcEEC1EPKcRKS3_",
        c"_ZNSt7__cxx1112basic_stringIcSt11char_traitsIcESaIcEED1Ev",
        c"_ZN3c105ErrorC1ENS_14SourceLocationENSt7__cxx1112basic_stringIcSt11char_traitsIcESaIcEEE",
    ],
    [c"_ZNSsC1EPKcRKSaIcE", c"_ZNSsD1Ev", c"_ZN3c105ErrorC1ENS_14SourceLocationESs"],
];

#[repr(C)]
struct SourceLocation {
    function: *const c_char,
    file: *const c_char,
    line: u32,
}

const HERE: SourceLocation =
    SourceLocation { function: c"memfit".as_ptr(), file: c"memfit".as_ptr(), line: 0 };

/// Without this, a refusal could not be reported at all.
pub fn check_available() -> Result<(), String> {
    find(C10, CHECK_FAIL).map(drop).ok_or_else(|| "its libc10.so has no c10::detail::torchCheckFail".into())
}

/// A `RuntimeError` in Python. No lock may be held.
pub fn throw_error(message: &str) -> ! {
    type CheckFail = unsafe extern "C-unwind" fn(*const c_char, *const c_char, u32, *const c_char) -> !;
    let text = CString::new(message).unwrap_or_default();
    let Some(check_fail) = find(C10, CHECK_FAIL) else {
        // Only a preloaded library can get here, in a PyTorch that it has not checked.
        crate::account::complain(message);
        std::process::abort()
    };
    // SAFETY: the mangled name spells this signature.
    unsafe { function::<CheckFail>(check_fail)(HERE.function, HERE.file, HERE.line, text.as_ptr()) }
}

/// A `torch.OutOfMemoryError` in Python, which cuDNN's search for a workspace catches too.
pub fn throw_out_of_memory(message: &str) -> ! {
    try_throw_out_of_memory(&CString::new(message).unwrap_or_default());
    throw_error(message)
}

/// Returns only if this PyTorch lacks a part.
fn try_throw_out_of_memory(message: &CStr) -> Option<()> {
    type MakeString = unsafe extern "C-unwind" fn(*mut [usize; 4], *const c_char, *const u8);
    type DropString = unsafe extern "C-unwind" fn(*mut [usize; 4]);
    type MakeError = unsafe extern "C-unwind" fn(*mut c_void, SourceLocation, *mut [usize; 4]);
    type Allocate = unsafe extern "C" fn(usize) -> *mut c_void;
    type Throw = unsafe extern "C-unwind" fn(*mut c_void, usize, usize) -> !;

    let kind = HOMES_OF_THE_TYPE.iter().find_map(|library| find(library, OUT_OF_MEMORY_TYPE))?;
    let (make_string, drop_string, make_error) = STRING_LAYOUTS
        .iter()
        .find_map(|[make, drop, error]| Some((find(C10, make)?, find(C10, drop)?, find(C10, error)?)))?;
    let (allocate, throw) = (find(C10, c"__cxa_allocate_exception")?, find(C10, c"__cxa_throw")?);
    let mut string = [0; 4];
    // SAFETY: the mangled names spell these signatures. `OutOfMemoryError` adds nothing to `Error`, so
    // an `Error` may be thrown under its type. The first virtual method of an exception is its destructor.
    unsafe {
        function::<MakeString>(make_string)(&raw mut string, message.as_ptr(), &0);
        let error = function::<Allocate>(allocate)(ERROR_BYTES);
        function::<MakeError>(make_error)(error, HERE, &raw mut string);
        function::<DropString>(drop_string)(&raw mut string);
        function::<Throw>(throw)(error, kind, **error.cast::<*const usize>())
    }
}
