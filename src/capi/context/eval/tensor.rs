//! Descriptions of Hearth's numbers that the program's own ggml can read.

use std::ffi::{CStr, c_char, c_int, c_void};
use std::fmt::Display;
use std::io::Write;
use std::ptr::{null, null_mut};

use hearth::DType;
use hearth_base::{Result, ensure, err};

use crate::enums::GGML_TYPE_COUNT;
use crate::ggml::host_function;

/// `struct ggml_tensor`, which both served versions lay out alike. It borrows its data and its sources.
#[repr(C)]
pub(super) struct Description {
    dtype: u32,
    buffer: *mut c_void,
    /// The length of each axis, the innermost first.
    lengths: [i64; 4],
    /// In bytes. The first is that of a block of values.
    strides: [usize; 4],
    operation: c_int,
    operation_parameters: [i32; 16],
    flags: i32,
    sources: [*const Description; 10],
    viewed: *const Description,
    view_offset: usize,
    data: *const c_void,
    name: [u8; 64],
    extra: *mut c_void,
    padding: [u8; 8],
}

/// What `ggml_tensor_overhead` counts besides the tensor.
const OBJECT_HEADER_BYTES: usize = 32;

impl Description {
    /// A contiguous tensor that no operation made. ggml's names are short, so a long one is cut.
    fn new<T>(name: impl Display, dtype: DType, shape: [usize; 3], data: &[T], buffer: *mut c_void) -> Self {
        let ([cols, rows, matrices], row_bytes) = (shape, dtype.row_bytes(shape[0]));
        let mut text = [0; 64];
        let _ = write!(&mut text[..63], "{name}");
        Self {
            dtype: dtype.id(),
            buffer,
            lengths: [cols, rows, matrices, 1].map(|len| len as i64),
            strides: [dtype.block_bytes(), row_bytes, rows * row_bytes, matrices * rows * row_bytes],
            operation: 0,
            operation_parameters: [0; 16],
            flags: 0,
            sources: [null(); 10],
            viewed: null(),
            view_offset: 0,
            data: data.as_ptr().cast(),
            name: text,
            extra: null_mut(),
            padding: [0; 8],
        }
    }

    /// For a view of some of each matrix's rows: the matrices start this many rows apart.
    pub fn spaced(mut self, rows: usize) -> Self {
        self.strides[2] = rows * self.strides[1];
        self.strides[3] = self.lengths[2] as usize * self.strides[2];
        self
    }

    pub fn made_by(mut self, operation: c_int, sources: &[&Self]) -> Self {
        self.operation = operation;
        self.sources.iter_mut().zip(sources).for_each(|(slot, source)| *slot = *source);
        self
    }
}

/// The numbers that differ between versions of ggml.
#[derive(Clone, Copy)]
pub(super) struct Numbering {
    pub dup: c_int,
    pub mul_mat: c_int,
    pub mul_mat_id: c_int,
    /// Tensor types from this id on are unknown to it.
    pub types: u32,
}

/// Those of 1.0 and of the 0.x versions.
const NUMBERINGS: [Numbering; 2] = [
    Numbering { dup: 1, mul_mat: 28, mul_mat_id: 29, types: GGML_TYPE_COUNT as u32 },
    Numbering { dup: 1, mul_mat: 29, mul_mat_id: 30, types: 42 },
];

/// The ggml that the program has loaded, once it has been seen to lay tensors out as [`Description`] does.
pub(super) struct HostGgml {
    pub numbering: Numbering,
    /// An empty buffer of host memory. Callbacks ask a tensor's buffer where its data is, and have it copy the data.
    buffer: *mut c_void,
    free_buffer: unsafe extern "C" fn(*mut c_void),
}

// SAFETY: a ggml buffer of host memory belongs to no thread.
unsafe impl Send for HostGgml {}

impl HostGgml {
    pub fn find() -> Result<Self> {
        // SAFETY: these are the signatures in ggml's headers. Every ggml has more operations than those whose names
        // are asked for, and `ggml_get_name` only gives an address.
        unsafe {
            let overhead: unsafe extern "C" fn() -> usize = required(c"ggml_tensor_overhead")?;
            let name_of: unsafe extern "C" fn(*const Description) -> *const u8 = required(c"ggml_get_name")?;
            let operation_name: unsafe extern "C" fn(c_int) -> *const c_char = required(c"ggml_op_name")?;
            let new_buffer: unsafe extern "C" fn(*mut c_void, usize) -> *mut c_void =
                required(c"ggml_backend_cpu_buffer_from_ptr")?;
            let free_buffer = required(c"ggml_backend_buffer_free")?;

            let probe = Description::new::<f32>("", DType::F32, [0; 3], &[], null_mut());
            ensure!(
                overhead() == OBJECT_HEADER_BYTES + size_of::<Description>() && name_of(&probe) == probe.name.as_ptr(),
                "the program's ggml lays out struct ggml_tensor as no served version does"
            );
            let numbering = NUMBERINGS.into_iter().find(|it| {
                let names = [it.dup, it.mul_mat, it.mul_mat_id].map(|id| CStr::from_ptr(operation_name(id)));
                names == [c"DUP", c"MUL_MAT", c"MUL_MAT_ID"]
            });
            let numbering =
                numbering.ok_or_else(|| err!("the program's ggml numbers its operations as no served version does"))?;
            let buffer = new_buffer(null_mut(), 0);
            ensure!(!buffer.is_null(), "the program's ggml gave no buffer");
            Ok(Self { numbering, buffer, free_buffer })
        }
    }

    pub fn describe<T>(&self, name: impl Display, dtype: DType, shape: [usize; 3], data: &[T]) -> Description {
        Description::new(name, dtype, shape, data, self.buffer)
    }
}

impl Drop for HostGgml {
    fn drop(&mut self) {
        // SAFETY: the same ggml made the buffer, and descriptions last only for one call of the callback.
        unsafe { (self.free_buffer)(self.buffer) }
    }
}

/// `F` must be the function's pointer type.
unsafe fn required<F: Copy>(name: &CStr) -> Result<F> {
    // SAFETY: the caller's contract.
    let function = unsafe { host_function(name) };
    function.ok_or_else(|| err!("it needs the program's own ggml, and there is no {}", name.to_string_lossy()))
}
