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

#[cfg(test)]
mod tests {
    use super::super::split;
    use super::*;

    fn words(name: &str, text: &str) -> String {
        let words = split::words(text.as_bytes(), Family::named(name).unwrap().stages).unwrap();
        words.map(|word| str::from_utf8(word).unwrap()).collect::<Vec<_>>().join("|")
    }

    #[test]
    fn families_split_as_their_patterns_say() {
        let text = "HTTPServer's  12345!\n\n x";
        assert_eq!(words("gpt-2", text), "HTTPServer|'s| | 12345|!|\n\n| x");
        assert_eq!(words("llama3", text), "HTTPServer|'s| | |123|45|!\n\n| x");
        assert_eq!(words("qwen2", text), "HTTPServer|'s| | |1|2|3|4|5|!\n\n| x");
        assert_eq!(words("gpt-4o", "camelCase's éAB"), "camel|Case's| é|AB");
        assert_eq!(words("tekken-num3", "1234567"), "1|234|567");
        assert_eq!(words("jais-2", "       x"), "    |  | x");
    }

    #[test]
    fn no_name_is_listed_twice() {
        assert_eq!(names().collect::<std::collections::HashSet<_>>().len(), names().count());
    }

    /// A rule that measured a run again at each step would take minutes here.
    #[test]
    fn long_runs_are_split_without_loss() {
        let text: String = ["Z", " ", "1", "\n", "歪"].map(|unit| unit.repeat(131_072)).concat();
        let mut patterns: Vec<_> = FAMILIES.iter().map(|family| family.stages).collect();
        patterns.dedup_by_key(|stages| stages.as_ptr());
        for stages in patterns {
            assert_eq!(split::words(text.as_bytes(), stages).unwrap().map(<[u8]>::len).sum::<usize>(), text.len());
        }
    }
}
