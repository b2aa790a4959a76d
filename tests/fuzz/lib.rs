//! Fuzz targets. Each takes any bytes, and panics if the library breaks its promise on them.
//!
//! `run.sh` hands them to cargo-fuzz; the tests in `replay.rs` run them on their seeds and on seeded changes.

#![allow(unsafe_code, non_camel_case_types, clippy::missing_safety_doc)]

#[path = "../../src/abi/v1/batch_ext.rs"]
pub mod batch_ext;
mod choices;
mod host;
pub mod models;
#[cfg(test)]
mod replay;
pub mod vocabularies;

mod targets {
    pub mod calls;
    pub mod checkpoint;
    pub mod grammar;
    pub mod model;
    pub mod samplers;
    pub mod state;
    pub mod tokenizer;
}

use targets::{calls, checkpoint, grammar, model, state, tokenizer};

pub struct Target {
    pub name: &'static str,
    /// Says whether the library accepted the input.
    run: fn(&[u8]) -> bool,
    /// Inputs that it accepts, to start from.
    pub seeds: fn() -> Vec<Vec<u8>>,
}

pub const TARGETS: [Target; 6] = [
    Target { name: "model", run: model::run, seeds: model::seeds },
    Target { name: "checkpoint", run: checkpoint::run, seeds: checkpoint::seeds },
    Target { name: "grammar", run: grammar::run, seeds: grammar::seeds },
    Target { name: "tokenizer", run: tokenizer::run, seeds: tokenizer::seeds },
    Target { name: "state", run: state::run, seeds: state::seeds },
    Target { name: "calls", run: calls::run, seeds: calls::seeds },
];

/// Runs the target of this name on one input, and says whether the library accepted it.
pub fn run(name: &str, input: &[u8]) -> bool {
    host::listen();
    let accepted = (TARGETS.iter().find(|target| target.name == name).unwrap().run)(input);
    host::take_errors();
    accepted
}
