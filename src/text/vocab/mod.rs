//! Text to tokens and back, with llama.cpp's ids for every vocabulary that we load.

mod attr;
mod bpe;
pub(crate) mod buffer;
mod charsmap;
mod load;
mod merger;
mod partition;
mod piece_tree;
mod pieces;
mod roles;
mod spm;
mod table;
mod trie;
pub(crate) mod unicode;
mod unigram;
mod wordpiece;

use std::ffi::CStr;
use std::sync::OnceLock;

use hearth_base::sys::process::try_once;
use hearth_base::{Result, ensure, err, warn};

pub use self::attr::Attr;
pub use self::bpe::families::names as pre_tokenizer_names;
use self::partition::{Fragment, Partitioner};
use self::piece_tree::PieceTree;
use self::roles::Roles;
use self::table::{Strings, TokenTable};

/// A token id. Signed, because callers of the C API use -1 for "none".
pub type Token = i32;

/// The longest token, and the longest side of a normalization rule. Tokenizing may look this far from every byte.
const MAX_TOKEN_BYTES: usize = 4096;

/// The tokenizer model, numbered as `llama_vocab_type`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum VocabKind {
    /// Ids only: the model comes with no text.
    None = 0,
    /// SentencePiece's BPE.
    Spm = 1,
    /// BPE with ranked merges.
    Bpe = 2,
    WordPiece = 3,
    Unigram = 4,
    /// The stand-in of generated test models: text is hashed, and an id reads as hexadecimal.
    Test = 7,
}

enum Encoder {
    None,
    Spm(spm::Spm),
    Bpe(bpe::Bpe),
    WordPiece(wordpiece::WordPiece),
    Unigram(unigram::Unigram),
    Test,
}

impl Encoder {
    /// Appends the tokens of a `text` that holds no special token.
    fn encode(&self, table: &TokenTable, text: &[u8], starts_input: bool, out: &mut Vec<Token>) -> Result<()> {
        match self {
            Self::None => Ok(()),
            Self::Spm(spm) => spm.encode(table, text, out),
            Self::Bpe(bpe) => bpe.encode(table, text, starts_input, out),
            Self::WordPiece(wordpiece) => wordpiece.encode(text, out),
            Self::Unigram(unigram) => unigram.encode(table, text, out),
            Self::Test => text.chunks(5).try_for_each(|chunk| {
                let hash = chunk.iter().fold(0, |hash, &byte| hash * 31 + usize::from(byte));
                buffer::push(out, (hash % table.len()) as Token)
            }),
        }
    }
}

/// Switches that the tokenizer model sets and the file may override.
#[derive(Clone, Copy, Default)]
struct Flags {
    add_bos: bool,
    add_eos: bool,
    add_sep: bool,
    space_prefix: bool,
    clean_spaces: bool,
    /// A BPE input starts with a space mark.
    mark_first_word: bool,
}

/// A model's vocabulary. It never changes once loaded, so any number of threads may share it.
pub struct Vocab {
    kind: VocabKind,
    /// The table's length, except that [`VocabKind::None`] has ids and an empty table.
    len: usize,
    table: TokenTable,
    pieces: Strings,
    piece_tree: OnceLock<PieceTree>,
    encoder: Encoder,
    partitioner: Partitioner,
    flags: Flags,
    roles: Roles,
    newline: Option<Token>,
    /// Sorted.
    endings: Vec<Token>,
    suppressed: Vec<Token>,
}

/// A token that the text calls for and that the file may not have named.
fn required(token: Option<Token>, role: &str) -> Result<Token> {
    token.ok_or_else(|| err!("the vocabulary needs its {role} token here, but names none"))
}

