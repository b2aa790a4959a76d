//! `libllama.so.0` for llama.cpp b9222: that version's adapter and the shared C layer, in one file.

extern crate hearth_abi_adapter;
extern crate hearth_capi;
