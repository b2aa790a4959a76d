//! Samplers, which are vtable objects whether the library or the caller made them.
//!
//! A caller's callback may throw a C++ exception, which the panic guard cannot pass on. So every
//! function that can reach a callback is `"C-unwind"` and calls it outside the guard.

mod builtin;
pub mod chain;
pub mod constructors;
mod copy;
pub mod dispatch;
pub mod sample;
pub mod types;

pub use builtin::construct;
pub use copy::copy_sampler;
pub use types::llama_sampler;
