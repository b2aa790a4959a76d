//! Tests that span several crates.

mod hub;
mod quantize;
mod synth;
