//! Which tokens play a special role, and which end generation.
//!
//! Many files leave these out or mislabel them, so well-known spellings fill the gaps.

use super::table::TokenTable;
use super::{Attr, Token};

/// The tokens with a role of their own. Every id is inside the vocabulary.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Roles {
    pub bos: Option<Token>,
    pub eos: Option<Token>,
    pub eot: Option<Token>,
    pub eom: Option<Token>,
    pub unk: Option<Token>,
    pub sep: Option<Token>,
    pub pad: Option<Token>,
    pub mask: Option<Token>,
    pub fim_pre: Option<Token>,
    pub fim_suf: Option<Token>,
    pub fim_mid: Option<Token>,
    pub fim_pad: Option<Token>,
    pub fim_rep: Option<Token>,
    pub fim_sep: Option<Token>,
}

/// Where to look for the token of one role.
pub(super) struct Slot<'a> {
    pub token: &'a mut Option<Token>,
    /// `NAME` in `tokenizer.ggml.NAME_token_id`; a later key overrides an earlier one.
    pub keys: &'static [&'static str],
    /// Tried in order when no key names the token.
    spellings: &'static [&'static str],
}

#[rustfmt::skip]
const END_OF_TURN: &[&str] = &[
    "<|eot_id|>", "<|im_end|>", "<|end|>", "<end_of_turn>", "<end_of_utterance>", "<EOT>", "_<EOT>",
    "[EOT]", "<|endoftext|>", "<|end_of_text|>", "<｜end▁of▁sentence｜>",
];
#[rustfmt::skip]
const FIM_PREFIX: &[&str] = &[
    "<|fim_prefix|>", "<fim-prefix>", "<fim_prefix>", "<｜fim▁begin｜>", "<PRE>", "▁<PRE>",
    "<|code_prefix|>", "<|prefix|>", "<|plamo:fim_prefix|>",
];
#[rustfmt::skip]
const FIM_SUFFIX: &[&str] = &[
    "<|fim_suffix|>", "<fim-suffix>", "<fim_suffix>", "<｜fim▁hole｜>", "<SUF>", "▁<SUF>",
    "<|code_suffix|>", "<|suffix|>", "<|plamo:fim_suffix|>",
];
#[rustfmt::skip]
const FIM_MIDDLE: &[&str] = &[
    "<|fim_middle|>", "<fim-middle>", "<fim_middle>", "<｜fim▁end｜>", "<MID>", "▁<MID>",
    "<|code_middle|>", "<|middle|>", "<|plamo:fim_middle|>",
];
const FIM_PADDING: &[&str] = &["<|fim_pad|>", "<fim-pad>", "<fim_pad>", "<PAD>", "[PAD]"];
const FIM_REPOSITORY: &[&str] = &["<|fim_repo|>", "<|repo_name|>", "<fim-repo>", "<REPO>", "<reponame>"];
const FIM_SEPARATOR: &[&str] = &["<|file_sep|>", "<|plamo:file_separator|>"];

/// Spellings that end generation, besides all of [`END_OF_TURN`].
#[rustfmt::skip]
const OTHER_ENDINGS: &[&str] = &[
    "</s>", "<eos>", "[EOS]", "<|eot|>", "<|eom_id|>", "<|return|>", "<|call|>", "<|calls|>",
    "<|flush|>", "<turn|>", "<|tool_response>", "[e~[", "<|ifm|im_end|>",
];

/// The structure of a Harmony (gpt-oss) reply, which callers must see in order to parse it.
const ALWAYS_RENDERED: &[&str] = &["<|start|>", "<|channel|>", "<|constrain|>", "<|message|>"];

impl Roles {
    pub fn slots(&mut self) -> [Slot<'_>; 14] {
        let slot = |token, keys, spellings| Slot { token, keys, spellings };
        [
            slot(&mut self.bos, &["bos"], &[]),
            slot(&mut self.eos, &["eos"], &[]),
            slot(&mut self.eot, &["eot"], END_OF_TURN),
            slot(&mut self.eom, &["eom"], &["<|eom_id|>"]),
            slot(&mut self.unk, &["unknown"], &[]),
            // The misspelling is part of the format.
            slot(&mut self.sep, &["seperator"], &[]),
            slot(&mut self.pad, &["padding"], &[]),
            slot(&mut self.mask, &["mask"], &[]),
            slot(&mut self.fim_pre, &["fim_pre", "prefix"], FIM_PREFIX),
            slot(&mut self.fim_suf, &["fim_suf", "suffix"], FIM_SUFFIX),
            slot(&mut self.fim_mid, &["fim_mid", "middle"], FIM_MIDDLE),
            slot(&mut self.fim_pad, &["fim_pad"], FIM_PADDING),
            slot(&mut self.fim_rep, &["fim_rep"], FIM_REPOSITORY),
            slot(&mut self.fim_sep, &["fim_sep"], FIM_SEPARATOR),
        ]
    }

