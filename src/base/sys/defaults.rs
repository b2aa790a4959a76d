//! Reads the default parameters of a libllama, which tell its struct layouts apart.

use std::ffi::{CStr, CString};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use crate::{Error, Result, ensure};

/// Far larger than any parameter struct.
const WORDS: usize = 256;

/// Loads `library`, which runs its initializers, and returns the struct that its `llama_*_default_params`
/// `function` makes as 32-bit words. Padding and the words past the struct's end mean nothing.
pub fn default_params(library: &Path, function: &CStr) -> Result<[u32; WORDS]> {
    ensure!(cfg!(target_arch = "x86_64"), "a library's layout can be examined only on x86-64");
    ensure!(function.to_bytes().ends_with(b"_default_params"), "{function:?} does not return parameters");
    let path = CString::new(library.as_os_str().as_bytes()).map_err(Error::new)?;
    let mut words = [0; WORDS];
    // SAFETY: both names end in NUL. These functions take no argument, and on x86-64 they write their
    // result through a hidden first one, which here points to more than enough room.
    unsafe {
        let handle = libc::dlopen(path.as_ptr(), libc::RTLD_LAZY | libc::RTLD_LOCAL);
        ensure!(!handle.is_null(), "{}", CStr::from_ptr(libc::dlerror()).to_string_lossy());
        let address = libc::dlsym(handle, function.as_ptr());
        ensure!(!address.is_null(), "it has no {}", function.to_string_lossy());
        std::mem::transmute::<*mut libc::c_void, unsafe extern "C" fn(*mut u32)>(address)(words.as_mut_ptr());
    }
    Ok(words)
}
