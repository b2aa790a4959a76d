"""Writes tests/fixtures/checkpoints: tiny random models saved by Transformers itself, with its answers.

Each folder has an expected.json with a text, its token ids and the logits after the last one. Where there is a
predictors/ folder, the FFN was masked as PowerInfer masks it. The fixtures are committed, so this only runs when
they change; it needs torch, transformers and sentencepiece.
"""

import json
import shutil
from pathlib import Path

import sentencepiece
import tokenizers
import torch
import transformers
from tokenizers import pre_tokenizers as pre

ROOT = Path(__file__).resolve().parents[2]
OUT = ROOT / "tests" / "fixtures" / "checkpoints"
CORPUS = ROOT / "LICENSE"
TEXT = "The Software's 12345 copies, without limitation: naïve 🔥 WARRANTY!\nPermission is granted"
VOCAB, EMBD, FF, RANK, THRESHOLD = 384, 64, 32, 32, -0.25
WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|DIGITS| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)


def spm(folder):
    with (folder / "tokenizer.model").open("wb") as file:
        options = {"normalization_rule_name": "identity", "remove_extra_whitespaces": False, "minloglevel": 2}
        lines = iter(CORPUS.read_text().splitlines())
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=lines,
            model_writer=file,
            model_type="bpe",
            vocab_size=VOCAB,
            byte_fallback=True,
            **options,
        )
    return [1, *sentencepiece.SentencePieceProcessor(str(folder / "tokenizer.model")).encode(TEXT)]


def exported_spm(folder):
    """The same vocabulary as tokenizer.json alone."""
    spm(folder)
    tokenizer = transformers.LlamaTokenizer.from_pretrained(folder, add_bos_token=True).backend_tokenizer
    (folder / "tokenizer.model").unlink()
    tokenizer.save(str(folder / "tokenizer.json"), pretty=False)
    return tokenizer.encode(TEXT).ids


def bpe(*steps, begins=False, loose_files=False):
    def write(folder):
        tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE())
        tokenizer.pre_tokenizer = pre.Sequence(list(steps))
        options = {"special_tokens": ["<pad>", "<s>", "</s>"], "initial_alphabet": pre.ByteLevel.alphabet()}
        # Fewer tokens than embeddings, as in many real models.
        tokenizer.train([str(CORPUS)], tokenizers.trainers.BpeTrainer(vocab_size=VOCAB - 8, **options))
        if begins:
            tokenizer.post_processor = tokenizers.processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
        if loose_files:
            tokenizer.model.save(str(folder))
            (folder / "tokenizer_config.json").write_text(json.dumps({"add_bos_token": begins, "bos_token": "<s>"}))
        else:
            tokenizer.save(str(folder / "tokenizer.json"), pretty=False)
        return tokenizer.encode(TEXT).ids

    return write


def split(pattern):
    return pre.Split(tokenizers.Regex(pattern), "isolated")


BYTES, GPT2 = pre.ByteLevel(add_prefix_space=False, use_regex=False), pre.ByteLevel(add_prefix_space=False)
LLAMA3_BPE = bpe(split(WORDS.replace("DIGITS", r"\p{N}{1,3}")), BYTES, begins=True)
QWEN_BPE = bpe(split(WORDS.replace("DIGITS", r"\p{N}")), BYTES)
FALCON_BPE = bpe(pre.Punctuation("contiguous"), GPT2, pre.Digits(), split("[0-9][0-9][0-9]"))
COMMON = {"vocab_size": VOCAB, "hidden_size": EMBD, "num_hidden_layers": 1, "num_attention_heads": 4}
COMMON |= {"bos_token_id": 1, "eos_token_id": 2, "max_position_embeddings": 128, "tie_word_embeddings": True}
GATED = {"intermediate_size": FF, "num_key_value_heads": 2}
FALCON = {"ffn_hidden_size": FF}
T5 = {"d_ff": FF, "d_kv": 4, "num_decoder_layers": 1}


def rope(kind, **settings):
    return {"rope_parameters": {"rope_type": kind, "rope_theta": 500.0, "factor": 4.0, **settings}}


