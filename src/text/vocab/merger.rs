//! The loop at the heart of BPE: join the best pair of neighbours until no pair joins.

use std::cmp::Reverse;
use std::collections::BinaryHeap;

use hearth_base::Result;

use super::unicode::announced_len;

/// The symbol that starts at a byte offset.
#[derive(Clone, Copy, Default)]
struct Symbol {
    /// Zero where no symbol starts.
    len: usize,
    previous: usize,
}

/// Two neighbours that may join. The greatest is merged first.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct Pair {
    priority: i64,
    start: Reverse<usize>,
    len: usize,
}

/// Scratch space that is reused from word to word.
#[derive(Default)]
pub(super) struct Merger {
    symbols: Vec<Symbol>,
    queue: BinaryHeap<Pair>,
}

impl Merger {
    /// Merges the characters of `word`. `priority` sees a pair's text and the length of its left half,
    /// and says whether it joins. The highest goes first, and of equals the leftmost.
    pub fn merge(&mut self, word: &[u8], mut priority: impl FnMut(&[u8], usize) -> Option<i64>) -> Result<()> {
        self.symbols.clear();
        self.symbols.try_reserve(word.len())?;
        self.symbols.resize(word.len(), Symbol::default());
        let (mut previous, mut at) = (0, 0);
        while at < word.len() {
            let len = announced_len(&word[at..]);
            self.symbols[at] = Symbol { len, previous };
            if at > 0 {
                self.offer(word, previous, &mut priority)?;
            }
            (previous, at) = (at, at + len);
        }

        while let Some(Pair { start: Reverse(start), len, .. }) = self.queue.pop() {
            // A pair is stale once either half has merged with something else.
            if self.pair_len(start) != Some(len) {
                continue;
            }
            let right = start + self.symbols[start].len;
            self.symbols[right].len = 0;
            self.symbols[start].len = len;
            if let Some(next) = self.symbols.get_mut(start + len) {
                next.previous = start;
            }
            if start > 0 {
                self.offer(word, self.symbols[start].previous, &mut priority)?;
            }
            self.offer(word, start, &mut priority)?;
        }
        Ok(())
    }

    /// The joint length of the symbol at `start` and the next one.
    fn pair_len(&self, start: usize) -> Option<usize> {
        let left = self.symbols[start].len;
        let right = self.symbols.get(start + left)?.len;
        (left > 0).then_some(left + right)
    }

    fn offer(
        &mut self,
        word: &[u8],
        start: usize,
        priority: &mut impl FnMut(&[u8], usize) -> Option<i64>,
    ) -> Result<()> {
        if let Some(len) = self.pair_len(start)
            && let Some(priority) = priority(&word[start..start + len], self.symbols[start].len)
        {
            self.queue.try_reserve(1)?;
            self.queue.push(Pair { priority, start: Reverse(start), len });
        }
        Ok(())
    }

    /// What is left of `word` after [`merge`](Self::merge).
    pub fn symbols<'a>(&self, word: &'a [u8]) -> impl Iterator<Item = &'a [u8]> {
        let mut at = 0;
        std::iter::from_fn(move || {
            let start = at;
            at += self.symbols.get(start)?.len;
            Some(&word[start..at])
        })
    }
}
