//! The values of `tokenizer.ggml.pre`: one row for each combination of pattern and behaviour.

use self::Quirk::*;
use super::patterns::*;
use super::split::Stage;

/// A way in which a family departs from plain byte-level BPE.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Quirk {
    /// Detokenizing removes spaces before punctuation, unless the file says otherwise.
    CleanSpaces,
    /// A word that is a token needs no merges.
    WholeWords,
    /// The same, but only for a run of newlines.
    WholeNewlines,
    /// Adds BOS unless the file says otherwise.
    AddBos,
    /// Adds BOS whatever the file says.
    ForceBos,
    /// Has no BOS token unless the file names one.
    NoDefaultBos,
    /// Asks for a separator unless the file says otherwise.
    AddSep,
    /// Merges characters rather than GPT-2's stand-ins for bytes, with `<0xNN>` as the fallback.
    RawUtf8,
    /// Spaces are written U+2581.
    SpaceMarks,
    /// Each line starts with a space mark, and each space mark starts a word.
    Metaspace,
    /// A zero-width non-joiner after `[` or `<` keeps special tokens from matching, then vanishes.
    EscapedBrackets,
    /// Text is lowercased and its whitespace collapsed; tokens are plain text or unknown.
    PlainLowercase,
    /// The `whitespace` model keeps case unless the file says otherwise.
    KeepCase,
    /// The file may list no merges.
    OptionalMerges,
    /// Generation ends where another speaker's turn would begin.
    EndsAtNextTurn,
}

pub struct Family {
    names: &'static [&'static str],
    pub(super) stages: &'static [Stage],
    quirks: &'static [Quirk],
}

impl Family {
    pub fn named(name: &str) -> Option<&'static Self> {
        FAMILIES.iter().find(|family| family.names.contains(&name))
    }

    pub fn has(&self, quirk: Quirk) -> bool {
        self.quirks.contains(&quirk)
    }
}

/// Every supported value of `tokenizer.ggml.pre`.
pub fn names() -> impl Iterator<Item = &'static str> {
    FAMILIES.iter().flat_map(|family| family.names).copied()
}

const fn row(stages: &'static [Stage], quirks: &'static [Quirk], names: &'static [&'static str]) -> Family {
    Family { names, stages, quirks }
}

#[rustfmt::skip]
static FAMILIES: &[Family] = &[
    row(AFMOE, &[], &["afmoe"]),
    row(BLOOM, &[], &["poro-chat"]),
    row(BLOOM, &[CleanSpaces], &["bloom", "gpt3-finnish"]),
    row(CHAMELEON, &[AddBos], &["chameleon"]),
    row(DEEPSEEK3, &[], &["deepseek-v3", "hunyuan-dense", "hy_v4", "joyai-llm"]),
    row(DEEPSEEK_CODER, &[], &["deepseek-coder"]),
    row(DEEPSEEK_LLM, &[], &["deepseek-llm"]),
    row(DEFAULT, &[CleanSpaces], &["default"]),
    row(EXAONE_MOE, &[CleanSpaces], &["exaone-moe"]),
    row(FALCON, &[CleanSpaces], &["falcon"]),
    row(FLINT, &[EndsAtNextTurn], &["flint"]),
    row(GPT2, &[], &["exaone4", "granite-docling", "trillion"]),
    row(GPT2, &[CleanSpaces], &[
        "a.x-4.0", "gigachat", "gpt-2", "jais", "jina-de", "jina-es", "jina-v2-de", "jina-v2-es",
        "mellum", "modern-bert", "mpt", "olmo", "phi-2",
    ]),
    row(GPT2, &[CleanSpaces, AddSep], &["jina-v1-en", "jina-v2-code", "roberta-bpe"]),
    row(GPT4O, &[], &["gpt-4o", "kanana2", "llama4", "minimax-m2", "talkie"]),
    row(GPT4O, &[WholeWords], &["granite-embed-multi-97m"]),
    row(GPT4O, &[WholeWords, NoDefaultBos], &["inkling2"]),
    row(JAIS2, &[CleanSpaces], &["jais-2"]),
    row(K2_HORIZON, &[], &["k2-horizon"]),
    row(KIMI_K2, &[OptionalMerges], &["kimi-k2"]),
    row(LAGUNA, &[], &["laguna"]),
    row(LINES, &[RawUtf8, SpaceMarks], &["sarvam-moe"]),
    row(LINES, &[RawUtf8, SpaceMarks, CleanSpaces], &["domyn-small"]),
    row(LINES, &[RawUtf8, SpaceMarks, WholeNewlines, ForceBos], &["gemma4", "granite-embed-multi-311m"]),
    row(LINES, &[RawUtf8, SpaceMarks, WholeNewlines, Metaspace, CleanSpaces], &["mmbert"]),
    row(LLAMA3, &[], &["dbrx"]),
    row(LLAMA3, &[CleanSpaces], &["smaug-bpe"]),
    row(LLAMA3, &[NoDefaultBos], &["chatglm-bpe"]),
    row(LLAMA3, &[WholeWords, NoDefaultBos], &["glm4", "glm5"]),
    row(LLAMA3, &[WholeWords, AddBos], &["lfm2"]),
    row(LLAMA3, &[WholeWords, AddBos, CleanSpaces], &[
        "falcon-h1", "falcon3", "jina-v5-nano", "llama-bpe", "llama-v3", "llama3", "midm-2.0",
    ]),
    row(MINICPM5, &[WholeWords], &["minicpm5"]),
    row(QWEN2, &[], &[
        "bailingmoe", "bailingmoe2", "deepseek-r1-qwen", "domyn-edge", "f2llmv2", "grok-2",
        "hunyuan", "kormo", "llada-moe", "qwen2", "solar-open",
    ]),
    row(QWEN2, &[CleanSpaces], &["megrez", "stablelm2"]),
    row(QWEN35, &[], &["qwen35"]),
    row(SEED_CODER, &[], &["seed-coder"]),
    row(SOPRANO, &[RawUtf8, PlainLowercase, CleanSpaces], &["soprano"]),
    row(SPARK, &[], &["spark2_5"]),
    row(STARCODER, &[], &["command-r", "mellum2", "smollm"]),
    row(STARCODER, &[CleanSpaces], &["codeshell", "exaone", "minerva-7b", "refact", "starcoder"]),
    row(SUPERBPE, &[], &["superbpe"]),
    row(TEKKEN, &[WholeWords, AddBos], &["pixtral", "tekken"]),
    row(TEKKEN, &[WholeWords, AddBos, CleanSpaces, EscapedBrackets], &["nemotron-3.5-embed"]),
    row(TEKKEN_THOUSANDS, &[WholeWords, AddBos], &["tekken-num3"]),
    row(TINY_AYA, &[], &["cohere2moe", "tiny_aya"]),
    row(UFAKZEKA, &[], &["ufakzeka"]),
    row(VIKING, &[], &["viking"]),
    row(WHITESPACE, &[RawUtf8, KeepCase, CleanSpaces], &["whitespace"]),
    row(YOUTU, &[WholeWords], &["youtu"]),
    row(ZONOS3, &[], &["zonos3"]),
];