LLAMA3 = rope("llama3", original_max_position_embeddings=32, low_freq_factor=1.0, high_freq_factor=4.0)
MODELS = {
    "llama": ("llama", GATED | LLAMA3 | {"attention_bias": True, "num_hidden_layers": 2}, LLAMA3_BPE),
    "mistral": ("mistral", GATED | rope("linear") | {"tie_word_embeddings": False}, exported_spm),
    "qwen2": ("qwen2", GATED | rope("yarn", original_max_position_embeddings=32), QWEN_BPE),
    "qwen3": ("qwen3", GATED | {"head_dim": 32}, QWEN_BPE),
    "falcon": ("falcon", FALCON, FALCON_BPE),
    "t5": ("t5", T5, QWEN_BPE),
    "t5-gated": ("t5", T5 | {"feed_forward_proj": "gated-gelu", "tie_word_embeddings": False}, QWEN_BPE),
    "relu-llama": ("llama", GATED | {"hidden_act": "relu"}, spm),
    "relu-falcon": (
        "falcon",
        FALCON | {"activation": "relu", "new_decoder_architecture": True, "num_kv_heads": 2},
        FALCON_BPE,
    ),
    "relu-opt": ("opt", {"ffn_dim": FF, "word_embed_proj_dim": EMBD}, bpe(GPT2, begins=True, loose_files=True)),
}
# The module whose input is the predictor's, and the one whose input it masks.
PREDICTED = {
    "relu-llama": ("layers.0.post_attention_layernorm", "layers.0.mlp.down_proj"),
    "relu-falcon": ("h.0.ln_mlp", "h.0.mlp.dense_4h_to_h"),
    "relu-opt": ("decoder.layers.0.final_layer_norm", "decoder.layers.0.fc2"),
}


def add_predictor(folder, model, norm, down):
    first, second = (torch.randn(RANK, EMBD) / EMBD**0.5).half(), torch.randn(FF, RANK).half()
    folder.mkdir()
    torch.save({"fc1.weight": first, "fc2.weight": second}, folder / "model_0.pt")
    (folder / "config.json").write_text(json.dumps({"sparse_threshold": THRESHOLD}))
    masks = []

    def predict(_, inputs):
        masks.append((inputs[0] @ first.float().T).relu() @ second.float().T >= THRESHOLD)

    model.base_model.get_submodule(norm).register_forward_pre_hook(predict)
    model.base_model.get_submodule(down).register_forward_pre_hook(lambda _, inputs: inputs[0] * masks.pop())


def write(name, model_type, settings, tokenizer):
    folder = OUT / name
    folder.mkdir(parents=True)
    ids = tokenizer(folder)
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(model_type, **(COMMON | settings))
    kind = transformers.AutoModelForSeq2SeqLM if config.is_encoder_decoder else transformers.AutoModelForCausalLM
    model = kind.from_config(config).eval()
    if name == "t5-gated":
        model.lm_head.weight = torch.nn.Parameter(model.lm_head.weight.clone())
    # The usual initial weights are so small that attention would be uniform and hide every mistake in it.
    for key, weights in model.named_parameters():
        if weights.ndim == 2:
            weights.normal_(0, 1.5 / weights.shape[1] ** 0.5)
        else:
            weights.normal_(float(key.endswith("weight")), 0.2)
    stored = torch.bfloat16 if name == "llama" else torch.float16
    for weights in model.parameters():
        weights.data = weights.data.to(stored)
    if name in ("mistral", "relu-opt"):
        config.save_pretrained(folder)
        torch.save(model.state_dict(), folder / "pytorch_model.bin")
    else:
        model.save_pretrained(folder, max_shard_size="70KB" if name == "llama" else "1GB")
        (folder / "generation_config.json").unlink()
    if name in PREDICTED:
        add_predictor(folder / "predictors", model, *PREDICTED[name])
    # An encoder-decoder is given the text on both sides.
    inputs = dict.fromkeys(["input_ids", *["decoder_input_ids"] * config.is_encoder_decoder], torch.tensor([ids]))
    logits = model.float()(**inputs).logits[0, -1]
    expected = {"text": TEXT, "ids": ids, "logits": [round(logit, 4) for logit in logits.tolist()]}
    (folder / "expected.json").write_text(json.dumps(expected))


if __name__ == "__main__":
    shutil.rmtree(OUT, ignore_errors=True)
    with torch.no_grad():
        for name, recipe in MODELS.items():
            write(name, *recipe)
