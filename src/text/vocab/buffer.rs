//! Buffers whose size follows the input: running out of memory is an error, not an abort.

use hearth_base::{Result, ensure};

/// Refuses a text of `bytes` before it is built, if no `int32_t` could give its length.
pub(crate) fn ensure_returnable(bytes: usize) -> Result<()> {
    ensure!(i32::try_from(bytes).is_ok(), "the text is longer than 2 GiB");
    Ok(())
}

/// An empty vector with room for `capacity` elements.
pub(crate) fn with_capacity<T>(capacity: usize) -> Result<Vec<T>> {
    let mut buffer = Vec::new();
    buffer.try_reserve(capacity)?;
    Ok(buffer)
}

/// Appends one element.
pub(super) fn push<T>(buffer: &mut Vec<T>, value: T) -> Result<()> {
    buffer.try_reserve(1)?;
    buffer.push(value);
    Ok(())
}

/// Appends a slice.
pub(crate) fn append<T: Copy>(buffer: &mut Vec<T>, values: &[T]) -> Result<()> {
    buffer.try_reserve(values.len())?;
    buffer.extend_from_slice(values);
    Ok(())
}

/// Appends `text` with each `from` replaced by `to`, left to right.
pub(super) fn append_replacing(out: &mut Vec<u8>, text: &[u8], from: &[u8], to: &[u8]) -> Result<()> {
    let mut copied = 0;
    let mut at = 0;
    while at < text.len() {
        if text[at] == from[0] && text[at..].starts_with(from) {
            append(out, &text[copied..at])?;
            append(out, to)?;
            at += from.len();
            copied = at;
        } else {
            at += 1;
        }
    }
    append(out, &text[copied..])
}

/// `text` with each `from` replaced by `to`.
pub(super) fn replaced(text: &[u8], from: &[u8], to: &[u8]) -> Result<Vec<u8>> {
    let mut out = with_capacity(text.len())?;
    append_replacing(&mut out, text, from, to)?;
    Ok(out)
}
