//! What every other part of Hearth stands on: errors, logging, system services, weight formats and GGUF.

mod error;
pub mod gguf;
pub mod log;
pub mod quant;
pub mod settings;
#[allow(unsafe_code)]
pub mod sys;
pub mod torch;

pub use error::{During, Error, Result};

/// Hears how a long job is going: the stage that it is in, and the work done there out of the total.
pub type Progress<'a> = &'a dyn Fn(&str, u64, u64);

/// Hearth's own version.
pub const VERSION: &str = env!("CARGO_PKG_VERSION");
