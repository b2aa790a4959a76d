//! Tells which version a libllama is, from what some of its functions return.
//!
//! The library is loaded for that, so [`super::abi`] does this in a process of its own.

#![allow(unsafe_code)]

use std::ffi::{CStr, CString, c_char, c_void};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::ptr::null;

use hearth_base::{Error, Result, ensure};
use hearth_versions::{Quirk, Struct, Version};

/// Far larger than any of the structs.
const ROOM: usize = 1024;
/// Fills the room beforehand, to show how much a function wrote.
const UNTOUCHED: u8 = 0xa5;

/// The functions that return each of [`Struct::ALL`]. The last gives zeroes for a NULL context.
const MAKERS: [&CStr; 4] = [
    c"llama_model_default_params",
    c"llama_context_default_params",
    c"llama_model_quantize_default_params",
    c"llama_perf_context",
];

#[derive(Clone)]
#[repr(align(16))]
struct Returned([u8; ROOM]);

/// What a library has shown of itself.
pub struct Findings {
    structs: Vec<Returned>,
    /// For the penalty sampler and for DRY.
    old_sampler_arguments: [bool; 2],
    four_load_modes: bool,
}

impl Findings {
    pub fn of(path: &Path) -> Result<Self> {
        let library = Library::open(path)?;
        let structs = MAKERS.iter().map(|name| library.returned_by(name)).collect::<Result<_>>()?;
        let findings = Self { structs, old_sampler_arguments: [false; 2], four_load_modes: false };
        // The other calls are safe only in a library that is close to a known one.
        if !Version::all().any(|version| findings.has_structs_of(version)) {
            return Ok(findings);
        }
        Ok(Self {
            old_sampler_arguments: library.sampler_arguments()?,
            four_load_modes: library.has_four_load_modes(),
            ..findings
        })
    }

    pub fn version(&self) -> Option<Version> {
        Version::all().find(|&version| {
            self.has_structs_of(version)
                && self.old_sampler_arguments == [version.has(Quirk::OldSamplerArguments); 2]
                && self.four_load_modes == version.has(Quirk::FourLoadModes)
        })
    }

    /// A field that is added, removed or moved shifts the defaults after it, or changes the size.
    fn has_structs_of(&self, version: Version) -> bool {
        let has_defaults =
            |(of, Returned(bytes)): (Struct, &Returned)| version.fields(of).iter().all(|it| it.of(bytes) == it.default);
        self.has_sizes_of(version) && Struct::ALL.into_iter().zip(&self.structs).all(has_defaults)
    }

    pub fn has_sizes_of(&self, version: Version) -> bool {
        Struct::ALL.into_iter().zip(&self.structs).all(|(of, Returned(bytes))| {
            let written = bytes.iter().rposition(|&byte| byte != UNTOUCHED).map_or(0, |last| last + 1);
            written.next_multiple_of(size_of::<usize>()) == version.size(of)
        })
    }
}

/// A library that stays loaded.
struct Library(*mut c_void);

impl Library {
    fn open(path: &Path) -> Result<Self> {
        let path = CString::new(path.as_os_str().as_bytes()).map_err(Error::new)?;
        // SAFETY: the name ends in NUL, and so does the error's text.
        unsafe {
            let handle = libc::dlopen(path.as_ptr(), libc::RTLD_LAZY | libc::RTLD_LOCAL);
            ensure!(!handle.is_null(), "{}", CStr::from_ptr(libc::dlerror()).to_string_lossy());
            Ok(Self(handle))
        }
    }

    /// `F` must be the function's pointer type.
    unsafe fn function<F: Copy>(&self, name: &CStr) -> Result<F> {
        // SAFETY: the name ends in NUL, and the caller vouches for the type.
        unsafe {
            let address = libc::dlsym(self.0, name.as_ptr());
            ensure!(!address.is_null(), "it has no {}", name.to_string_lossy());
            Ok(std::mem::transmute_copy(&address))
        }
    }

    /// Calls one of [`MAKERS`] with NULL, which those without an argument ignore.
    fn returned_by(&self, name: &CStr) -> Result<Returned> {
        let mut room = Returned([UNTOUCHED; ROOM]);
        // SAFETY: a large struct is returned through a hidden pointer, which here leads to more than enough room.
        // AArch64 passes it in x8, and the other systems as the first argument.
        unsafe {
            let function: unsafe extern "C" fn(*mut Returned, *const c_void) = self.function(name)?;
            #[cfg(not(target_arch = "aarch64"))]
            function(&raw mut room, null());
            #[cfg(target_arch = "aarch64")]
            std::arch::asm!("blr {}", in(reg) function, in("x8") &raw mut room, in("x0") 0usize, clobber_abi("C"));
        }
        Ok(room)
    }

    /// Makes each sampler from arguments that switch it off if they are read the old way. Its name then starts with `?`.
    fn sampler_arguments(&self) -> Result<[bool; 2]> {
        type Sampler = *const c_void;
        type Penalties = unsafe extern "C" fn(i32, i32, f32, f32, f32) -> Sampler;
        type Dry = unsafe extern "C" fn(*const c_void, f32, f32, i32, i32, usize, usize, usize) -> Sampler;
        // SAFETY: integers and floats travel in separate registers, so either signature finds valid values: no
        // vocabulary, no breakers, and a window of 64 or of 0.
        unsafe {
            let name: unsafe extern "C" fn(Sampler) -> *const c_char = self.function(c"llama_sampler_name")?;
            let penalties = self.function::<Penalties>(c"llama_sampler_init_penalties")?(0, 64, 2.0, 0.0, 0.0);
            let dry = self.function::<Dry>(c"llama_sampler_init_dry")?(null(), 1.0, 2.0, 2, 64, 0, 0, 0);
            Ok([penalties, dry].map(|sampler| !sampler.is_null() && *name(sampler) == b'?' as c_char))
        }
    }

    fn has_four_load_modes(&self) -> bool {
        // SAFETY: this is the function's signature, and every version that has it knows mode 3.
        unsafe {
            let name = self.function::<unsafe extern "C" fn(i32) -> *const c_char>(c"llama_load_mode_name");
            name.is_ok_and(|name| CStr::from_ptr(name(3)) != c"mmap+mlock")
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn findings(version: Version) -> Findings {
        let returned = |of| {
            let mut room = Returned([UNTOUCHED; ROOM]);
            room.0[..version.size(of)].copy_from_slice(&version.defaults(of));
            room
        };
        Findings {
            structs: Struct::ALL.map(returned).into(),
            old_sampler_arguments: [version.has(Quirk::OldSamplerArguments); 2],
            four_load_modes: version.has(Quirk::FourLoadModes),
        }
    }

    #[test]
    fn every_version_is_told_from_all_others() {
        assert!(Version::all().all(|version| findings(version).version() == Some(version)));
    }

    #[test]
    fn a_struct_with_one_more_field_anywhere_is_not_taken_for_the_same() {
        for version in Version::all() {
            for of in Struct::ALL {
                for offset in version.fields(of).iter().map(|field| field.offset).chain([version.size(of)]) {
                    let mut changed = findings(version);
                    changed.structs[of as usize].0.copy_within(offset..ROOM - 8, offset + 8);
                    changed.structs[of as usize].0[offset..][..8].fill(0);
                    assert_ne!(changed.version(), Some(version), "{of:?} of {} at {offset}", version.name());
                }
            }
        }
    }
}
