//! Everything that is written for a particular instruction set.

pub(crate) mod float;
pub(crate) mod weights;
