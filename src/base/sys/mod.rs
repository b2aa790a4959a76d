//! Safe wrappers over the operating system: memory, files and threads.

mod atomic_file;
mod buffer;
mod mapping;
pub mod parts;
pub mod pool;

pub use atomic_file::AtomicFile;
pub use buffer::{Buffer, try_filled, try_resize};
pub use mapping::{Mapping, Residency};
