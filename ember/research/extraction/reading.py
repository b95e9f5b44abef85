"""A sample's prompt as tokens, with the text that they spell."""

from collections.abc import Iterator, Mapping
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

from ember import EmberError, Model
from ember.errors import check_ids
from ember.formats.prompt_fields import GivenPrompt, in_chat, is_conversation
from ember.research.extraction.settings import Settings


class Read(NamedTuple):
    given: GivenPrompt
    ids: list[int]
    #: What the ids spell. In a chat, that includes the template's text.
    text: str
    #: Each token's span of bytes in `text`.
    offsets: list[tuple[int, int]]
    #: How many tokens, such as a BOS, were put before a prompt that is text.
    n_added: int = 0
    #: The whole conversation, if it is one.
    messages: list[Any] | None = None


def chat_ids(model: Model, messages: list[Any]) -> list[int]:
    """As `model.encode`, but of any length."""
    return model.tokenize_chat(messages, messages[-1].get("role") != "assistant")


def read_prompt(model: Model, given: GivenPrompt, settings: Settings) -> Read:
    prompt = in_chat(given, settings.system) if settings.in_chat else given
    messages = list(prompt) if is_conversation(prompt) else None
    if settings.window is None:
        ids = model.encode(prompt)
    elif isinstance(prompt, str):
        ids = model.tokenize(prompt)
    else:
        ids = chat_ids(model, messages) if messages else check_ids(prompt, model.info.vocab_size)
    if any(type(token) is not int for token in ids):
        raise EmberError("a run directory cannot hold a prompt with an image, a clip or rows")
    if isinstance(prompt, str):
        if not (located := model.tokenizer.byte_offsets(prompt)):
            raise EmberError("the prompt has no tokens")
        n_added = len(ids) - len(located)
        return Read(given, ids, prompt, [(0, 0)] * n_added + [span for _, span in located], n_added)
    pieces = model.tokenizer.token_bytes(ids)
    offsets = list(pairwise(accumulate(map(len, pieces), initial=0)))
    return Read(given, ids, b"".join(pieces).decode(errors="replace"), offsets, 0, messages)


class Passage(NamedTuple):
    """A message's text, or that of one of its parts."""

    text: str
    message: int
    part: int | None

    def replaced(self, messages: list[Any], text: str) -> list[Any]:
        content: Any = text
        if self.part is not None:
            content = list(messages[self.message]["content"])
            content[self.part] = {"type": "text", "text": text}
        changed = list(messages)
        changed[self.message] = {**messages[self.message], "content": content}
        return changed


def own_passages(read: Read) -> Iterator[Passage]:
    """Of the sample's own messages: not of the template, nor of a system message given for all."""
    messages = read.messages or []
    n_own = 1 if isinstance(read.given, str) else len(read.given)
    for index in range(len(messages))[-n_own:]:
        if isinstance(content := messages[index].get("content"), str):
            yield Passage(content, index, None)
        for number, part in enumerate(content if isinstance(content, list) else ()):
            if isinstance(text := part.get("text") if isinstance(part, Mapping) else part, str):
                yield Passage(text, index, number)
