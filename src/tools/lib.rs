//! Offline tools that download, convert and generate models.

pub mod convert;
pub mod hub;
pub mod resolve;
pub mod synth;
