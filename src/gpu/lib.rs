//! GPU drivers and kernel launches.
