//! The vocabulary: its tokens, tokenizing and detokenizing.

use std::ffi::c_char;
use std::ptr::null;
use std::sync::Arc;

use hearth_base::{Result, err};
use hearth_text::Vocab;

use crate::enums::{self, LLAMA_TOKEN_ATTR_UNDEFINED, LLAMA_VOCAB_TYPE_NONE, llama_token_attr};
use crate::types::{LLAMA_TOKEN_NULL, llama_token};
use crate::{args, guard};

/// A model's vocabulary. It lives as long as the model, and any number of threads may use it.
pub struct llama_vocab {
    pub inner: Arc<Vocab>,
}

impl llama_vocab {
    pub fn new(inner: Arc<Vocab>) -> Self {
        Self { inner }
    }
}

/// The failure value where every other negative number is minus a buffer size.
const FAILED: i32 = i32::MIN;

/// Runs the export `function` on the vocabulary behind a handle.
pub unsafe fn with_vocab<T>(
    function: &str,
    vocab: *const llama_vocab,
    failure: T,
    body: impl FnOnce(&Vocab) -> Result<T>,
) -> T {
    // SAFETY: the caller's contract.
    guard(function, failure, || body(&unsafe { args::reference(vocab, "vocab") }?.inner))
}

/// Runs an export that reads one property of a token.
unsafe fn property<T>(
    function: &str,
    vocab: *const llama_vocab,
    token: llama_token,
    failure: T,
    read: impl FnOnce(&Vocab) -> Option<T>,
) -> T {
    // SAFETY: the caller's contract.
    unsafe { with_vocab(function, vocab, failure, |vocab| read(vocab).ok_or_else(|| vocab.out_of_range(token))) }
}

/// Runs an export that names the token of a role.
unsafe fn role(function: &str, vocab: *const llama_vocab, token: fn(&Vocab) -> Option<llama_token>) -> llama_token {
    // SAFETY: the caller's contract.
    unsafe { with_vocab(function, vocab, LLAMA_TOKEN_NULL, |vocab| Ok(token(vocab).unwrap_or(LLAMA_TOKEN_NULL))) }
}

/// Copies `values` and returns their number; if they do not fit, writes nothing and returns minus that.
unsafe fn deliver<T: Copy>(values: &[T], buffer: *mut T, capacity: i32, name: &str) -> Result<i32> {
    let len = i32::try_from(values.len()).map_err(|_| err!("the result has more than 2^31 elements"))?;
    if len > capacity {
        return Ok(-len);
    }
    // SAFETY: the buffer holds `capacity` elements, and no more than that are taken.
    unsafe { args::slice_mut(buffer, values.len(), name) }?.copy_from_slice(values);
    Ok(len)
}

/// The kind of tokenizer.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn llama_vocab_type(vocab: *const llama_vocab) -> enums::llama_vocab_type {
    // SAFETY: the caller's contract.
    unsafe { with_vocab("llama_vocab_type", vocab, LLAMA_VOCAB_TYPE_NONE, |vocab| Ok(vocab.kind() as i32)) }
}

/// The number of tokens.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn llama_vocab_n_tokens(vocab: *const llama_vocab) -> i32 {
    // SAFETY: the caller's contract.
    unsafe { with_vocab("llama_vocab_n_tokens", vocab, 0, |vocab| Ok(vocab.len() as i32)) }
}

/// A token as the model file spells it. Unlike upstream, an id outside the vocabulary gives NULL.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn llama_vocab_get_text(vocab: *const llama_vocab, token: llama_token) -> *const c_char {
    // SAFETY: the caller's contract.
    unsafe { property("llama_vocab_get_text", vocab, token, null(), |vocab| Some(vocab.text(token)?.as_ptr())) }
}

/// A token's score. Unlike upstream, an id outside the vocabulary gives 0.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn llama_vocab_get_score(vocab: *const llama_vocab, token: llama_token) -> f32 {
    // SAFETY: the caller's contract.
    unsafe { property("llama_vocab_get_score", vocab, token, 0.0, |vocab| vocab.score(token)) }
}

/// A token's attributes. Unlike upstream, an id outside the vocabulary gives `LLAMA_TOKEN_ATTR_UNDEFINED`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn llama_vocab_get_attr(vocab: *const llama_vocab, token: llama_token) -> llama_token_attr {
    // SAFETY: the caller's contract.
    unsafe {
        property("llama_vocab_get_attr", vocab, token, LLAMA_TOKEN_ATTR_UNDEFINED, |vocab| {
            Some(vocab.attr(token)?.bits())
        })
    }
}

