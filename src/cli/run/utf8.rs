//! Tokens can end inside a character; a terminal must only be given whole ones.

#[derive(Default)]
pub struct Utf8Stream {
    /// The start of a character whose end has not come yet.
    pending: Vec<u8>,
}

impl Utf8Stream {
    /// The text that `bytes` complete. Bytes that can never be valid become U+FFFD.
    pub fn push(&mut self, bytes: &[u8]) -> String {
        self.pending.extend(bytes);
        let tail = self.pending.utf8_chunks().last().map_or(&[][..], |chunk| chunk.invalid());
        let unfinished = str::from_utf8(tail).is_err_and(|error| error.error_len().is_none());
        let whole = self.pending.len() - if unfinished { tail.len() } else { 0 };
        String::from_utf8_lossy(self.pending.drain(..whole).as_slice()).into_owned()
    }

    pub fn finish(self) -> String {
        String::from_utf8_lossy(&self.pending).into_owned()
    }
}

#[test]
fn any_cutting_gives_the_text_of_the_whole() {
    let mut rng = fastrand::Rng::with_seed(1);
    let parts: [&[u8]; 6] = [b"a", "é".as_bytes(), "語".as_bytes(), "🔥".as_bytes(), b"\xff", b"\xf0\x9f"];
    for _ in 0..500 {
        let bytes = (0..8).map(|_| parts[rng.usize(..parts.len())]).collect::<Vec<_>>().concat();
        let mut stream = Utf8Stream::default();
        let text: String = bytes.chunks(rng.usize(1..4)).map(|piece| stream.push(piece)).collect();
        assert_eq!(text + &stream.finish(), String::from_utf8_lossy(&bytes));
    }
}
