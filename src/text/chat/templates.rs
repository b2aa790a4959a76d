//! Every built-in template, as data.
//!
//! A message's format may hold these fields:
//!
//! | Field | Writes |
//! |---|---|
//! | `{text}`, `{trimmed}` | the content, as it is or without whitespace around it |
//! | `{role}`, `{Role}`, `{ROLE}` | the role, as it is, with a capital, or in capitals |
//! | `{hold text}`, `{hold trimmed}` | nothing yet: the content waits for `{held}` |
//! | `{held}` | whatever waits, and a blank line |

use std::ffi::CStr;

use self::Lead::*;
use self::Place::*;

/// Which messages a format is for.
pub enum Place {
    Any,
    First,
    Last,
}

/// When a fixed text is written. All but the last come before the first message.
#[derive(Clone, Copy, PartialEq)]
pub enum Lead {
    Always,
    UnlessEmpty,
    /// Unless the conversation opens with a system message.
    UnlessSystem,
    UnlessEmptyOrSystem,
    /// Before a message that follows one from neither the system nor the user.
    AfterReply,
}

/// Place, role (`*` for any) and format.
type Turn = (Place, &'static str, &'static str);

pub struct Template {
    pub name: &'static CStr,
    pub leads: &'static [(Lead, &'static str)],
    /// The first that fits formats a message. A message that fits none is left out.
    pub turns: &'static [Turn],
    /// Opens the assistant's reply.
    pub reply: &'static str,
}

const fn template(name: &'static CStr, turns: &'static [Turn], reply: &'static str) -> Template {
    Template { name, leads: &[], turns, reply }
}

impl Template {
    const fn led_by(self, leads: &'static [(Lead, &'static str)]) -> Self {
        Self { leads, ..self }
    }
}

const BAILING: &[Turn] = &[(Any, "user", "<role>HUMAN</role>{text}"), (Any, "*", "<role>{ROLE}</role>{text}")];
const GRANITE_4: &[Turn] = &[
    (Any, "assistant_tool_call", "<|start_of_role|>assistant<|end_of_role|><|tool_call|>{text}<|end_of_text|>\n"),
    (Any, "*", "<|start_of_role|>{role}<|end_of_role|>{text}<|end_of_text|>\n"),
];
const GRANITE_REPLY: &str = "<|start_of_role|>assistant<|end_of_role|>";
const LLAMA2_SYS: &[Turn] =
    &[(Any, "system", "<<SYS>>\n{text}\n<</SYS>>\n\n"), (Any, "user", "{text} [/INST]"), (Any, "*", "{text}</s>")];
const LLAMA2_LEADS: &[(Lead, &str)] = &[(Always, "[INST] "), (AfterReply, "[INST] ")];

const APRIEL_SYSTEM: &str = "<|begin_system|>\nYou are a thoughtful, systematic AI assistant from ServiceNow Language \
    Models (SLAM) lab.\n    Analyze each question carefully, present your reasoning step-by-step, then provide the \
    final\n    response after the marker [BEGIN FINAL RESPONSE].\n";
const SPARK_SYSTEM: &str = "<｜start▁of▁sentence｜><|System|>\nyou are a helpful assistant.<｜end▁of▁sentence｜>";

