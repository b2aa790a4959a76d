//! Tests that span several crates.

mod hub;
mod quantize;
mod synth;
mod adapters;
mod decoding;
mod harness;
mod loading;
mod powerinfer;
mod sequences;
mod state;
mod tiny;
