//! Offline tools that download, convert and generate models.