/// Whether a token ends generation, as EOS and EOT do.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn llama_vocab_is_eog(vocab: *const llama_vocab, token: llama_token) -> bool {
    // SAFETY: the caller's contract.
    unsafe { with_vocab("llama_vocab_is_eog", vocab, false, |vocab| Ok(vocab.is_eog(token))) }
}

/// Whether a token is a control token rather than text.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn llama_vocab_is_control(vocab: *const llama_vocab, token: llama_token) -> bool {
    // SAFETY: the caller's contract.
    unsafe { with_vocab("llama_vocab_is_control", vocab, false, |vocab| Ok(vocab.is_control(token))) }
}

/// The beginning-of-sequence token. This and the other roles give `LLAMA_TOKEN_NULL` if the model has none.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn llama_vocab_bos(vocab: *const llama_vocab) -> llama_token {
    // SAFETY: the caller's contract.
    unsafe { role("llama_vocab_bos", vocab, Vocab::bos) }
}

/// The end-of-sequence token.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn llama_vocab_eos(vocab: *const llama_vocab) -> llama_token {
    // SAFETY: the caller's contract.
    unsafe { role("llama_vocab_eos", vocab, Vocab::eos) }
}

/// The end-of-turn token. Unlike upstream, where the file names none and several spellings fit, the
/// most specific one is chosen rather than an arbitrary one.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn llama_vocab_eot(vocab: *const llama_vocab) -> llama_token {
    // SAFETY: the caller's contract.
    unsafe { role("llama_vocab_eot", vocab, Vocab::eot) }
}

/// The sentence separator.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn llama_vocab_sep(vocab: *const llama_vocab) -> llama_token {
    // SAFETY: the caller's contract.
    unsafe { role("llama_vocab_sep", vocab, Vocab::sep) }
}

/// The newline token.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn llama_vocab_nl(vocab: *const llama_vocab) -> llama_token {
    // SAFETY: the caller's contract.
    unsafe { role("llama_vocab_nl", vocab, Vocab::nl) }
}

/// The padding token.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn llama_vocab_pad(vocab: *const llama_vocab) -> llama_token {
    // SAFETY: the caller's contract.
    unsafe { role("llama_vocab_pad", vocab, Vocab::pad) }
}

/// The mask token.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn llama_vocab_mask(vocab: *const llama_vocab) -> llama_token {
    // SAFETY: the caller's contract.
    unsafe { role("llama_vocab_mask", vocab, Vocab::mask) }
}

/// Fill in the middle: the token before the prefix.
/// Unlike upstream, it chooses among several spellings as `llama_vocab_eot` does.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn llama_vocab_fim_pre(vocab: *const llama_vocab) -> llama_token {
    // SAFETY: the caller's contract.
    unsafe { role("llama_vocab_fim_pre", vocab, Vocab::fim_pre) }
}

/// Fill in the middle: the token before the suffix.
/// Unlike upstream, it chooses among several spellings as `llama_vocab_eot` does.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn llama_vocab_fim_suf(vocab: *const llama_vocab) -> llama_token {
    // SAFETY: the caller's contract.
    unsafe { role("llama_vocab_fim_suf", vocab, Vocab::fim_suf) }
}

/// Fill in the middle: the token before the part to generate.
/// Unlike upstream, it chooses among several spellings as `llama_vocab_eot` does.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn llama_vocab_fim_mid(vocab: *const llama_vocab) -> llama_token {
    // SAFETY: the caller's contract.
    unsafe { role("llama_vocab_fim_mid", vocab, Vocab::fim_mid) }
}

/// Fill in the middle: the padding token.
/// Unlike upstream, it chooses among several spellings as `llama_vocab_eot` does.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn llama_vocab_fim_pad(vocab: *const llama_vocab) -> llama_token {
    // SAFETY: the caller's contract.
    unsafe { role("llama_vocab_fim_pad", vocab, Vocab::fim_pad) }
}

/// Fill in the middle: the token before the repository's name.
/// Unlike upstream, it chooses among several spellings as `llama_vocab_eot` does.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn llama_vocab_fim_rep(vocab: *const llama_vocab) -> llama_token {
    // SAFETY: the caller's contract.
    unsafe { role("llama_vocab_fim_rep", vocab, Vocab::fim_rep) }
}

