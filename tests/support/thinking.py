"""Tiny models that mark their thoughts as the published families do, and replies to script."""

from typing import NamedTuple

import gguf
from helpers import rewrite

import ember


class Family(NamedTuple):
    #: The tokens that it has for marks. The tags of a thought may also be plain text.
    marks: str
    #: How its template writes a message of the user's, one of the assistant's, and a new turn.
    user: str
    assistant: str
    new_turn: str
    #: What the model writes around a thought and an answer.
    reply: str


_USER = "<|im_start|>user\n{{ m.content }}<|im_end|>\n"
_TURN = "<|im_start|>assistant\n"
_ANSWER = "{{ m.content.split('</think>')[-1] | trim }}<|im_end|>\n"
_EMPTY = "<think>\n\n</think>\n\n"
_PAST = f"{_TURN}{{{{ '{_EMPTY}' if loop.last }}}}{_ANSWER}"
_OFF = f"{{{{ '{_EMPTY}' if enable_thinking is false"
FAMILIES = {
    "qwen3": Family(
        "<think> </think>", _USER, _PAST, _TURN + _OFF + " }}", "<think>\n{}\n</think>\n\n{}"
    ),
    "qwen35": Family(
        "<think> </think>",
        _USER,
        _PAST,
        _TURN + _OFF + " else '<think>\n' }}",
        "{}\n</think>\n\n{}",
    ),
    "olmo": Family(
        "", _USER, _TURN + "{{ m.content }}<|im_end|>\n", _TURN + "<think>", "{}</think>\n\n{}"
    ),
    "ministral": Family(
        "[THINK] [/THINK] [INST] [/INST]",
        "[INST]{{ m.content }}[/INST]",
        "{{ m.content }}<|im_end|>",
        "",
        "[THINK]{}[/THINK]{}",
    ),
    "gemma4": Family(
        "<|channel> <channel|>",
        _USER,
        "<|im_start|>model\n{{ m.content.split('<channel|>')[-1] }}<|im_end|>\n",
        "<|im_start|>model\n{{ '<|channel>thought\n<channel|>' if enable_thinking is false }}",
        "<|channel>thought\n{}\n<channel|>{}",
    ),
    "gpt-oss": Family(
        "<|start|> <|channel|> <|message|> <|end|> <|return|> <|call|>",
        "<|start|>user<|message|>{{ m.content }}<|end|>",
        "{{ raise_exception('marks') if '<|channel|>' in m.content }}"
        "<|start|>assistant<|channel|>final<|message|>{{ m.content }}<|end|>",
        "<|start|>assistant",
        "<|channel|>analysis<|message|>{}<|end|><|start|>assistant<|channel|>final<|message|>{}",
    ),
    "inkling": Family(
        "<|message_model|> <|content_thinking|> <|content_text|> <|end_message|>",
        "<|im_start|><|content_text|>{{ m.content }}<|end_message|>",
        "<|message_model|><|content_text|>{{ m.content }}<|end_message|>",
        "<|message_model|>",
        "<|content_thinking|>{}<|end_message|><|message_model|><|content_text|>{}",
    ),
    "inkling2": Family(  # The model opens its own turn.
        "<|message_model|> <|content_thinking|> <|content_text|> <|end_message|>",
        "<|im_start|><|content_text|>{{ m.content }}<|end_message|>",
        "<|message_model|><|content_text|>{{ m.content }}<|end_message|><|im_end|>",
        "",
        "<|message_model|><|content_thinking|>{}<|end_message|><|message_model|><|content_text|>{}",
    ),
}


def write_thinker(source, path, name):
    """The tiny llama at `source`, with a family's template and its marks."""
    family, fields = FAMILIES[name], gguf.GGUFReader(source).fields
    tokens, types = (fields[f"tokenizer.ggml.{key}"].contents() for key in ("tokens", "token_type"))
    first = tokens.index("<think>")
    for token, mark in enumerate(family.marks.split() or ["<unused>"], first):
        tokens[token], types[token] = mark, 4 if "think>" in mark else 3
    template = (
        f"{{% for m in messages %}}{{% if m.role == 'assistant' %}}{family.assistant}"
        f"{{% else %}}{family.user}{{% endif %}}{{% endfor %}}"
        f"{{% if add_generation_prompt %}}{family.new_turn}{{% endif %}}"
    )
    keys = {"tokenizer.ggml.tokens": tokens, "tokenizer.ggml.token_type": types}
    return rewrite(source, path, keys | {"tokenizer.chat_template": template})


def saying(model, reply):
    """An experiment under which the model most wants the tokens of `reply`, and then to end."""
    ids = model.tokenizer.encode(reply, special=True) if isinstance(reply, str) else reply
    wanted = iter(ids)

    def want(event, values):
        values[-1, next(wanted, min(model.tokenizer.end_ids))] = 1000

    return ember.hook("after_logits", want)


def thinkers(tiny_file, folder):
    return {name: ember.load(write_thinker(tiny_file(), folder / name, name)) for name in FAMILIES}
