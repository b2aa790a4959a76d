//! The ranked merges of a BPE vocabulary, applied by `tokenizers`.

use std::sync::OnceLock;

use ahash::{AHashMap, AHashSet};
use hearth_base::{Result, err};
use tokenizers::Model;
use tokenizers::models::bpe::BPE;

use crate::vocab::Token;
use crate::vocab::table::{Strings, TokenTable};

pub(super) struct Merges {
    /// `left right`, best first.
    listed: Strings,
    /// Built on first use: a load that only measures or inspects the model never pays for it.
    model: OnceLock<tokenizers::Result<BPE>>,
}

impl Merges {
    pub fn new(listed: Strings) -> Self {
        Self { listed, model: OnceLock::new() }
    }

    /// Appends the tokens of `word`, each of whose characters must be a token.
    pub fn apply(&self, table: &TokenTable, word: &str, out: &mut Vec<Token>) -> Result<()> {
        let failed = |cause: &tokenizers::Error| err!("cannot apply BPE merges: {cause}");
        let model = self.model.get_or_init(|| self.build(table)).as_ref().map_err(failed)?;
        let tokens = model.tokenize(word).map_err(|cause| failed(&cause))?;
        out.try_reserve(tokens.len())?;
        out.extend(tokens.iter().map(|token| token.id as Token));
        Ok(())
    }

    fn build(&self, table: &TokenTable) -> tokenizers::Result<BPE> {
        let mut vocab = AHashMap::new();
        vocab.try_reserve(table.len())?;
        for (text, id) in table.texts.iter().zip(0..) {
            if let Ok(text) = str::from_utf8(text) {
                vocab.insert(text.to_owned(), id);
            }
        }
        // The crate's word cache is thread-local and outlives the model, so it stays off.
        BPE::builder().vocab_and_merges(vocab, self.usable(table)?).cache_capacity(0).build()
    }

    /// The merges as `tokenizers` needs them. It refuses a merge that leaves the vocabulary (as in
    /// a file whose token list was cut), and would give a repeated one its last rank, not its first.
    fn usable(&self, table: &TokenTable) -> tokenizers::Result<Vec<(String, String)>> {
        let mut usable = Vec::new();
        usable.try_reserve(self.listed.len())?;
        let mut seen = AHashSet::new();
        seen.try_reserve(self.listed.len())?;
        let mut joined = Vec::new();
        for (left, right) in self.listed.iter().filter_map(halves) {
            joined.clear();
            joined.extend_from_slice(left.as_bytes());
            joined.extend_from_slice(right.as_bytes());
            if let Some(left_id) = table.find(left.as_bytes())
                && let Some(right_id) = table.find(right.as_bytes())
                && table.find(&joined).is_some()
                && seen.insert((left_id, right_id))
            {
                usable.push((left.to_owned(), right.to_owned()));
            }
        }
        Ok(usable)
    }
}

/// Splits a merge at its separator. The left half may itself be a space.
fn halves(merge: &[u8]) -> Option<(&str, &str)> {
    let space = 1 + merge.get(1..)?.iter().position(|&byte| byte == b' ')?;
    let merge = str::from_utf8(merge).ok()?;
    Some((&merge[..space], &merge[space + 1..]))
}