    /// Fills empty roles by spelling, corrects attributes, and returns the sorted tokens that end
    /// generation. `family_endings` are further spellings that end it in this model family.
    pub fn complete(&mut self, table: &mut TokenTable, family_endings: &[&str]) -> Vec<Token> {
        for slot in self.slots().into_iter().filter(|slot| slot.token.is_none()) {
            *slot.token = slot.spellings.iter().find_map(|text| table.find(text.as_bytes()));
            if let Some(token) = *slot.token {
                *table.attr_mut(token) |= Attr::CONTROL;
            }
        }
        for token in table.ids() {
            if table.attr(token).intersects(Attr::CONTROL) && table.text(token).windows(6).any(|part| part == b"unused")
            {
                *table.attr_mut(token) |= Attr::UNUSED;
            }
        }

        let by_role = [self.eos, self.eot, self.eom, self.fim_pad, self.fim_rep, self.fim_sep];
        let mut endings: Vec<Token> = by_role.into_iter().flatten().collect();
        for text in END_OF_TURN.iter().chain(OTHER_ENDINGS).chain(family_endings) {
            if let Some(token) = table.find(text.as_bytes()) {
                *table.attr_mut(token) |= Attr::CONTROL;
                endings.push(token);
            }
        }
        for text in ALWAYS_RENDERED {
            if let Some(token) = table.find(text.as_bytes()) {
                *table.attr_mut(token) = Attr::USER_DEFINED;
            }
        }
        remove_false_endings(table, &mut endings);
        endings.sort_unstable();
        endings.dedup();
        endings
    }
}

/// Two spellings mean something else in families that other tokens give away.
fn remove_false_endings(table: &mut TokenTable, endings: &mut Vec<Token>) {
    let ends = |text: &str| table.find(text.as_bytes()).is_some_and(|token| endings.contains(&token));
    // In Harmony and Solar, `<|end|>` closes one message of a longer reply.
    let end_closes_a_message = (ends("<|call|>") || ends("<|calls|>")) && (ends("<|return|>") || ends("<|flush|>"));
    // In Gemma 4, PLaMo and Beam, `</s>` is just the HTML tag.
    let s_is_markup =
        ends("<|tool_response>") || ends("<|plamo:eos|>") || table.find(b"<rfl:parameter name=\"").is_some();

    for (applies, text, attr) in
        [(end_closes_a_message, "<|end|>", Attr::USER_DEFINED), (s_is_markup, "</s>", Attr::NORMAL)]
    {
        if applies && let Some(token) = table.find(text.as_bytes()) {
            endings.retain(|&ending| ending != token);
            *table.attr_mut(token) = attr;
        }
    }
}

/// GGUF does not record which tokens swallow whitespace, so the model's names decide.
pub(super) fn mark_stripping_tokens(table: &mut TokenTable, name: &str, architecture: &str, pre: &str) {
    let mentions = |text: &str, parts: &[&str]| parts.iter().any(|part| text.contains(part));
    let name = name.to_ascii_lowercase();
    let mut strip_before = |mask: &[u8]| {
        if let Some(token) = table.find(mask) {
            *table.attr_mut(token) |= Attr::LSTRIP;
        }
    };
    if mentions(pre, &["jina-v2-de", "jina-v2-es", "jina-v2-code", "mmbert"])
        || mentions(architecture, &["nomic-bert-moe", "jina-bert-v3"])
    {
        strip_before(b"<mask>");
    } else if mentions(&name, &["phi-3", "phi3"]) {
        for token in table.ids() {
            let strips = match table.text(token) {
                b"</s>" => true,
                b"<unk>" | b"<s>" | b"<|endoftext|>" => false,
                _ => table.attr(token).intersects(Attr::SPECIAL),
            };
            if strips {
                *table.attr_mut(token) |= Attr::RSTRIP;
            }
        }
    } else if name.contains("modern-bert") {
        strip_before(b"[MASK]");
    }
}
