"""Our chat templates against upstream's, byte for byte."""

import ast
import ctypes
import random
import re

import jinja2
import peers
import pytest
import text_api
from text_api import Message

ROLES = [b"system", b"user", b"assistant"] * 4 + [b"tool", b"function", b"model", b"assistant_tool_call", b"", b"\xe9x"]
CONTENTS = [b"Hello", b"", b" \t\v two words \n", b"\n", b"{text}", "你好\xa0".encode(), b"\xff\xfe"]
UNKNOWN_TO_UPSTREAM = ["google-gemma-4-31B-it", "MiniMax-M2", "muse-glimmer", "NVIDIA-Nemotron-Nano-v2"]
UNKNOWN_TO_UPSTREAM += ["Apriel-1.6-15b-Thinker-fixed", "Reka-Edge", "Spark2.5", "tencent-Hy3"]
UNKNOWN_TO_UPSTREAM += ["GigaChat3-10B-A1.8B", "GigaChat3.1-10B-A1.8B"]
# The templates of architectures that Hearth does not serve.
NOT_SERVED = re.compile(r"Apertus|K2-Horizon|Kimi-K3|MiniMax-M[13]|Laguna|Inkling|-tts$")


def apply(api, template, chat, add_assistant, size=4096):
    """The result, and the whole buffer afterwards."""
    buffer = ctypes.create_string_buffer(b"#" * size, size)
    messages = (Message * len(chat))(*chat)
    return api.chat_apply_template(template, messages, len(chat), add_assistant, buffer, size), buffer.raw


def names(api, size=200):
    output = (ctypes.c_char_p * size)()
    return api.chat_builtin_templates(output, size), output[:]


def assert_same(template, conversations):
    rng = random.Random(1)
    for index in range(conversations):
        chat = [(rng.choice(ROLES), rng.choice(CONTENTS)) for _ in range(rng.randrange(9))]
        arguments = template, chat, index % 2 == 0, rng.choice([0, 10, 4096, 4096, 4096])
        assert apply(text_api.ours(), *arguments) == apply(text_api.theirs(), *arguments), arguments


def test_names():
    for size in [0, 3, 200]:
        assert names(text_api.ours(), size) == names(text_api.theirs(), size)


def test_every_builtin_template():
    count, builtin = names(text_api.theirs())
    for template in [*builtin[:count], b"<|endofuserprompt|>", None]:
        assert_same(template, 300)


def test_jinja_sources_that_upstream_ships():
    sources = sorted((peers.upstream_source() / "models" / "templates").glob("*.jinja"))
    assert sources
    for source in sources:
        # Muse Spark's is taken for Muse Glimmer's, whose turns it shares.
        if source.stem not in [*UNKNOWN_TO_UPSTREAM, "muse-spark"]:
            assert_same(source.read_bytes(), 20)
        is_known = apply(text_api.ours(), source.read_bytes(), [(b"user", b"Hi")], True)[0] > 0
        assert is_known or NOT_SERVED.search(source.stem), source.stem


@pytest.mark.parametrize("name", UNKNOWN_TO_UPSTREAM)
def test_the_templates_that_upstream_lacks_write_what_their_jinja_does(name):
    source = (peers.upstream_source() / "models" / "templates" / f"{name}.jinja").read_text()
    turns = [("system", "Be brief."), ("user", "Hi"), ("assistant", "Hello"), ("user", "Good day")]
    jinja = jinja2.Environment(trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"])
    messages = [{"role": role, "content": text} for role, text in turns]
    expected = jinja.from_string(source).render(messages=messages, add_generation_prompt=True, bos_token="")
    chat = [(role.encode(), text.encode()) for role, text in turns]
    assert apply(text_api.theirs(), source.encode(), chat, True)[0] == -1
    length, text = apply(text_api.ours(), source.encode(), chat, True)
    if "GigaChat" in name:
        # Its first turn is several pages of default instructions, which are left out.
        expected = expected.partition("<|message_sep|>\n\n")[2]
    # An empty thought is an option of Gemma 4's template.
    assert text[:length].decode() == expected.removesuffix("<|channel>thought\n<channel|>")
    if "gemma" in name:
        length, text = apply(text_api.ours(), source.encode(), chat[3:], True)
        assert text[:length] == b"<|turn>user\nGood day<turn|>\n<|turn>model\n"


def test_detection_on_mixtures_of_upstreams_telltales():
    source = (peers.upstream_source() / "src" / "llama-chat.cpp").read_text()
    literals = re.findall(r'tmpl_contains\((?:LU8\()?("(?:[^"\\]|\\.)*")', source)
    telltales = [ast.literal_eval(literal).encode() for literal in literals]
    assert len(telltales) > 50
    chat = [(role, b" text ") for role in [b"system", b"user", b"assistant", b"tool", b"assistant_tool_call", b"user"]]
    rng = random.Random(2)
    for _ in range(20000):
        # Telltales that work together stand near each other.
        start = rng.randrange(len(telltales))
        parts = [text for text in telltales[start : start + 8] if rng.random() < 0.5]
        parts += rng.sample(telltales, rng.randrange(3))
        template = rng.choice([b"", b"", b"", b"mistral"]) + rng.choice([b" ", b"\xff"]).join(parts)
        assert apply(text_api.ours(), template, chat, True) == apply(text_api.theirs(), template, chat, True), template


def test_failures_log_one_line():
    api = text_api.ours()
    for template, chat in [(b"nope", []), (b"chatml", [(b"user", None)]), (b"chatml", [(None, b"Hello")])]:
        api.errors.clear()
        assert apply(api, template, chat, True, size=4) == (-1, b"####")
        assert len(api.errors) == 1
