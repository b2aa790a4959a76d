//! CPU kernels. Activations are `f32`, one row per token; weights stay as the file stores them.

mod activation;
mod attention;
mod elementwise;
mod isa;
mod kv;
mod norm;
mod rope;
#[allow(unsafe_code)]
mod simd;

pub use activation::Activation;
pub use attention::{Attend, AttentionWorkspace, PositionBias, attend};
pub use elementwise::{add, add_scaled, dot, mul, scale, sigmoid, softcap, softmax};
pub use isa::Isa;
pub use kv::{KvLayer, KvShape};
pub use norm::{NormKind, norm};
pub use rope::{RopePairs, rope};