/// Fill in the middle: the token between files.
/// Unlike upstream, it chooses among several spellings as `llama_vocab_eot` does.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn llama_vocab_fim_sep(vocab: *const llama_vocab) -> llama_token {
    // SAFETY: the caller's contract.
    unsafe { role("llama_vocab_fim_sep", vocab, Vocab::fim_sep) }
}

/// Whether the model expects BOS before a text.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn llama_vocab_get_add_bos(vocab: *const llama_vocab) -> bool {
    // SAFETY: the caller's contract.
    unsafe { with_vocab("llama_vocab_get_add_bos", vocab, false, |vocab| Ok(vocab.add_bos())) }
}

/// Whether the model expects EOS after a text.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn llama_vocab_get_add_eos(vocab: *const llama_vocab) -> bool {
    // SAFETY: the caller's contract.
    unsafe { with_vocab("llama_vocab_get_add_eos", vocab, false, |vocab| Ok(vocab.add_eos())) }
}

/// Whether the model expects a separator between two texts.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn llama_vocab_get_add_sep(vocab: *const llama_vocab) -> bool {
    // SAFETY: the caller's contract.
    unsafe { with_vocab("llama_vocab_get_add_sep", vocab, false, |vocab| Ok(vocab.add_sep())) }
}

/// Splits `text_len` bytes into tokens. `add_special` adds BOS and EOS if the model expects them, and
/// `parse_special` reads the text of a control token as that token.
///
/// Returns the number of tokens, minus that number if `n_tokens_max` is smaller, or `INT32_MIN` on failure.
/// Unlike upstream, WordPiece, and files that name no pre-tokenizer, follow the model's own tokenizer.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn llama_tokenize(
    vocab: *const llama_vocab,
    text: *const c_char,
    text_len: i32,
    tokens: *mut llama_token,
    n_tokens_max: i32,
    add_special: bool,
    parse_special: bool,
) -> i32 {
    // SAFETY: the caller's contract.
    unsafe {
        with_vocab("llama_tokenize", vocab, FAILED, |vocab| {
            let text = args::slice(text.cast(), args::count(text_len, "text_len")?, "text")?;
            deliver(&vocab.tokenize(text, add_special, parse_special)?, tokens, n_tokens_max, "tokens")
        })
    }
}

/// Writes the bytes of one token, with no NUL after them. They may be part of a character. `lstrip`
/// skips up to that many leading spaces, and `special` renders control tokens.
///
/// Returns the number of bytes, or minus that number if `length` is smaller.
/// Unlike upstream, an id outside the vocabulary gives `INT32_MIN`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn llama_token_to_piece(
    vocab: *const llama_vocab,
    token: llama_token,
    buf: *mut c_char,
    length: i32,
    lstrip: i32,
    special: bool,
) -> i32 {
    // SAFETY: the caller's contract.
    unsafe {
        with_vocab("llama_token_to_piece", vocab, FAILED, |vocab| {
            let piece = vocab.token_to_piece(token, lstrip.try_into().unwrap_or(0), special)?;
            deliver(piece, buf.cast(), length, "buf")
        })
    }
}

/// The inverse of `llama_tokenize`; writes no NUL. `remove_special` drops the BOS and EOS that it
/// adds, and `unparse_special` renders control tokens.
///
/// Returns the number of bytes, or minus the size needed if `text_len_max` is too small.
/// Unlike upstream, an id outside the vocabulary gives `INT32_MIN`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn llama_detokenize(
    vocab: *const llama_vocab,
    tokens: *const llama_token,
    n_tokens: i32,
    text: *mut c_char,
    text_len_max: i32,
    remove_special: bool,
    unparse_special: bool,
) -> i32 {
    // SAFETY: the caller's contract.
    unsafe {
        with_vocab("llama_detokenize", vocab, FAILED, |vocab| {
            let tokens = args::slice(tokens, args::count(n_tokens, "n_tokens")?, "tokens")?;
            let mut bytes = vocab.join_pieces(tokens, remove_special, unparse_special)?;
            // As in upstream, the size needed is that of the text before its spaces are cleaned.
            if usize::try_from(text_len_max).is_ok_and(|capacity| bytes.len() <= capacity) {
                vocab.clean_spaces(&mut bytes);
            }
            deliver(&bytes, text.cast(), text_len_max, "text")
        })
    }
}
