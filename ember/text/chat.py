"""Renders a conversation with the model's own template, and tokenizes it."""

import re
from collections.abc import Callable, Container, Mapping
from datetime import datetime
from typing import Any, NoReturn

from ember.errors import EmberError
from ember.formats.metadata import Metadata
from ember.formats.vocabulary import TokenType, places_of
from ember.readings import is_first_reading
from ember.text import history
from ember.text.contents import (
    Messages,
    fitted_to,
    new_mark,
    reasoning_of,
    role_of,
    whole_text,
    with_ending,
)
from ember.text.thoughts import TEMPLATE_KEY, Style, style_of
from ember.text.tokenizer import Tokenizer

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
        vocabulary = tokenizer._vocabulary
        tokens, kinds = vocabulary.tokens, {TokenType.CONTROL, TokenType.UNKNOWN}
        control = {tokens[i] for i in places_of(kinds, vocabulary.types)} - {""}
        # A control token that is spelled twice has the earlier id.
        self._control_ids = {tokens[i]: i for i in reversed(places_of(control, tokens))}
        longest_first = sorted(self._control_ids, key=len, reverse=True)
        self._control = re.compile(f"({'|'.join(map(re.escape, longest_first)) or '(?!)'})")
        self._globals: dict[str, Any] = {
            "bos_token": "" if vocabulary.bos is None else tokens[vocabulary.bos],
            "eos_token": "" if vocabulary.eos is None else tokens[vocabulary.eos],
            "tools": None,
            "documents": None,
            "raise_exception": _refuse,
            "strftime_now": lambda pattern: datetime.now().strftime(pattern),
        }
        for name, role in _OTHER_TOKENS.items():
            token = vocabulary.keys.get(f"{role}_token_id")
            if isinstance(token, int) and 0 <= token < len(tokens):
                self._globals[name] = tokens[token]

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
        style, last = style_of(self._tokenizer), messages[-1]
        reply, thought = whole_text(last), style and reasoning_of(last)
        if not (leave_open and role_of(last) == "assistant" and messages[1:]) or reply is None:
            return self._whole(messages, variables, leave_open, hider, style)
        is_marked = style and history.has_marks(style, reply)
        if reply.strip() and not is_marked:
            text = self._whole(messages, variables, True, hider, style)
            if not thought or str(thought).strip() in hider.restore(text):
                return text
        # Templates rewrite or drop a thought, so it is put where the model would write it.
        opening = {**variables, "add_generation_prompt": True}
        new_turn, marks = self._whole(messages[:-1], opening, False, hider, style), []
        if style and (is_marked or thought):
            new_turn, reply = history.begun_reply(style, new_turn, reply, thought)
            marks = self._control.findall(style.opens + style.ending)
        return f"{new_turn}{hider.hide(reply, marks)}"

    def _whole(
        self,
        messages: Messages,
        variables: Mapping[str, Any],
        leave_open: bool,
        hider: _Hider,
        style: Style | None,
    ) -> str:
        """What the template makes of all the messages."""

        def render(others: Messages) -> str:
            return self._render(hider.hide(variables) | {"messages": others})

        if style is not None:
            messages = [
                history.as_past_reply(style, each, number == len(messages))
                if role_of(each) == "assistant"
                else each
                for number, each in enumerate(messages, 1)
            ]
        messages, end = fitted_to(render, messages), new_mark()
        if leave_open:
            messages = [*messages[:-1], with_ending(messages[-1], f"{end} ")]
        text = self._with_fewest_marks_shown(messages, hider, render, style)
        if not is_first_reading():
            _refuse_dropped(messages, lambda others: render(hider.hide(others)))
        if leave_open:
            text, found, rest = text.rpartition(end)
            if not found:
                raise EmberError("the last message cannot be continued: the chat template drops it")
            text = text if rest.startswith(" ") else text.rstrip()  # The template trims it.
        return text

    def _with_fewest_marks_shown(
        self,
        messages: Messages,
        hider: _Hider,
        render: Callable[[Messages], str],
        style: Style | None,
    ) -> str:
        """The template sees only those of the assistant's control tokens that it acts on.

        It also sees a thought's tags there, and in a system message, which may ask for them.
        """
        tags = {*style.marks} if style and not style.answers else set()

        def showing(shown: set[str]) -> str:
            by_role = {"assistant": shown | tags, "system": tags}
            return render([hider.hide(m, by_role.get(m["role"], ())) for m in messages])

        answers = str([m.get("content") for m in messages if m["role"] == "assistant"])
        found = () if style else self._control.findall(answers)
        shown = {token for token in found if token in self.source}
        text = showing(shown)
        for token in sorted(shown):
            if hider.restore(other := showing(shown - {token})) == hider.restore(text):
                shown, text = shown - {token}, other
        return text


def _refuse_dropped(messages: Messages, render: Callable[[Messages], str]) -> None:
    """Many templates pass over a role that they do not know, or a second system message."""
    doubtful = [m["role"] not in ("user", "assistant") and whole_text(m) for m in messages]
    if not (marks := {number: new_mark() for number, is_so in enumerate(doubtful) if is_so}):
        return
    text = render([with_ending(m, marks[n]) if n in marks else m for n, m in enumerate(messages)])
    for number, mark in marks.items():
        if mark not in text:
            raise EmberError(
                f"this model's chat template drops message {number}, whose role is "
                f"{messages[number]['role']!r}: put its text in a message of the user's"
            )
