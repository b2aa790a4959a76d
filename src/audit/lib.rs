//! An auditor for glibc's loader (`man rtld-audit`), which `hearth exec` gives to the programs that it starts.
//!
//! Whenever the loader looks for a libllama, in that process or in any that it starts, this asks the `hearth` command
//! which file to load. All the judgement is there, in `src/cli/exec`.

#![cfg(target_os = "linux")]
#![allow(unsafe_code)]

mod protocol;

use std::ffi::{CStr, CString, OsStr, c_char, c_uint};
use std::io::Read;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::process::{Command, Stdio};
use std::{env, ptr};

use protocol::{FOR_CHILDREN, REFUSAL, RESOLVER, SEPARATOR};

/// The flags of a search for the name as the program gave it, and in the places that the loader tries last.
const AS_GIVEN: c_uint = 1;
const IN_SYSTEM_FOLDER: c_uint = 0x40;

/// The public start of the loader's record of an object.
#[repr(C)]
pub struct LinkMap {
    address: usize,
    /// Empty for the program itself.
    name: *const c_char,
}

#[used]
#[unsafe(link_section = ".init_array")]
static ON_LOAD: extern "C" fn() = stop_preloading;

/// A program that links libllama has Hearth's preloaded, and this file with it. Its children may need another version,
/// so they are audited instead.
extern "C" fn stop_preloading() {
    let Some(values) = env::var_os(FOR_CHILDREN).filter(|values| !values.is_empty()) else { return };
    let values = split(&values).chain([OsStr::new("")]);
    for (name, value) in ["LD_PRELOAD", "LD_AUDIT", FOR_CHILDREN].into_iter().zip(values) {
        // SAFETY: the program has not started yet. Each variable exists and none is removed, so the array that `main`
        // or Go's runtime will read stays where it is.
        unsafe { env::set_var(name, value) }
    }
}

fn split(words: &OsStr) -> impl Iterator<Item = &OsStr> {
    words.as_bytes().split(|byte| SEPARATOR.as_bytes() == [*byte]).map(OsStr::from_bytes)
}

#[unsafe(no_mangle)]
pub extern "C" fn la_version(_newest: c_uint) -> c_uint {
    1
}

/// Returns the name to use, or NULL to pass this place over.
///
/// # Safety
/// `name` is a C string, and `cookie` points to the record of the object that wants it.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn la_objsearch(
    name: *const c_char,
    cookie: *const *const LinkMap,
    flag: c_uint,
) -> *const c_char {
    // SAFETY: the loader's contract.
    let text = |text: *const c_char| OsStr::from_bytes(unsafe { CStr::from_ptr(text) }.to_bytes());
    let wanted = Path::new(text(name));
    let is_libllama = wanted.file_name().is_some_and(|name| name.as_bytes().starts_with(b"libllama."));
    if !is_libllama || !(flag == AS_GIVEN || flag == IN_SYSTEM_FOLDER || wanted.exists()) {
        return name;
    }
    // SAFETY: the loader's contract. The cookie is as the loader set it, since there is no `la_objopen` to change it.
    match ask(wanted, text(unsafe { (**cookie).name })) {
        None => name,
        Some(answer) if answer.as_bytes() == REFUSAL.as_bytes() => ptr::null(),
        // The loader may keep the name.
        Some(answer) => answer.into_raw(),
    }
}

/// The file to load, or [`REFUSAL`]. `None` if the command gives no answer.
fn ask(wanted: &Path, requester: &OsStr) -> Option<CString> {
    let resolver = env::var_os(RESOLVER)?;
    let mut words = split(&resolver);
    let mut command = Command::new(words.next()?);
    command.args(words).arg(wanted).arg(env::current_exe().ok()?).args(Some(requester).filter(|it| !it.is_empty()));
    command.env_remove("LD_AUDIT").env_remove("LD_PRELOAD").env_remove("LD_TRACE_LOADED_OBJECTS");
    command.stdin(Stdio::null()).stdout(Stdio::piped());
    let (mut child, mut answer) = (command.spawn().ok()?, Vec::new());
    let read = child.stdout.take().map(|mut pipe| pipe.read_to_end(&mut answer));
    // This fails in a host that ignores SIGCHLD, so the status is not part of the answer.
    let _ = child.wait();
    read?.ok().filter(|&length| length > 0).and(CString::new(answer).ok())
}
