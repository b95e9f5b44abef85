"""Renders a conversation with the model's own template, and tokenizes it."""

import re
from collections.abc import Callable, Container, Mapping
from datetime import datetime
from typing import Any, NoReturn

from ember.errors import EmberError
from ember.formats.metadata import Metadata
from ember.formats.vocabulary import TokenType
from ember.text.contents import Messages, fitted_to, new_mark, with_ending
from ember.text.tokenizer import Tokenizer

TEMPLATE_KEY = "tokenizer.chat_template"
TOOL_TEMPLATE_KEY = f"{TEMPLATE_KEY}.tool_use"
_LONGEST_TEMPLATE = 1 << 19
# From a template's variable to GGUF's name for that token. "seperator" is GGUF's own spelling.
_OTHER_TOKENS = {
    "unk_token": "unknown",
    "pad_token": "padding",
    "sep_token": "seperator",
    "mask_token": "mask",
}


def _refuse(message: str) -> NoReturn:
    raise EmberError(f"the chat template refuses these messages: {message}")


class _Hider:
    """Keeps a message from forging a control token: only the template may write one.

    One that a message spells out is hidden behind a stand-in while the template runs, and is then
    tokenized as plain text.
    """

    def __init__(self, control: re.Pattern[str]) -> None:
        self._control, self._mark, self._hidden = control, new_mark(), list[str]()

    def hide(self, value: Any, but: Container[str] = ()) -> Any:
        def stand_in(match: re.Match[str]) -> str:
            if match[0] in but:
                return match[0]
            self._hidden.append(match[0])
            return f"{self._mark}{len(self._hidden) - 1}{self._mark}"

        if isinstance(value, Mapping):
            return {self.hide(key, but): self.hide(item, but) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [self.hide(item, but) for item in value]
        return self._control.sub(stand_in, value) if isinstance(value, str) else value

    def restore(self, text: str) -> str:
        pattern = rf"{self._mark}(\d+?){self._mark}"
        return re.sub(pattern, lambda match: self._hidden[int(match[1])], text)


class ChatTemplate:
    def __init__(self, metadata: Metadata, tokenizer: Tokenizer, key: str = TEMPLATE_KEY) -> None:
        from ember.text.sandbox import compile_template

        if key not in metadata:
            raise metadata.error(key, "is missing: this model takes plain prompts only")
        source = metadata.text(key, longest=_LONGEST_TEMPLATE)
        # These tags only mark the assistant's text for training.
        source = re.sub(r"({%-?\s*)generation\b", r"\1if true", source)
        try:
            self._template = compile_template(source.replace("endgeneration", "endif"))
        except Exception as error:
            raise metadata.error(key, f"is not valid Jinja: {error}") from error

        self._tokenizer, self.source = tokenizer, source
        vocabulary, kinds = tokenizer._vocabulary, (int(TokenType.CONTROL), int(TokenType.UNKNOWN))
        typed = zip(vocabulary.tokens, vocabulary.types, strict=True)
        control = {token for token, kind in typed if kind in kinds and token}
        spelled = [(i, token) for i, token in enumerate(vocabulary.tokens) if token in control]
        self._control_ids = {token: i for i, token in reversed(spelled)}  # The earliest of each.
        longest_first = sorted(self._control_ids, key=len, reverse=True)
        self._control = re.compile(f"({'|'.join(map(re.escape, longest_first)) or '(?!)'})")
        self._globals: dict[str, Any] = {
            "bos_token": "" if vocabulary.bos is None else vocabulary.tokens[vocabulary.bos],
            "eos_token": "" if vocabulary.eos is None else vocabulary.tokens[vocabulary.eos],
            "tools": None,
            "documents": None,
            "raise_exception": _refuse,
            "strftime_now": lambda pattern: datetime.now().strftime(pattern),
        }
        for name, role in _OTHER_TOKENS.items():
            token = vocabulary.keys.get(f"{role}_token_id")
            if isinstance(token, int) and 0 <= token < len(vocabulary.tokens):
                self._globals[name] = vocabulary.tokens[token]

    def _render(self, variables: Mapping[str, Any]) -> str:
        try:
            return self._template(self._globals | dict(variables))
        except EmberError:
            raise
        except Exception as error:  # A template can raise anything.
            raise EmberError(
                f"the chat template failed: {type(error).__name__}: {error}"
            ) from error

    def encode(
        self,
        messages: Messages,
        variables: Mapping[str, Any],
        inserts: Mapping[str, list[list[int]]],
        leave_open: bool = False,
    ) -> list[int]:
        """Render the messages, and tokenize the result.

        `inserts` has, for each mark of an image or a clip, the tokens of its occurrences in turn.
        With `leave_open`, the prompt ends where the last message's text does.
        """
        hider = _Hider(self._control)
        text = self._hidden_text(messages, variables, leave_open, hider)
        for key, queue in inserts.items():
            if text.count(key) != len(queue):
                raise EmberError("the chat template does not place each image or clip once")
        waiting = {key: iter(queue) for key, queue in inserts.items()}
        pieces: list[str | int] = []
        pattern = "|".join([*map(re.escape, inserts), self._control.pattern[1:-1]])
        for i, part in enumerate(re.split(f"({pattern})", text)):
            if i % 2 == 0:  # The text between two matches.
                pieces.append(hider.restore(part))
            elif part in waiting:
                pieces += next(waiting[part])
            else:
                pieces.append(self._control_ids[part])
        return self._tokenizer._with_bos(self._tokenizer._encode_pieces(pieces), None)

    def text(self, messages: Messages, variables: Mapping[str, Any], leave_open: bool) -> str:
        """The prompt as text, in which a message's control tokens look like the template's."""
        hider = _Hider(self._control)
        return hider.restore(self._hidden_text(messages, variables, leave_open, hider))

    def _hidden_text(
        self, messages: Messages, variables: Mapping[str, Any], leave_open: bool, hider: _Hider
    ) -> str:
        def render(others: Messages) -> str:
            return self._render(hider.hide(variables) | {"messages": others})

        messages, end = fitted_to(render, messages), new_mark()
        if leave_open:
            messages = [*messages[:-1], with_ending(messages[-1], f"{end} ")]
        text = self._with_fewest_marks_shown(messages, hider, render)
        if leave_open:
            text, found, rest = text.rpartition(end)
            if not found:
                raise EmberError("the last message cannot be continued: the chat template drops it")
            text = text if rest.startswith(" ") else text.rstrip()  # The template trims it.
        return text

    def _with_fewest_marks_shown(
        self, messages: Messages, hider: _Hider, render: Callable[[Messages], str]
    ) -> str:
        """The template sees only those control tokens that it acts on, and only the assistant's.

        Gemma 4's, for one, splits an earlier answer at such tokens, to drop the thought in it.
        """

        def showing(shown: set[str]) -> str:
            return render(
                [hider.hide(m, shown if m["role"] == "assistant" else ()) for m in messages]
            )

        answers = str([m.get("content") for m in messages if m["role"] == "assistant"])
        shown = {token for token in self._control.findall(answers) if token in self.source}
        text = showing(shown)
        for token in sorted(shown):
            if hider.restore(other := showing(shown - {token})) == hider.restore(text):
                shown, text = shown - {token}, other
        return text
