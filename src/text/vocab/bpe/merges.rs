//! The ranked merges of a byte-level BPE vocabulary, applied by `tokenizers`.

use std::sync::OnceLock;

use ahash::AHashMap;
use hearth_base::sys::ensure_room;
use hearth_base::sys::process::try_once;
use hearth_base::{Result, err};
use tokenizers::Model;
use tokenizers::models::bpe::BPE;

use crate::vocab::Token;
use crate::vocab::table::{Index, Strings, TokenTable};

/// The crate aborts when memory runs out, so room is checked first: for each token or merge that it indexes, besides
/// their texts, and for each byte of a word.
const ENTRY_BYTES: usize = 192;
const WORD_BYTE_BYTES: usize = 192;

pub(super) struct Merges {
    /// `left right`, best first.
    listed: Strings,
    /// Built on first use: a load that only measures or inspects the model never pays for it.
    model: OnceLock<BPE>,
}

impl Merges {
    pub fn new(listed: Strings) -> Self {
        Self { listed, model: OnceLock::new() }
    }

    /// Appends the tokens of `word`, each of whose characters must be a token.
    pub fn apply(&self, table: &TokenTable, word: &str, out: &mut Vec<Token>) -> Result<()> {
        let failed = |cause: tokenizers::Error| err!("cannot apply BPE merges: {cause}");
        let model = try_once(&self.model, || {
            let entries = table.texts.iter().chain(self.listed.iter());
            ensure_room(entries.map(|text| ENTRY_BYTES + 3 * text.len()).sum())?;
            self.build(table).map_err(failed)
        })?;
        ensure_room(WORD_BYTE_BYTES * word.len())?;
        let tokens = model.tokenize(word).map_err(failed)?;
        out.try_reserve(tokens.len())?;
        out.extend(tokens.iter().map(|token| token.id as Token));
        Ok(())
    }

    /// `tokenizers` refuses a merge that leaves the vocabulary, as in a file whose token list was cut.
    /// Looking for those is slow, so it is done only after a refusal.
    fn build(&self, table: &TokenTable) -> tokenizers::Result<BPE> {
        // The crate panics, rather than refusing, on a merge that is longer than every token it has.
        let texts = table.texts.iter();
        let longest =
            texts.fold(0, |len, text| if text.len() > len && str::from_utf8(text).is_ok() { text.len() } else { len });
        let is_token = |text: &str| table.find(text.as_bytes()).is_some();
        self.build_with(table, |left, right| left.len() + right.len() <= longest).or_else(|_| {
            self.build_with(table, |left, right| is_token(left) && is_token(right) && is_token(&[left, right].concat()))
        })
    }

    fn build_with(&self, table: &TokenTable, keep: impl Fn(&str, &str) -> bool) -> tokenizers::Result<BPE> {
        let mut vocab = AHashMap::new();
        vocab.try_reserve(table.len())?;
        for (text, id) in table.texts.iter().zip(0..) {
            if let Ok(text) = str::from_utf8(text) {
                vocab.insert(text.to_owned(), id);
            }
        }
        let mut merges = Vec::new();
        merges.try_reserve_exact(self.listed.len())?;
        // The crate would give a repeated merge its last rank, not its first.
        let mut seen = Index::with_room_for(&self.listed)?;
        let distinct = (0..self.listed.len()).filter(|&rank| seen.insert(&self.listed, rank));
        let pairs = distinct.filter_map(|rank| halves(self.listed.at(rank))).filter(|(left, right)| keep(left, right));
        merges.extend(pairs.map(|(left, right)| (left.to_owned(), right.to_owned())));
        // Its word cache is thread-local and outlives the model, so that stays off.
        BPE::builder().vocab_and_merges(vocab, merges).cache_capacity(0).build()
    }
}

/// Splits a merge at its separator. The left half may itself be a space.
fn halves(merge: &[u8]) -> Option<(&str, &str)> {
    let space = 1 + merge.get(1..)?.iter().position(|&byte| byte == b' ')?;
    let merge = str::from_utf8(merge).ok()?;
    Some((&merge[..space], &merge[space + 1..]))
}
