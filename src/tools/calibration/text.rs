//! Reading a text file as its author meant it, whichever system saved it.

use hearth_base::{During, Result, ensure, err};
use std::io::Read;
use std::path::Path;

/// Far more than any calibration reads, and little enough to tokenize in seconds.
const MOST_BYTES: u64 = 64 << 20;

/// The text of a UTF-8 file, or of a UTF-16 one with a byte order mark, with `\n` between its lines.
pub fn read_text(path: &Path) -> Result<String> {
    let mut bytes = Vec::new();
    let read = std::fs::File::open(path).and_then(|file| file.take(MOST_BYTES + 1).read_to_end(&mut bytes));
    read.during(|| format!("cannot read {}", path.display()))?;
    ensure!(bytes.len() as u64 <= MOST_BYTES, "{} is over {} MiB; give a part of it", path.display(), MOST_BYTES >> 20);
    decode(&bytes).during(|| path.display())
}

fn decode(bytes: &[u8]) -> Result<String> {
    let utf16 = |unit: fn([u8; 2]) -> u16| {
        let (pairs, odd) = bytes.as_chunks();
        let text = String::from_utf16(&Vec::from_iter(pairs.iter().copied().map(unit))).ok();
        text.filter(|_| odd.is_empty()).ok_or_else(|| err!("it starts as UTF-16, but is damaged"))
    };
    let text = match bytes {
        [0xff, 0xfe, ..] => utf16(u16::from_le_bytes)?,
        [0xfe, 0xff, ..] => utf16(u16::from_be_bytes)?,
        _ => {
            str::from_utf8(bytes).map_err(|at| err!("byte {} is not UTF-8; save it as UTF-8", at.valid_up_to()))?.into()
        }
    };
    ensure!(!text.contains('\0'), "it holds NUL characters, so it is not UTF-8 or marked UTF-16; save it as UTF-8");
    Ok(text.trim_start_matches('\u{feff}').replace("\r\n", "\n").replace('\r', "\n").trim_end().to_owned())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_way_of_saving_gives_the_same_text() {
        let (clean, saved) = ("naïve 😀\n\nline", "\u{feff}naïve 😀\r\n\r\nline\r\n");
        let wide = |bytes: fn(u16) -> [u8; 2]| Vec::from_iter(saved.encode_utf16().flat_map(bytes));
        for bytes in [saved.into(), saved.replace('\n', "").into(), wide(u16::to_le_bytes), wide(u16::to_be_bytes)] {
            assert_eq!(decode(&bytes).unwrap(), clean);
        }
    }

    #[test]
    fn what_is_not_text_says_why() {
        let cases: [(&[u8], _); 4] =
            [(b"caf\xe9", "byte 3"), (b"a\0b\0", "NUL"), (b"\xff\xfea", "damaged"), (b"\xff\xfe\0\xd8", "damaged")];
        for (bytes, cause) in cases {
            assert!(decode(bytes).unwrap_err().to_string().contains(cause), "{cause}");
        }
    }
}
