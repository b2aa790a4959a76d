//! Cuts special tokens out of a text before the tokenizer sees it.

use std::cmp::Reverse;

use hearth_base::Result;
use hearth_base::sys::try_filled;

use super::table::TokenTable;
use super::trie::Trie;
use super::unicode::is_c_space;
use super::{Attr, Token, buffer};

/// A part of the input.
pub(super) enum Fragment<'a> {
    /// Never empty.
    Text(&'a [u8]),
    Special(Token),
}

/// Finds the control, unknown and user-defined tokens of one vocabulary.
pub(super) struct Partitioner {
    specials: Trie,
}

/// A special token with the bytes that it takes, stripped whitespace included.
struct Claim {
    start: usize,
    end: usize,
    token: Token,
}

impl Partitioner {
    pub fn new(table: &TokenTable) -> Result<Self> {
        let specials = table.ids().filter(|&token| table.attr(token).intersects(Attr::SPECIAL));
        let specials = Trie::new(specials.map(|token| (table.text(token), token)))?;
        Ok(Self { specials })
    }

    /// Splits `text`. Of two overlapping tokens the longer wins, even if it starts later.
    pub fn split<'a>(&self, table: &TokenTable, text: &'a [u8], parse_special: bool) -> Result<Vec<Fragment<'a>>> {
        let claims = self.claims(table, text, parse_special)?;
        let mut fragments = buffer::with_capacity(2 * claims.len() + 1)?;
        let mut at = 0;
        for claim in claims {
            if at < claim.start {
                fragments.push(Fragment::Text(&text[at..claim.start]));
            }
            fragments.push(Fragment::Special(claim.token));
            at = claim.end;
        }
        if at < text.len() {
            fragments.push(Fragment::Text(&text[at..]));
        }
        Ok(fragments)
    }

    /// The winning occurrences, in text order.
    fn claims(&self, table: &TokenTable, text: &[u8], parse_special: bool) -> Result<Vec<Claim>> {
        let mut found = Vec::new();
        for start in 0..text.len() {
            for (len, token) in self.specials.prefixes(&text[start..]) {
                if parse_special || !table.attr(token).intersects(Attr::HIDDEN) {
                    buffer::push(&mut found, (Reverse(len as u32), token, start as u32))?;
                }
            }
        }
        let mut claims = Vec::new();
        if found.is_empty() {
            return Ok(claims);
        }
        found.sort_unstable();

        let mut taken = try_filled(text.len(), false)?;
        for (Reverse(len), token, start) in found {
            let (mut start, mut end) = (start as usize, (start + len) as usize);
            // Earlier claims are at least as long, so none fits strictly inside this one.
            if taken[start] || taken[end - 1] {
                continue;
            }
            let attr = table.attr(token);
            let free_space = |&at: &usize| !taken[at] && is_c_space(text[at]);
            if attr.intersects(Attr::LSTRIP) {
                start -= (0..start).rev().take_while(free_space).count();
            }
            if attr.intersects(Attr::RSTRIP) {
                end += (end..text.len()).take_while(free_space).count();
            }
            taken[start..end].fill(true);
            buffer::push(&mut claims, Claim { start, end, token })?;
        }
        claims.sort_unstable_by_key(|claim| claim.start);
        Ok(claims)
    }
}
