//! Recognises a template by its name, or by telltale strings in its Jinja source.

use super::templates::{TEMPLATES, Template, UNNAMED};

/// Also found in any source that starts with `mistral`.
const INST: &str = "[INST]";

/// A template, and the strings that must all appear. The first row that fits wins.
#[rustfmt::skip]
const SIGNATURES: &[(&str, &[&str])] = &[
    ("phi4", &["<|im_start|>", "<|im_sep|>"]),
    ("smolvlm", &["<|im_start|>", "<end_of_utterance>"]),
    ("chatml", &["<|im_start|>"]),
    ("mistral-v7", &[INST, "[SYSTEM_PROMPT]"]),
    ("mistral-v1", &["' [INST] ' + system_message"]),
    ("mistral-v1", &["[AVAILABLE_TOOLS]", " [INST]"]),
    ("mistral-v3-tekken", &["[AVAILABLE_TOOLS]", "\"[INST]\""]),
    ("mistral-v3", &["[AVAILABLE_TOOLS]", INST]),
    ("llama2-sys-strip", &[INST, "content.strip()"]),
    ("llama2-sys-bos", &["bos_token + '[INST]"]),
    ("llama2-sys", &[INST, "<<SYS>>"]),
    ("llama2", &[INST]),
    ("phi3", &["<|assistant|>", "<|end|>"]),
    ("chatglm4", &["[gMASK]<sop>"]),
    ("exaone-moe", &["<|assistant|>", "<|user|>", "<|tool_declare|>"]),
    ("falcon3", &["<|assistant|>", "<|user|>", "</s>"]),
    ("glmedge", &["<|assistant|>", "<|user|>"]),
    ("glmedge", &["<|{{ item['role'] }}|>", "<|begin_of_image|>"]),
    ("zephyr", &["<|user|>", "<|endoftext|>"]),
    ("monarch", &["bos_token + message['role']"]),
    ("gemma", &["<start_of_turn>"]),
    ("orion", &[r"'\n\nAssistant: ' + eos_token"]),
    ("openchat", &["GPT4 Correct "]),
    ("vicuna-orca", &["USER: ", "ASSISTANT: ", "SYSTEM: "]),
    ("vicuna", &["USER: ", "ASSISTANT: "]),
    ("deepseek", &["### Instruction:", "<|EOT|>"]),
    ("command-r", &["<|START_OF_TURN_TOKEN|>", "<|USER_TOKEN|>"]),
    ("llama3", &["<|start_header_id|>", "<|end_header_id|>"]),
    ("chatglm3", &["[gMASK]sop"]),
    ("minicpm", &["<用户>"]),
    ("deepseek2", &["'Assistant: ' + message['content'] + eos_token"]),
    ("deepseek3", &["<｜Assistant｜>", "<｜User｜>", "<｜end▁of▁sentence｜>"]),
    ("exaone4", &["[|system|]", "[|assistant|]", "[|endofturn|]", "[|tool|]"]),
    ("exaone3", &["[|system|]", "[|assistant|]", "[|endofturn|]"]),
    ("rwkv-world", &["rwkv-world"]),
    ("rwkv-world", &[r"{{- 'User: ' + message['content']|trim + '\n\n' -}}"]),
    // Granite 4.0 and 4.1 format alike, so one name stands for both.
    ("granite-4.1", &["<|start_of_role|>", "<tool_call>"]),
    ("granite-4.1", &["<|start_of_role|>", "<tools>"]),
    ("granite", &["<|start_of_role|>"]),
    ("gigachat", &["message['role'] + additional_special_tokens[0] + message['content'] + additional_special_tokens[1]"]),
    ("megrez", &["<|role_start|>"]),
    ("yandex", &[" Ассистент:"]),
    ("bailing", &["<role>ASSISTANT</role>", "'HUMAN'"]),
    ("bailing-think", &["<role>ASSISTANT</role>", "\"HUMAN\"", "<think>"]),
    ("bailing2", &["<role>ASSISTANT</role>", "<role>HUMAN</role>", "<|role_end|>"]),
    ("llama4", &["<|header_start|>", "<|header_end|>"]),
    ("dots1", &["<|endofuserprompt|>"]),
    ("hunyuan-moe", &["<|extra_0|>", "<|extra_4|>"]),
    ("gpt-oss", &["<|start|>", "<|channel|>"]),
    ("hunyuan-vl", &["<｜hy_Assistant｜>", "<｜hy_begin▁of▁sentence｜>"]),
    ("hunyuan-dense", &["<｜hy_Assistant｜>", "<｜hy_place▁holder▁no▁3｜>"]),
    ("kimi-k2", &["<|im_assistant|>assistant<|im_middle|>"]),
    ("seed_oss", &["<seed:bos>"]),
    ("grok-2", &["'Assistant: '  + message['content'] + '<|separator|>"]),
    ("pangu-embedded", &["[unused9]系统：[unused10]"]),
    ("solar-open", &["<|begin|>", "<|end|>", "<|content|>"]),
    // llama.cpp recognises none of the rest.
    ("apriel", &["<|begin_system|>", "<|begin_assistant|>", "[BEGIN FINAL RESPONSE]"]),
    ("gemma4", &["<|turn>", "<turn|>"]),
    ("gigachat3", &["<|role_sep|>", "<|message_sep|>"]),
    ("hy3", &["<｜hy_User", ":opensource"]),
    ("minimax-m2", &["]~!b[", "<minimax:tool_call>"]),
    ("muse-glimmer", &["<|start|>", "<|eot|>", "Reasoning strength"]),
    ("nemotron-h", &["<SPECIAL_10>System", "<SPECIAL_11>"]),
    ("reka-edge", &["human: ", "assistant: ", "<sep>"]),
    ("spark2.5", &["<|System|>", "<|Bot|>"]),
];

/// Only this much of a source is searched. Real ones have some tens of kilobytes.
const MAX_SOURCE_BYTES: usize = 1 << 20;

pub fn template(name_or_source: &[u8]) -> Option<&'static Template> {
    if let Some(named) = TEMPLATES.iter().find(|template| template.name.to_bytes() == name_or_source) {
        return Some(named);
    }
    let source = String::from_utf8_lossy(&name_or_source[..name_or_source.len().min(MAX_SOURCE_BYTES)]);
    let appears = |&text: &&str| source.contains(text) || (text == INST && source.starts_with("mistral"));
    let (name, _) = SIGNATURES.iter().find(|(_, texts)| texts.iter().all(appears))?;
    TEMPLATES.iter().chain(UNNAMED).find(|template| template.name.to_bytes() == name.as_bytes())
}

#[test]
fn every_signature_leads_to_its_template() {
    for (name, texts) in SIGNATURES {
        let found = template(texts.join("\n").as_bytes()).map(|template| template.name.to_bytes());
        assert_eq!(found, Some(name.as_bytes()), "{texts:?}");
    }
}
