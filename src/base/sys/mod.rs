//! Safe wrappers over the operating system: memory, files and threads.

mod atomic_file;
mod buffer;
pub mod cpus;
pub mod disk;
#[cfg(target_os = "linux")]
mod huge;
mod limit;
mod mapping;
pub mod parts;
pub mod pool;
pub mod process;
#[cfg(windows)]
mod windows;

pub use atomic_file::AtomicFile;
pub use buffer::{Buffer, ensure_room, try_copied, try_filled, try_resize};
pub use limit::container_memory_limit;
pub use mapping::{Mapping, Residency};
