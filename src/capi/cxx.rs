//! The C++ library objects that upstream's programs exchange with libllama.
//!
//! C++ returns them through a hidden pointer, and a map or a string points into itself, so they are built in
//! place. The layouts are libstdc++'s, but a map is libc++'s on Apple systems.

use std::ffi::c_void;
use std::ptr::null_mut;

use hearth::Footprint;
use hearth_base::{Result, err};

use crate::args;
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
struct Node<Sizes> {
    links: Links,
    key: ggml_backend_buffer_type_t,
    sizes: Sizes,
}

/// A `std::map` from a buffer type to a number of bytes, or to those of model, context and compute memory.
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
    pub unsafe fn build<const N: usize>(map: *mut Self, sizes: Option<[usize; N]>) {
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

    /// Builds the map of a context, whose entry has model, context and compute memory.
    pub unsafe fn build_for_context(map: *mut Self, footprint: Option<Footprint>) {
        let sizes = |Footprint { model, caches, scratch }| [model, caches, scratch].map(|bytes| bytes as usize);
        // SAFETY: as for `build`.
        unsafe { Self::build(map, footprint.map(sizes)) }
    }
}

/// Room for `count` values. The caller frees it with `operator delete`, so it comes from the host's `operator new`.
fn allocate<T>(count: usize) -> Option<*mut T> {
    type NothrowNew = unsafe extern "C" fn(usize, *const u8) -> *mut c_void;
    // SAFETY: this is the function's signature.
    let room = unsafe { host_function::<NothrowNew>(c"_ZnwmRKSt9nothrow_t")?(count.checked_mul(size_of::<T>())?, &0) };
    (!room.is_null()).then(|| room.cast())
}

unsafe fn root_node<Sizes>(header: *mut Links, sizes: Sizes) -> Option<*mut Links> {
    type BufferType = unsafe extern "C" fn() -> ggml_backend_buffer_type_t;
    // SAFETY: this is the function's signature, and the node has just been allocated.
    unsafe {
        let key = host_function::<BufferType>(c"ggml_backend_cpu_buffer_type")?();
        let node = allocate::<Node<Sizes>>(1)?;
        let links = Links { black: 1, parent: header, left: null_mut(), right: null_mut() };
        node.write(Node { links, key, sizes });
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
    pub unsafe fn bytes(&self) -> Result<&[u8]> {
        // SAFETY: the caller's string is whole.
        unsafe { args::slice(self.data, self.len, "the string's data") }
    }

    pub unsafe fn build_empty(string: *mut Self) {
        // SAFETY: `string` is the caller's storage for the object.
        unsafe { string.write(Self { data: (&raw mut (*string).inline).cast(), len: 0, inline: [0; 16] }) }
    }
}

/// A `std::vector`.
#[repr(C)]
pub struct CxxVector<T> {
    start: *const T,
    end: *const T,
    capacity_end: *const T,
}

impl<T: Copy> CxxVector<T> {
    pub const EMPTY: Self = Self { start: null_mut(), end: null_mut(), capacity_end: null_mut() };

    /// A vector that the caller will own.
    pub fn copy_of(values: &[T]) -> Result<Self> {
        let room = allocate::<T>(values.len()).ok_or_else(|| err!("the program's C++ library gave no memory"))?;
        // SAFETY: there is room for them all.
        unsafe { room.copy_from_nonoverlapping(values.as_ptr(), values.len()) };
        let end = room.wrapping_add(values.len());
        Ok(Self { start: room, end, capacity_end: end })
    }
}

impl<T> CxxVector<T> {
    /// A vector that the caller may only read, and only while `values` stays where it is.
    pub fn view_of(values: &[T]) -> Self {
        let range = values.as_ptr_range();
        Self { start: range.start, end: range.end, capacity_end: range.end }
    }
}