macro_rules! role_getters {
    ($($(#[$doc:meta])* $role:ident,)+) => {
        $($(#[$doc])* pub fn $role(&self) -> Option<Token> {
            self.roles.$role
        })+
    };
}

impl Vocab {
    pub fn kind(&self) -> VocabKind {
        self.kind
    }

    pub fn len(&self) -> usize {
        self.len
    }

    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// Splits any bytes into tokens.
    ///
    /// `add_special` adds the BOS, EOS or separator that the model expects. `parse_special` reads
    /// the text of a control token as that token; added tokens are recognised either way.
    pub fn tokenize(&self, text: &[u8], add_special: bool, parse_special: bool) -> Result<Vec<Token>> {
        ensure!(self.kind != VocabKind::None, "the model has no vocabulary to tokenize with");
        ensure!(i32::try_from(text.len()).is_ok(), "cannot tokenize {} bytes at once", text.len());
        let (opening, closing) = if add_special { self.frame()? } else { (None, None) };

        let mut tokens = Vec::from_iter(opening);
        for (index, fragment) in self.partitioner.split(&self.table, text, parse_special)?.into_iter().enumerate() {
            match fragment {
                Fragment::Text(text) => self.encoder.encode(&self.table, text, index == 0, &mut tokens)?,
                Fragment::Special(token) => buffer::push(&mut tokens, token)?,
            }
        }
        if opening.is_some() && tokens.get(1).copied() == opening {
            warn!("the prompt starts with two BOS tokens: its own, and the one that the model adds");
        }
        buffer::append(&mut tokens, closing.as_slice())?;
        Ok(tokens)
    }

    /// The tokens that `add_special` puts before and after a text.
    fn frame(&self) -> Result<(Option<Token>, Option<Token>)> {
        let wanted = |wanted: bool, token, role| wanted.then(|| required(token, role)).transpose();
        Ok(match self.kind {
            VocabKind::None | VocabKind::Test => (None, None),
            VocabKind::WordPiece => (wanted(true, self.bos(), "CLS")?, wanted(true, self.sep(), "SEP")?),
            _ => (wanted(self.add_bos(), self.bos(), "BOS")?, wanted(self.add_eos(), self.eos(), "EOS")?),
        })
    }

    /// Reads one property of a token: `None` outside the vocabulary, `blank` for an id with no text.
    fn property<T>(&self, token: Token, blank: T, read: impl FnOnce(usize) -> T) -> Option<T> {
        let index = usize::try_from(token).ok().filter(|&index| index < self.len)?;
        Some(if index < self.table.len() { read(index) } else { blank })
    }

    /// The bytes that `token` stands for, control tokens included. They may be part of a character.
    pub fn piece(&self, token: Token) -> Option<&[u8]> {
        self.property(token, &[][..], |index| self.pieces.at(index))
    }

    /// [`piece`](Self::piece) without up to `lstrip` leading spaces. A control or unknown token is
    /// empty unless `special` is set.
    pub fn token_to_piece(&self, token: Token, lstrip: usize, special: bool) -> Result<&[u8]> {
        let piece = self.piece(token).ok_or_else(|| self.out_of_range(token))?;
        if !special && self.has(token, Attr::HIDDEN) {
            return Ok(&[]);
        }
        Ok(&piece[piece.iter().take(lstrip).take_while(|&&byte| byte == b' ').count()..])
    }

    /// The pieces as a prefix tree, built when a grammar first needs it.
    pub(crate) fn piece_tree(&self) -> Result<&PieceTree> {
        try_once(&self.piece_tree, || PieceTree::of(self))
    }

    /// The error for an id that is not a token.
    pub fn out_of_range(&self, token: Token) -> hearth_base::Error {
        err!("token {token} is outside the vocabulary of {}", self.len)
    }

    /// The text of `tokens`. `remove_special` drops the BOS and EOS that tokenizing adds, and
    /// `unparse_special` renders control tokens.
    pub fn detokenize(&self, tokens: &[Token], remove_special: bool, unparse_special: bool) -> Result<Vec<u8>> {
        let mut text = self.join_pieces(tokens, remove_special, unparse_special)?;
        self.clean_spaces(&mut text);
        Ok(text)
    }

    /// The first half of [`detokenize`](Self::detokenize). Its length is the buffer size that the C API asks for.
    pub fn join_pieces(&self, mut tokens: &[Token], remove_special: bool, unparse_special: bool) -> Result<Vec<u8>> {
        let mut strip_first = self.flags.space_prefix;
        if remove_special && self.add_bos() && tokens.first().is_some_and(|&first| Some(first) == self.bos()) {
            tokens = &tokens[1..];
            strip_first = false;
        }
        if remove_special && self.add_eos() && tokens.last().is_some_and(|&last| Some(last) == self.eos()) {
            tokens = &tokens[..tokens.len() - 1];
        }
        let mut strip_first_shown = self.flags.mark_first_word;
        let mut text = Vec::new();
        let most = tokens.iter().filter_map(|&token| self.piece(token)).map(<[u8]>::len).sum();
        buffer::ensure_returnable(most)?;
        for &token in tokens {
            let lstrip = usize::from(std::mem::take(&mut strip_first) || strip_first_shown);
            buffer::append(&mut text, self.token_to_piece(token, lstrip, unparse_special)?)?;
            strip_first_shown &= !unparse_special && self.has(token, Attr::HIDDEN);
        }
        Ok(text)
    }

    /// The second half: closes up `word ,` and the like, if this vocabulary asks for that.
    pub fn clean_spaces(&self, text: &mut Vec<u8>) {
        if self.flags.clean_spaces {
            pieces::clean_spaces(text);
        }
    }

    /// The token as the file spells it.
    pub fn text(&self, token: Token) -> Option<&CStr> {
        self.property(token, c"", |index| self.table.texts.c_str(index))
    }

    pub fn score(&self, token: Token) -> Option<f32> {
        self.property(token, 0.0, |index| self.table.scores[index])
    }

    pub fn attr(&self, token: Token) -> Option<Attr> {
        self.property(token, Attr::UNDEFINED, |index| self.table.attrs[index])
    }

    fn has(&self, token: Token, any_of: Attr) -> bool {
        self.attr(token).is_some_and(|attr| attr.intersects(any_of))
    }

    pub fn is_control(&self, token: Token) -> bool {
        self.has(token, Attr::CONTROL)
    }

    /// Whether `token` ends generation.
    pub fn is_eog(&self, token: Token) -> bool {
        self.endings.binary_search(&token).is_ok()
    }

    /// Every token that ends generation, in order.
    pub fn eog_tokens(&self) -> &[Token] {
        &self.endings
    }

    /// Tokens that the model's authors say should never be sampled.
    pub fn suppress_tokens(&self) -> &[Token] {
        &self.suppressed
    }

    pub fn add_bos(&self) -> bool {
        self.flags.add_bos
    }

    pub fn add_eos(&self) -> bool {
        self.flags.add_eos
    }

    pub fn add_sep(&self) -> bool {
        self.flags.add_sep
    }

    /// The newline token.
    pub fn nl(&self) -> Option<Token> {
        self.newline
    }

    role_getters! {
        /// Beginning of sequence; CLS in BERT.
        bos,
        /// End of sequence.
        eos,
        /// End of turn.
        eot,
        /// Between two sentences.
        sep,
        /// Padding.
        pad,
        /// The masked token of BERT-style training.
        mask,
        /// Fill in the middle: before the prefix.
        fim_pre,
        /// Fill in the middle: before the suffix.
        fim_suf,
        /// Fill in the middle: before the part to generate.
        fim_mid,
        /// Fill in the middle: padding.
        fim_pad,
        /// Fill in the middle: before the repository's name.
        fim_rep,
        /// Fill in the middle: between files.
        fim_sep,
    }
}

#[cfg(test)]
mod tests;
