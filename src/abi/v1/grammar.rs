//! Upstream's inner functions for grammars, as far as node-llama-cpp uses them: to check a grammar, and a text against it.

use std::ffi::c_char;
use std::ptr::{null, null_mut};

use hearth_base::ensure;
use hearth_capi::cxx::{CxxString, CxxVector};
use hearth_capi::types::llama_token;
use hearth_capi::vocab::llama_vocab;
use hearth_capi::{args, export_returning_object, guard};
use hearth_text::grammar::Recognizer;

type Stack = CxxVector<usize>;

/// A text's progress through a grammar.
pub struct llama_grammar {
    recognizer: Recognizer,
    /// The caller keeps a reference to this. It is empty once the text has failed, and otherwise views `stack`.
    stacks: CxxVector<Stack>,
    /// Empty where the text may end.
    stack: [Stack; 1],
}

impl llama_grammar {
    fn update_stacks(&mut self) {
        self.stack = [Stack::view_of(if self.recognizer.is_complete() { &[] } else { &[0] })];
        self.stacks = CxxVector::view_of(if self.recognizer.has_failed() { &[] } else { &self.stack });
    }
}

/// Compiles a grammar, or returns NULL.
/// Unlike upstream, it takes no vocabulary and no lazy grammar.
#[unsafe(export_name = "_Z23llama_grammar_init_implPK11llama_vocabPKcS3_bPS3_mPKim")]
pub unsafe extern "C" fn llama_grammar_init_impl(
    vocab: *const llama_vocab,
    text: *const c_char,
    root: *const c_char,
    lazy: bool,
    _patterns: *const *const c_char,
    _pattern_count: usize,
    _tokens: *const llama_token,
    _token_count: usize,
) -> *mut llama_grammar {
    // SAFETY: the caller's contract, and the box is fresh.
    guard("llama_grammar_init_impl", null_mut(), || unsafe {
        ensure!(vocab.is_null() && !lazy, "Hearth does not support tokens here; use llama_sampler_init_grammar");
        let recognizer = Recognizer::new(args::c_str(text, "text")?.to_bytes(), args::c_str(root, "root")?.to_bytes())?;
        let (stacks, stack) = (CxxVector::view_of(&[]), [Stack::EMPTY]);
        let grammar = Box::into_raw(Box::new(llama_grammar { recognizer, stacks, stack }));
        (*grammar).update_stacks();
        Ok(grammar)
    })
}

/// Frees a grammar. NULL is ignored.
#[unsafe(export_name = "_Z23llama_grammar_free_implP13llama_grammar")]
pub unsafe extern "C" fn llama_grammar_free_impl(grammar: *mut llama_grammar) {
    if !grammar.is_null() {
        // SAFETY: the handle comes from `Box::into_raw`.
        drop(unsafe { Box::from_raw(grammar) });
    }
}

/// Appends a character to the text.
#[unsafe(export_name = "_Z20llama_grammar_acceptP13llama_grammarj")]
pub unsafe extern "C" fn llama_grammar_accept(grammar: *mut llama_grammar, code: u32) {
    guard("llama_grammar_accept", (), || {
        // SAFETY: the caller's contract.
        let grammar = unsafe { args::mutable(grammar, "grammar") }?;
        let result = grammar.recognizer.accept(code);
        grammar.update_stacks();
        result
    })
}

/// The ways in which the text can go on.
/// Unlike upstream, it tells only whether there is one, and whether the text is complete.
#[unsafe(export_name = "_Z24llama_grammar_get_stacksP13llama_grammar")]
pub unsafe extern "C" fn llama_grammar_get_stacks(grammar: *mut llama_grammar) -> *const CxxVector<Stack> {
    // SAFETY: the caller's contract.
    guard("llama_grammar_get_stacks", null(), || Ok(&raw const unsafe { args::reference(grammar, "grammar") }?.stacks))
}

/// The code points of a text. What is not UTF-8 becomes U+FFFD.
unsafe extern "C" fn unicode_cpts_from_utf8(codes: *mut CxxVector<u32>, text: *const CxxString) -> *mut CxxVector<u32> {
    // SAFETY: the caller's contract; `codes` is the storage that C++ provides for the result.
    unsafe {
        codes.write(guard("unicode_cpts_from_utf8", CxxVector::EMPTY, || {
            let text = String::from_utf8_lossy(args::reference(text, "text")?.bytes()?);
            CxxVector::copy_of(&Vec::from_iter(text.chars().map(u32::from)))
        }));
    }
    codes
}

export_returning_object! {
    "_Z22unicode_cpts_from_utf8RKNSt7__cxx1112basic_stringIcSt11char_traitsIcESaIcEEE" =>
        fn unicode_cpts_from_utf8(text: *const CxxString) -> CxxVector<u32>
}
