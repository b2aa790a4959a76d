//! The C layer that every ABI shares.
