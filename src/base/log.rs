//! The only route to stderr or to the host's log callback.

use std::fmt;
use std::io::Write;
use std::sync::{Arc, PoisonError, RwLock};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Level {
    Debug,
    Info,
    Warn,
    Error,
}

/// Receives whole lines, each ending in a newline.
pub type Sink = Arc<dyn Fn(Level, &str) + Send + Sync>;

static SINK: RwLock<Option<Sink>> = RwLock::new(None);

/// Sends every later line to `sink`; with `None`, lines above debug level go to stderr.
pub fn set_sink(sink: Option<Sink>) {
    *SINK.write().unwrap_or_else(PoisonError::into_inner) = sink;
}

/// Writes one line. Use the macros instead.
pub fn line(level: Level, message: fmt::Arguments<'_>) {
    // The lock is released first, so that a sink may log or replace itself.
    let sink = SINK.read().unwrap_or_else(PoisonError::into_inner).clone();
    let text = format!("{message}\n");
    match sink {
        Some(sink) => sink(level, &text),
        // A closed stderr is no reason to fail the host's call.
        None if level > Level::Debug => drop(std::io::stderr().write_all(text.as_bytes())),
        None => {}
    }
}

#[macro_export]
macro_rules! debug {
    ($($message:tt)+) => { $crate::log::line($crate::log::Level::Debug, format_args!($($message)+)) };
}

#[macro_export]
macro_rules! info {
    ($($message:tt)+) => { $crate::log::line($crate::log::Level::Info, format_args!($($message)+)) };
}

#[macro_export]
macro_rules! warn {
    ($($message:tt)+) => { $crate::log::line($crate::log::Level::Warn, format_args!($($message)+)) };
}

#[macro_export]
macro_rules! error {
    ($($message:tt)+) => { $crate::log::line($crate::log::Level::Error, format_args!($($message)+)) };
}
