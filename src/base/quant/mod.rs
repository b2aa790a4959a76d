//! Weight formats: block layouts and their scalar reference maths.

mod dtype;
mod matrix;

pub use dtype::DType;
pub use matrix::Matrix;
