//! CPU kernels. Activations are `f32`, one row per token; weights stay as the file stores them.

mod activation;
mod isa;

pub use activation::Activation;
pub use isa::Isa;
