//! The inference engine as a safe Rust API.
