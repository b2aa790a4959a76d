//! The C layer that every ABI shares, one file per section of `llama.h`.
//!
//! An export converts its arguments, calls safe code inside [`guard`] and converts the result. The
//! crates in `src/abi` link this one and add what differs between versions of the API.
//!
//! # Safety
//! All exports have one contract, so it is not repeated on each: a pointer is NULL or points to a
//! live value of its type, a string ends in NUL, and a buffer is as long as the caller says.

#![allow(unsafe_code, non_camel_case_types, clippy::missing_safety_doc)]

mod adapted;
pub mod adapter;
pub mod additions;
pub mod args;
pub mod backend;
pub mod batch;
pub mod chat;
pub mod context;
pub mod cxx;
pub mod enums;
pub mod ggml;
mod guard;
pub mod internals;
pub mod log;
pub mod model;
pub mod names;
mod overrides;
pub mod quantize;
pub mod sampler;
pub mod split;
pub mod types;
pub mod unserved;
pub mod vocab;

pub use guard::{declined, guard, unsupported};
