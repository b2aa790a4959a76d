//! The ranked merges of a vocabulary that merges characters rather than bytes.
//!
//! These list every way to split each token: half a million merges in Gemma 4. `tokenizers` takes
//! longer to index them than llama.cpp takes to load, so here they are looked up as they are listed.

use hearth_base::Result;

use crate::vocab::merger::Merger;
use crate::vocab::table::{Index, Strings};

pub(super) struct Ranks {
    /// `left right`, best first.
    listed: Strings,
    index: Index,
}

impl Ranks {
    pub fn new(listed: Strings) -> Result<Self> {
        let mut index = Index::with_room_for(&listed)?;
        for rank in 0..listed.len() {
            index.insert(&listed, rank);
        }
        Ok(Self { listed, index })
    }

    /// Merges `word`, and gives `emit` each symbol that is left.
    pub fn apply(&self, word: &[u8], emit: impl FnMut(&[u8]) -> Result<()>) -> Result<()> {
        let mut merger = Merger::default();
        let mut merge = Vec::new();
        merger.merge(word, |pair, left_len| {
            merge.clear();
            merge.extend_from_slice(pair);
            merge.insert(left_len, b' ');
            self.index.find(&self.listed, &merge).map(|rank| -i64::from(rank))
        })?;
        merger.symbols(word).try_for_each(emit)
    }
}
