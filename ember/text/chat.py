"""Renders a conversation with the model's own template, and tokenizes it."""

import re
import secrets
from collections.abc import Mapping, Sequence
from datetime import datetime
from typing import Any, NoReturn

from ember.errors import EmberError
from ember.formats.metadata import Metadata
from ember.formats.vocabulary import TokenType
from ember.text.tokenizer import Tokenizer

Messages = Sequence[Mapping[str, Any]]

TEMPLATE_KEY = "tokenizer.chat_template"
_LONGEST_TEMPLATE = 1 << 19


def _refuse(message: str) -> NoReturn:
    raise EmberError(f"the chat template refuses these messages: {message}")


def new_mark() -> str:
    """Text that no message holds, and that a template's filters leave as it is."""
    return f"{secrets.randbits(96):029}"


class ChatTemplate:
    def __init__(self, metadata: Metadata, tokenizer: Tokenizer) -> None:
        from ember.text.sandbox import compile_template

        if TEMPLATE_KEY not in metadata:
            raise metadata.error(TEMPLATE_KEY, "is missing: this model takes plain prompts only")
        source = metadata.text(TEMPLATE_KEY, longest=_LONGEST_TEMPLATE)
        # These tags only mark the assistant's text for training.
        source = re.sub(r"({%-?\s*)generation\b", r"\1if true", source)
        try:
            self._render = compile_template(source.replace("endgeneration", "endif"))
        except Exception as error:
            raise metadata.error(TEMPLATE_KEY, f"is not valid Jinja: {error}") from error

        self._tokenizer, self.source = tokenizer, source
        vocabulary, kinds = tokenizer._vocabulary, (int(TokenType.CONTROL), int(TokenType.UNKNOWN))
        self._control_ids = {
            token: i
            for i, (token, kind) in enumerate(zip(vocabulary.tokens, vocabulary.types, strict=True))
            if kind in kinds and token
        }
        longest_first = sorted(self._control_ids, key=len, reverse=True)
        self._control = re.compile(f"({'|'.join(map(re.escape, longest_first)) or '(?!)'})")
        self._globals = {
            "bos_token": "" if vocabulary.bos is None else vocabulary.tokens[vocabulary.bos],
            "eos_token": "" if vocabulary.eos is None else vocabulary.tokens[vocabulary.eos],
            "raise_exception": _refuse,
            "strftime_now": lambda pattern: datetime.now().strftime(pattern),
        }

    def encode(
        self,
        messages: Messages,
        variables: Mapping[str, Any],
        inserts: Mapping[str, list[list[int]]],
    ) -> list[int]:
        """Only the template can write a control token. One that a message spells out is hidden
        behind a stand-in while the template runs, and then tokenized as plain text.

        `inserts` has the tokens that take the place of a mark, for each time that it occurs.
        """
        _check(messages)
        mark, hidden = new_mark(), []

        def stand_in(match: re.Match[str]) -> str:
            hidden.append(match[0])
            return f"{mark}{len(hidden) - 1}{mark}"

        def hide(value: Any) -> Any:
            if isinstance(value, Mapping):
                return {key: hide(item) for key, item in value.items()}
            if isinstance(value, list | tuple):
                return [hide(item) for item in value]
            return self._control.sub(stand_in, value) if isinstance(value, str) else value

        try:
            text = self._render(self._globals | hide({**variables, "messages": messages}))
        except EmberError:
            raise
        except Exception as error:  # A template can raise anything.
            raise EmberError(
                f"the chat template failed: {type(error).__name__}: {error}"
            ) from error
        for key, queue in inserts.items():
            if text.count(key) != len(queue):
                raise EmberError("the chat template does not place each image or clip once")
        waiting = {key: iter(queue) for key, queue in inserts.items()}
        ids: list[int] = []
        pattern = "|".join([*map(re.escape, inserts), self._control.pattern[1:-1]])
        for i, part in enumerate(re.split(f"({pattern})", text)):
            if i % 2 and part in waiting:
                ids += next(waiting[part])
            elif i % 2:
                ids.append(self._control_ids[part])
            elif part:
                part = re.sub(rf"{mark}(\d+?){mark}", lambda match: hidden[int(match[1])], part)
                ids += self._tokenizer.encode(part)
        return self._tokenizer._with_bos(ids, None)


def _check(messages: object) -> None:
    if not isinstance(messages, list | tuple) or not messages:
        raise EmberError('messages must be a list such as [{"role": "user", "content": "Hello"}]')
    for i, message in enumerate(messages):
        if not isinstance(message, Mapping) or not isinstance(message.get("role"), str):
            raise EmberError(f"message {i} must be a dict with a role")
        if not isinstance(message.get("content"), str | list) and "tool_calls" not in message:
            raise EmberError(f"message {i} has no text as its content")
