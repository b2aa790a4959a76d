//! The two C++ library objects that upstream's programs take by value from libllama.
//!
//! C++ returns them through a hidden pointer, and each points into itself, so they are built in
//! place. The layouts are libstdc++'s, and libc++'s on Apple systems.

use std::ffi::c_void;
use std::ptr::null_mut;

use crate::ggml::{ggml_backend_buffer_type_t, host_function};

/// Exports `$build(result, arguments...) -> result` under a mangled name, as a C++ function that
/// returns an object and takes up to two integer or pointer arguments.
#[macro_export]
macro_rules! export_returning_object {
    ($symbol:literal => fn $build:ident($($argument:ident: $type:ty),*) -> $object:ty) => {
        const _: () = {
            #[cfg(not(target_arch = "aarch64"))]
            #[unsafe(export_name = $symbol)]
            unsafe extern "C" fn export(result: *mut $object, $($argument: $type),*) -> *mut $object {
                // SAFETY: the hidden pointer is the first argument, and is also the return value.
                unsafe { $build(result, $($argument),*) }
            }

            // AArch64 passes the hidden pointer in x8, where no Rust signature can reach it.
            #[cfg(target_arch = "aarch64")]
            #[unsafe(export_name = $symbol)]
            #[unsafe(naked)]
            unsafe extern "C" fn export() {
                std::arch::naked_asm!("mov x2, x1", "mov x1, x0", "mov x0, x8", "b {}", sym $build)
            }
        };
    };
}

/// The links of a node of libstdc++'s red-black tree.
#[repr(C)]
struct Links {
    black: u32,
    parent: *mut Links,
    left: *mut Links,
    right: *mut Links,
}

#[repr(C)]
struct Node {
    links: Links,
    key: ggml_backend_buffer_type_t,
    sizes: [usize; 3],
}

/// A `std::map` from a buffer type to the bytes of model, context and compute memory.
#[repr(C)]
pub struct BreakdownMap {
    comparator: usize,
    /// `parent` is the root; `left` and `right` are the first and last nodes.
    header: Links,
    len: usize,
}

impl BreakdownMap {
    /// Builds a map with `sizes` as its entry for host memory. It is empty without `sizes`, without
    /// a ggml in the process to name the buffer type, and under libc++.
    pub unsafe fn build(map: *mut Self, sizes: Option<[usize; 3]>) {
        // SAFETY: `map` is the caller's storage for the object, and a node is freshly allocated.
        unsafe {
            if cfg!(target_vendor = "apple") {
                // The first node, which is the end node; the end node's link to the root; the length.
                let words = map.cast::<*mut c_void>();
                words.cast::<[*mut c_void; 3]>().write([words.add(1).cast(), null_mut(), null_mut()]);
                return;
            }
            let header = &raw mut (*map).header;
            let root = sizes.and_then(|sizes| root_node(header, sizes));
            let end = root.unwrap_or(header);
            let links = Links { black: 0, parent: root.unwrap_or(null_mut()), left: end, right: end };
            map.write(Self { comparator: 0, header: links, len: usize::from(root.is_some()) });
        }
    }
}

/// The caller frees the node with `operator delete`, so it comes from the host's `operator new`.
unsafe fn root_node(header: *mut Links, sizes: [usize; 3]) -> Option<*mut Links> {
    type NothrowNew = unsafe extern "C" fn(usize, *const u8) -> *mut Node;
    type BufferType = unsafe extern "C" fn() -> ggml_backend_buffer_type_t;
    // SAFETY: these are the functions' signatures, and the node is written only if it was allocated.
    unsafe {
        let key = host_function::<BufferType>(c"ggml_backend_cpu_buffer_type")?();
        let node = host_function::<NothrowNew>(c"_ZnwmRKSt9nothrow_t")?(size_of::<Node>(), &0);
        let links = Links { black: 1, parent: header, left: null_mut(), right: null_mut() };
        std::ptr::NonNull::new(node)?.write(Node { links, key, sizes });
        Some(node.cast())
    }
}

/// libstdc++'s `std::string`.
#[repr(C)]
pub struct CxxString {
    data: *mut u8,
    len: usize,
    inline: [u8; 16],
}

impl CxxString {
    pub unsafe fn build_empty(string: *mut Self) {
        // SAFETY: `string` is the caller's storage for the object.
        unsafe { string.write(Self { data: (&raw mut (*string).inline).cast(), len: 0, inline: [0; 16] }) }
    }
}
