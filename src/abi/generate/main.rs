//! Writes the C headers and `docs/compatibility.md` from the C layer's source, or with `--check`
//! fails when the committed ones are stale. Run it from the repository root.

mod headers;
mod matrix;
mod source;

use std::fs;

use anyhow::{Context, Result, ensure};

use source::Source;

fn main() -> Result<()> {
    let check = std::env::args().any(|argument| argument == "--check");
    let shared = Source::read("src/capi")?;
    let reference = Source::read("src/abi/v1")?;
    let adapter = Source::read("src/abi/adapter")?;

    let mut files = headers::generate(&[&shared, &reference])?;
    let table = matrix::generate(&shared, &reference, &adapter)?;
    files.push(("docs/compatibility.md", table));

    let mut stale = Vec::new();
    for (path, text) in files {
        if fs::read_to_string(path).is_ok_and(|old| old == text) {
            continue;
        }
        if check {
            stale.push(path);
        } else {
            fs::write(path, text).with_context(|| format!("cannot write {path}"))?;
        }
    }
    ensure!(stale.is_empty(), "stale: {}; run `make headers`", stale.join(", "));
    Ok(())
}
