//! Linker settings that the build scripts of all ABI crates share.

/// Makes the crate's library stand in for upstream's `libllama` of the given major version.
pub fn as_libllama(major: u32) {
    println!("cargo::rerun-if-changed=build.rs");
    let arguments = match std::env::var("CARGO_CFG_TARGET_OS").as_deref() {
        Ok("windows") => return,
        Ok("macos") => format!("-install_name,@rpath/libllama.{major}.dylib"),
        // -Bsymbolic: our exports call each other, never another libllama in the same process.
        // nodelete: pool threads may outlive the host's dlclose, so their code must stay mapped.
        _ => format!("-soname,libllama.so.{major},-Bsymbolic,-z,nodelete"),
    };
    println!("cargo::rustc-cdylib-link-arg=-Wl,{arguments}");
}
