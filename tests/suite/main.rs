//! Tests that span several crates.

mod adapters;
mod cache_model;
mod cold;
mod convert;
mod decoding;
#[cfg(target_os = "linux")]
mod gpu;
mod harness;
mod hub;
mod imports;
mod loading;
mod placement;
mod powerinfer;
mod quantize;
mod sequences;
mod sparsify;
mod state;
mod synth;
mod tiny;
