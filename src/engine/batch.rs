//! The input of one decode, and the rules that it must keep.

use crate::{Pos, Token};
use hearth_base::{Result, bail, ensure};

/// Sequences are numbered below this.
pub const MAX_SEQUENCES: usize = 256;

/// A set of sequences.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct SeqSet(pub(crate) [u64; MAX_SEQUENCES / 64]);

impl SeqSet {
    /// Panics unless `seq` is below [`MAX_SEQUENCES`].
    pub fn of(seq: usize) -> Self {
        let mut set = Self::default();
        set.insert(seq);
        set
    }

    /// Panics unless `seq` is below [`MAX_SEQUENCES`].
    pub fn insert(&mut self, seq: usize) {
        self.0[seq / 64] |= 1 << (seq % 64);
    }

    pub fn contains(self, seq: usize) -> bool {
        self.0.get(seq / 64).is_some_and(|word| word >> (seq % 64) & 1 != 0)
    }

    pub fn iter(self) -> impl Iterator<Item = usize> {
        set_bits(self.0.into_iter())
    }

    pub fn first(self) -> Option<usize> {
        self.iter().next()
    }

    pub fn union(self, other: Self) -> Self {
        Self(std::array::from_fn(|word| self.0[word] | other.0[word]))
    }
}

impl FromIterator<usize> for SeqSet {
    fn from_iter<I: IntoIterator<Item = usize>>(seqs: I) -> Self {
        seqs.into_iter().map(Self::of).fold(Self::default(), Self::union)
    }
}

/// The indices of the ones in a bitset, ascending.
pub(crate) fn set_bits(words: impl Iterator<Item = u64>) -> impl Iterator<Item = usize> {
    words.enumerate().flat_map(|(index, mut word)| {
        std::iter::from_fn(move || {
            let bit = (word != 0).then(|| index * 64 + word.trailing_zeros() as usize);
            word &= word.wrapping_sub(1);
            bit
        })
    })
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Input {
    Token(Token),
    /// A vector of the model's width that starts at this index of [`Batch::embeddings`].
    Embedding(usize),
}

#[derive(Clone, Copy, Debug)]
pub struct Entry {
    pub input: Input,
    pub pos: Pos,
    pub seqs: SeqSet,
    /// Whether logits are wanted for this entry.
    pub output: bool,
}

/// Reuse one batch and decoding allocates nothing. It is checked when it is decoded.
#[derive(Clone, Debug, Default)]
pub struct Batch {
    pub entries: Vec<Entry>,
    pub embeddings: Vec<f32>,
}

/// What a context accepts.
pub(crate) struct Limits {
    pub entries: usize,
    pub sequences: usize,
    pub vocab_size: usize,
    pub width: usize,
    /// The first position that the model cannot represent.
    pub positions: Pos,
}

impl Batch {
    pub fn clear(&mut self) {
        self.entries.clear();
        self.embeddings.clear();
    }

    pub fn push(&mut self, token: Token, pos: Pos, seq: usize, output: bool) {
        self.entries.push(Entry { input: Input::Token(token), pos, seqs: SeqSet::of(seq), output });
    }

    /// Appends a run of one sequence that starts at `pos`, with logits for its last token.
    pub fn push_run(&mut self, tokens: &[Token], pos: Pos, seq: usize) {
        for (index, &token) in tokens.iter().enumerate() {
            self.push(token, pos.saturating_add(index as Pos), seq, index + 1 == tokens.len());
        }
    }

    /// Checks the batch against `limits` and against `span`, the first and last stored position of a sequence.
    pub(crate) fn check(&self, limits: &Limits, span: impl Fn(usize) -> Option<(Pos, Pos)>) -> Result<()> {
        let count = self.entries.len();
        ensure!(count > 0, "the batch is empty");
        ensure!(count <= limits.entries, "the batch has {count} tokens; the context takes {}", limits.entries);
        let mut last: [Option<Pos>; MAX_SEQUENCES] = [None; MAX_SEQUENCES];
        let mut previous_seqs = SeqSet::default();
        for (index, entry) in self.entries.iter().enumerate() {
            let Entry { pos, seqs, .. } = *entry;
            self.check_input(index, limits)?;
            let end = limits.positions;
            ensure!((0..end).contains(&pos), "token {index} has position {pos}; the model takes 0 to {}", end - 1);
            let Some(first) = seqs.first() else { bail!("token {index} belongs to no sequence") };
            for seq in seqs.iter() {
                let limit = limits.sequences;
                ensure!(seq < limit, "token {index} belongs to sequence {seq}; the context has {limit}");
                match last[seq].replace(pos) {
                    Some(before) if pos != before && pos - 1 != before => {
                        bail!("positions must be consecutive, but sequence {seq} goes from {before} to {pos}");
                    }
                    Some(_) => {}
                    None => {
                        if let Some((_, stored)) = span(seq).filter(|&(_, stored)| stored != pos - 1) {
                            bail!(
                                "positions must be consecutive, but sequence {seq} ends at {stored} and the batch resumes it at {pos}"
                            );
                        }
                    }
                }
                if seq != first && seqs != previous_seqs {
                    ensure!(
                        span(seq) == span(first),
                        "sequences {first} and {seq} share token {index} but have diverged"
                    );
                }
            }
            previous_seqs = seqs;
        }
        Ok(())
    }

    fn check_input(&self, index: usize, limits: &Limits) -> Result<()> {
        match self.entries[index].input {
            Input::Token(token) => {
                let size = limits.vocab_size;
                ensure!(
                    usize::try_from(token).is_ok_and(|id| id < size),
                    "token {index} has id {token}; the vocabulary has {size}"
                );
            }
            Input::Embedding(start) => {
                let whole = self.embeddings.len().saturating_sub(start) >= limits.width;
                ensure!(whole, "the embedding of token {index} is shorter than the model's width, {}", limits.width);
            }
        }
        Ok(())
    }
}
