//! `libllama.so.1`: the ABI of llama.cpp 1.0. Only what b9222 lacks or has otherwise is here; the
//! rest, and the safety contract of every export, are `hearth_capi`'s. The thin adapters depend on this library.

#![allow(unsafe_code, non_camel_case_types, clippy::missing_safety_doc)]

mod batch_ext;
mod grammar;
mod hidden;
mod internals;
mod lifecycle;
mod model;
mod names;
mod quantize;
mod sampler;
mod unserved;
mod vocab;
