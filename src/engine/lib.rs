//! The inference engine as a safe Rust API.

pub mod placement;
pub mod profile;
pub mod quantize;