/// Recognised in Jinja source, but not among llama.cpp's names.
#[rustfmt::skip]
pub static UNNAMED: &[Template] = &[
    template(c"apriel", &[
        (First, "system", "{text}\n"),
        (Any, "assistant", "\n<|begin_assistant|>\n{text}\n<|end|>\n"),
        (Any, "*", "<|begin_{role}|>\n{text}"),
    ], "\n<|begin_assistant|>\nHere are my reasoning steps:\n").led_by(&[(Always, APRIEL_SYSTEM)]),
    template(c"dots1", &[
        (Any, "system", "<|system|>{text}<|endofsystem|>"),
        (Any, "user", "<|userprompt|>{text}<|endofuserprompt|>"),
        (Any, "*", "<|response|>{text}<|endofresponse|>"),
    ], "<|response|>"),
    template(c"gemma4", &[
        (Any, "assistant", "<|turn>model\n{trimmed}<turn|>\n"),
        (Any, "*", "<|turn>{role}\n{trimmed}<turn|>\n"),
    ], "<|turn>model\n"),
    template(c"gigachat3", &[(Any, "*", "{role}<|role_sep|>\n{text}<|message_sep|>\n\n")], "assistant<|role_sep|>\n"),
    template(c"hy3", &[
        (First, "system", "{text}<｜reasoning_mode:opensource｜>reasoning_effort:no_think"),
        (Any, "assistant", "<｜hy_Assistant:opensource｜><think:opensource></think:opensource>{text}<｜hy_eos:opensource｜>"),
        (Any, "*", "<｜hy_User:opensource｜>{text}"),
    ], "<｜hy_Assistant:opensource｜><think:opensource></think:opensource>").led_by(&[
        (Always, "<｜hy_begin_of_sentence:opensource｜>"),
        (UnlessSystem, "<｜reasoning_mode:opensource｜>reasoning_effort:no_think"),
    ]),
    template(c"minimax-m2", &[
        (Any, "assistant", "]~b]ai\n{text}[e~[\n"),
        (Any, "*", "]~b]{role}\n{text}[e~[\n"),
    ], "]~b]ai\n<think>\n").led_by(&[(Always, "]~!b[")]),
    template(c"muse-glimmer", &[
        (Any, "system", "<|start|>system<|message|>{text}\n\nReasoning strength: high.\n\n# Valid recipients: \"self\", \"user\".<|eot|>"),
        (Any, "assistant", "<|start|>assistant to=user<|message|>{text}<|eot|>"),
        (Any, "*", "<|start|>{role}<|message|>{text}<|eot|>"),
    ], "<|start|>assistant"),
    template(c"nemotron-h", &[
        (First, "system", "<SPECIAL_10>System\n{trimmed}\n\n"),
        (Any, "assistant", "<SPECIAL_11>Assistant\n{trimmed}\n<SPECIAL_12>\n"),
        (Any, "*", "<SPECIAL_11>User\n{trimmed}\n"),
    ], "<SPECIAL_11>Assistant\n<think>\n").led_by(&[(UnlessSystem, "<SPECIAL_10>System\n\n")]),
    template(c"reka-edge", &[
        (Any, "user", "human: {text}<sep>"),
        (Any, "*", "{role}: {text}\n\n<sep>"),
    ], "assistant:"),
    template(c"spark2.5", &[
        (Any, "system", "<｜start▁of▁sentence｜><|System|>\nyou are a helpful assistant.\n\n{text}<｜end▁of▁sentence｜>"),
        (Any, "assistant", "<｜start▁of▁sentence｜><|Bot|></think>{text}<｜end▁of▁sentence｜>"),
        (Any, "*", "<｜start▁of▁sentence｜><|User|>{text}<｜end▁of▁sentence｜>"),
    ], "<｜start▁of▁sentence｜><|Bot|><think>").led_by(&[(UnlessSystem, SPARK_SYSTEM)]),
];

/// Sorted by name.
#[rustfmt::skip]
pub static TEMPLATES: &[Template] = &[
    template(c"bailing", BAILING, "<role>ASSISTANT</role>"),
    template(c"bailing-think", BAILING, "<role>ASSISTANT</role><think>"),
    template(c"bailing2", &[
        (Any, "user", "<role>HUMAN</role>{text}<|role_end|>"),
        (Any, "*", "<role>{ROLE}</role>{text}<|role_end|>"),
    ], "<role>ASSISTANT</role>").led_by(&[(UnlessSystem, "<role>SYSTEM</role>detailed thinking off<|role_end|>")]),
    template(c"chatglm3", &[(Any, "*", "<|{role}|>\n {text}")], "<|assistant|>").led_by(&[(Always, "[gMASK]sop")]),
    template(c"chatglm4", &[(Any, "*", "<|{role}|>\n{text}")], "<|assistant|>\n").led_by(&[(Always, "[gMASK]<sop>")]),
    template(c"chatml", &[(Any, "*", "<|im_start|>{role}\n{text}<|im_end|>\n")], "<|im_start|>assistant\n"),
    template(c"command-r", &[
        (Any, "system", "<|START_OF_TURN_TOKEN|><|SYSTEM_TOKEN|>{trimmed}<|END_OF_TURN_TOKEN|>"),
        (Any, "user", "<|START_OF_TURN_TOKEN|><|USER_TOKEN|>{trimmed}<|END_OF_TURN_TOKEN|>"),
        (Any, "assistant", "<|START_OF_TURN_TOKEN|><|CHATBOT_TOKEN|>{trimmed}<|END_OF_TURN_TOKEN|>"),
    ], "<|START_OF_TURN_TOKEN|><|CHATBOT_TOKEN|>"),
    template(c"deepseek", &[
        (Any, "system", "{text}"),
        (Any, "user", "### Instruction:\n{text}\n"),
        (Any, "assistant", "### Response:\n{text}\n<|EOT|>\n"),
    ], "### Response:\n"),
    template(c"deepseek-ocr", &[(Any, "*", "{text}")], ""),
    template(c"deepseek2", &[
        (Any, "system", "{text}\n\n"),
        (Any, "user", "User: {text}\n\n"),
        (Any, "assistant", "Assistant: {text}<｜end▁of▁sentence｜>"),
    ], "Assistant:"),
    template(c"deepseek3", &[
        (Any, "system", "{text}\n\n"),
        (Any, "user", "<｜User｜>{text}"),
        (Any, "assistant", "<｜Assistant｜>{text}<｜end▁of▁sentence｜>"),
    ], "<｜Assistant｜>"),
    template(c"exaone-moe", &[
        (Any, "system", "<|system|>\n{trimmed}<|endofturn|>\n"),
        (Any, "user", "<|user|>\n{trimmed}<|endofturn|>\n"),
        (Any, "assistant", "<|assistant|>\n{trimmed}<|endofturn|>\n"),
        (Any, "tool", "<|tool|>\n{trimmed}<|endofturn|>\n"),
    ], "<|assistant|>\n"),
    template(c"exaone3", &[
        (Any, "system", "[|system|]{trimmed}[|endofturn|]\n"),
        (Any, "user", "[|user|]{trimmed}\n"),
        (Any, "assistant", "[|assistant|]{trimmed}[|endofturn|]\n"),
    ], "[|assistant|]"),
    template(c"exaone4", &[
        (Any, "system", "[|system|]{trimmed}[|endofturn|]\n"),
        (Any, "user", "[|user|]{trimmed}\n"),
        (Any, "assistant", "[|assistant|]{trimmed}[|endofturn|]\n"),
        (Any, "tool", "[|tool|]{trimmed}[|endofturn|]\n"),
    ], "[|assistant|]"),
    template(c"falcon3", &[(Any, "*", "<|{role}|>\n{text}\n")], "<|assistant|>\n"),
    template(c"gemma", &[
        (Any, "system", "{hold trimmed}"),
        (Any, "assistant", "<start_of_turn>model\n{trimmed}<end_of_turn>\n"),
        (Any, "model", "<start_of_turn>model\n{trimmed}<end_of_turn>\n"),
        (Any, "*", "<start_of_turn>{role}\n{held}{trimmed}<end_of_turn>\n"),
    ], "<start_of_turn>model\n"),
    template(c"gigachat", &[
        (First, "system", "{text}<|message_sep|>"),
        (Any, "user", "user<|role_sep|>{text}<|message_sep|>available functions<|role_sep|>[]<|message_sep|>"),
        (Any, "assistant", "assistant<|role_sep|>{text}<|message_sep|>"),
    ], "assistant<|role_sep|>").led_by(&[(Always, "<s>")]),
    template(c"glmedge", &[(Any, "*", "<|{role}|>\n{text}")], "<|assistant|>"),
    template(c"gpt-oss", &[
        (Any, "assistant", "<|start|>assistant<|message|>{text}<|return|>"),
        (Any, "*", "<|start|>{role}<|message|>{text}<|end|>"),
    ], "<|start|>assistant"),
    template(c"granite", &[
        (Any, "assistant_tool_call", "<|start_of_role|>{role}<|end_of_role|><|tool_call|>{text}<|end_of_text|>\n"),
        (Any, "*", "<|start_of_role|>{role}<|end_of_role|>{text}<|end_of_text|>\n"),
    ], GRANITE_REPLY),
    template(c"granite-4.0", GRANITE_4, GRANITE_REPLY),
    template(c"granite-4.1", GRANITE_4, GRANITE_REPLY),
    template(c"grok-2", &[
        (Any, "system", "System: {trimmed}<|separator|>\n\n"),
        (Any, "user", "Human: {trimmed}<|separator|>\n\n"),
        (Any, "assistant", "Assistant: {text}<|separator|>\n\n"),
    ], "Assistant:"),
    template(c"hunyuan-dense", &[
        (First, "system", "{text}<｜hy_place▁holder▁no▁3｜>"),
        (Any, "user", "<｜hy_User｜>{text}<｜hy_Assistant｜>"),
        (Any, "assistant", "<｜hy_Assistant｜>{text}<｜hy_place▁holder▁no▁2｜>"),
    ], ""),
    template(c"hunyuan-moe", &[
        (Any, "system", "<|startoftext|>{text}<|extra_4|>"),
        (Any, "assistant", "{text}<|eos|>"),
        (Any, "*", "<|startoftext|>{text}<|extra_0|>"),
    ], ""),
    template(c"hunyuan-vl", &[
        (First, "system", "{text}<｜hy_place▁holder▁no▁3｜>"),
        (Any, "user", "{text}<｜hy_User｜>"),
        (Any, "assistant", "{text}<｜hy_Assistant｜>"),
    ], "").led_by(&[(Always, "<｜hy_begin▁of▁sentence｜>")]),
    template(c"kimi-k2", &[
        (Any, "system", "<|im_system|>system<|im_middle|>{text}<|im_end|>"),
        (Any, "user", "<|im_user|>user<|im_middle|>{text}<|im_end|>"),
        (Any, "assistant", "<|im_assistant|>assistant<|im_middle|>{text}<|im_end|>"),
        (Any, "tool", "<|im_system|>tool<|im_middle|>{text}<|im_end|>"),
        (Any, "*", "{text}<|im_end|>"),
    ], "<|im_assistant|>assistant<|im_middle|>"),
    template(c"llama2", &[
        (Any, "system", "{text}\n"),
        (Any, "user", "{text} [/INST]"),
        (Any, "*", "{text}</s>"),
    ], "").led_by(LLAMA2_LEADS),
    template(c"llama2-sys", LLAMA2_SYS, "").led_by(LLAMA2_LEADS),
    template(c"llama2-sys-bos", LLAMA2_SYS, "").led_by(&[(Always, "[INST] "), (AfterReply, "<s>[INST] ")]),
    template(c"llama2-sys-strip", &[
        (Any, "system", "<<SYS>>\n{trimmed}\n<</SYS>>\n\n"),
        (Any, "user", "{trimmed} [/INST]"),
        (Any, "*", "{trimmed}</s>"),
    ], "").led_by(LLAMA2_LEADS),
    template(c"llama3", &[
        (Any, "*", "<|start_header_id|>{role}<|end_header_id|>\n\n{trimmed}<|eot_id|>"),
    ], "<|start_header_id|>assistant<|end_header_id|>\n\n"),
    template(c"llama4", &[
        (Any, "*", "<|header_start|>{role}<|header_end|>\n\n{trimmed}<|eot|>"),
    ], "<|header_start|>assistant<|header_end|>\n\n"),
    template(c"megrez", &[
        (Any, "*", "<|role_start|>{role}<|role_end|>{text}<|turn_end|>"),
    ], "<|role_start|>assistant<|role_end|>"),
    template(c"minicpm", &[(Any, "user", "<用户>{trimmed}<AI>"), (Any, "*", "{trimmed}")], ""),
    template(c"mistral-v1", &[
        (Any, "system", "{text}\n\n"),
        (Any, "user", "{text} [/INST]"),
        (Any, "*", " {text}</s>"),
    ], "").led_by(&[(UnlessEmpty, " [INST] "), (AfterReply, " [INST] ")]),
    template(c"mistral-v3", &[
        (Any, "system", "{text}\n\n"),
        (Any, "user", "{text}[/INST]"),
        (Any, "*", " {trimmed}</s>"),
    ], "").led_by(&[(UnlessEmpty, "[INST] "), (AfterReply, "[INST] ")]),
    template(c"mistral-v3-tekken", &[
        (Any, "system", "{text}\n\n"),
        (Any, "user", "{text}[/INST]"),
        (Any, "*", "{text}</s>"),
    ], "").led_by(&[(UnlessEmpty, "[INST]"), (AfterReply, "[INST]")]),
    template(c"mistral-v7", &[
        (Any, "system", "[SYSTEM_PROMPT] {text}[/SYSTEM_PROMPT]"),
        (Any, "user", "[INST] {text}[/INST]"),
        (Any, "*", " {text}</s>"),
    ], ""),
    template(c"mistral-v7-tekken", &[
        (Any, "system", "[SYSTEM_PROMPT]{text}[/SYSTEM_PROMPT]"),
        (Any, "user", "[INST]{text}[/INST]"),
        (Any, "*", "{text}</s>"),
    ], ""),
    template(c"monarch", &[
        (First, "*", "{role}\n{text}</s>\n"),
        (Any, "*", "<s>{role}\n{text}</s>\n"),
    ], "<s>assistant\n"),
    template(c"openchat", &[
        (Any, "system", "{text}<|end_of_turn|>"),
        (Any, "*", "GPT4 Correct {Role}: {text}<|end_of_turn|>"),
    ], "GPT4 Correct Assistant:"),
    template(c"orion", &[
        (Any, "system", "{hold text}"),
        (Any, "user", "Human: {held}{text}\n\nAssistant: </s>"),
        (Any, "*", "{text}</s>"),
    ], ""),
    template(c"pangu-embedded", &[
        (Any, "system", "[unused9]系统：{text}[unused10]"),
        (Any, "user", "[unused9]用户：{text}[unused10]"),
        (Any, "assistant", "[unused9]助手：{text}[unused10]"),
        (Any, "tool", "[unused9]工具：{text}[unused10]"),
        (Any, "function", "[unused9]方法：{text}[unused10]"),
    ], "[unused9]助手：").led_by(&[(UnlessEmptyOrSystem, "[unused9]系统：[unused10]")]),
    template(c"phi3", &[(Any, "*", "<|{role}|>\n{text}<|end|>\n")], "<|assistant|>\n"),
    template(c"phi4", &[(Any, "*", "<|im_start|>{role}<|im_sep|>{text}<|im_end|>")], "<|im_start|>assistant<|im_sep|>"),
    template(c"rwkv-world", &[
        (Any, "system", "System: {trimmed}\n\n"),
        (Last, "user", "User: {trimmed}\n\nAssistant:"),
        (Any, "user", "User: {trimmed}\n\n"),
        (Any, "assistant", "Assistant: {trimmed}\n\n"),
    ], ""),
    template(c"seed_oss", &[
        (Any, "assistant", "<seed:bos>assistant\n{trimmed}<seed:eos>"),
        (Any, "*", "<seed:bos>{role}\n{text}<seed:eos>"),
    ], "<seed:bos>assistant\n"),
    template(c"smolvlm", &[
        (Any, "system", "{text}\n\n"),
        (Any, "user", "User: {text}<end_of_utterance>\n"),
        (Any, "*", "Assistant: {text}<end_of_utterance>\n"),
    ], "Assistant:").led_by(&[(Always, "<|im_start|>")]),
    template(c"solar-open", &[(Any, "*", "<|begin|>{role}<|content|>{text}<|end|>")], "<|begin|>assistant"),
    template(c"vicuna", &[
        (Any, "system", "{text}\n\n"),
        (Any, "user", "USER: {text}\n"),
        (Any, "assistant", "ASSISTANT: {text}</s>\n"),
    ], "ASSISTANT:"),
    template(c"vicuna-orca", &[
        (Any, "system", "SYSTEM: {text}\n"),
        (Any, "user", "USER: {text}\n"),
        (Any, "assistant", "ASSISTANT: {text}</s>\n"),
    ], "ASSISTANT:"),
    template(c"yandex", &[
        (Any, "user", " Пользователь: {text}\n\n"),
        (Any, "assistant", " Ассистент: {text}\n\n"),
    ], " Ассистент:[SEP]"),
    template(c"zephyr", &[(Any, "*", "<|{role}|>\n{text}<|endoftext|>\n")], "<|assistant|>\n"),
];
