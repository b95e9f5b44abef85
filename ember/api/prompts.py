"""Turns what a caller gives as a prompt into one model's token ids."""

from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from itertools import accumulate, chain, pairwise
from pathlib import Path
from typing import Any, NamedTuple, SupportsIndex

import numpy as np
from numpy.typing import NDArray

from ember.api.projector import Projector
from ember.errors import EmberError, check_ids, is_many, require_instance, warn
from ember.formats.gguf_reader import GGUFFile
from ember.formats.records import require_plain_list
from ember.formats.tokenizer_json import read_tokenizer_json
from ember.media.medium import Medium
from ember.media.messages import set_media_aside
from ember.media.prepared import IMAGE_SLOT
from ember.plan.plan import ModelInfo, context_advice
from ember.plan.values import Floats
from ember.row_tokens import GivenRows, RowToken, shared_length
from ember.text.chat import TOOL_TEMPLATE_KEY, ChatTemplate
from ember.text.contents import Messages, check_messages
from ember.text.tokenizer import Tokenizer, vocabulary_of, with_bos

Prompt = str | Iterable[int] | Messages | Sequence[str | int | Iterable[int] | Medium | Floats]
"""Text, token ids, a conversation's messages, or a list of chunks.

A chunk is text, ids, an image, a clip or an array of embedding rows.
"""

_PIECE = 1 << 14  # characters of a long text that are tokenized at once, to see that it cannot fit
_TOKENS_PER_CUT = 64  # Far more than cutting a text in two can add.


class Tokens(NamedTuple):
    ids: list[int]
    #: The positions of each chunk of the prompt. A BOS before a list of chunks belongs to none.
    chunks: list[range]


def is_id(item: object) -> bool:
    return isinstance(item, SupportsIndex) and not getattr(item, "ndim", 0)


def check_prompt(ids: object, info: ModelInfo, used: int, n_ctx: int) -> list[int]:
    """The ids as a list, checked against the vocabulary and the room left after `used` tokens."""
    tokens = check_ids(ids, info.vocab_size)
    if not tokens:
        raise EmberError("the prompt is empty: there must be at least one token")
    if used + len(tokens) > n_ctx:
        held = f" after the {used} that it holds" if used else ""
        advice = context_advice(info, n_ctx)
        raise EmberError(f"{len(tokens)} tokens do not fit the context of {n_ctx}{held}{advice}")
    return tokens


def row_tokens(rows: NDArray[Any], info: ModelInfo) -> list[int]:
    """Tokens that stand for one embedding row, [hidden], or for several. Their id is 0."""
    if rows.ndim not in (1, 2) or rows.shape[-1] != info.hidden_size:
        raise EmberError(
            f"embedding rows must have width {info.hidden_size}, not shape {rows.shape}"
        )
    source = GivenRows(np.array(rows, np.float32, ndmin=2))
    return [RowToken(0, source, index) for index in range(len(source.values))]


def as_batch(prompts: Iterable[Prompt]) -> list[Prompt]:
    if _is_conversation(prompts) or (not is_many(prompts) and not isinstance(prompts, bytes)):
        raise EmberError("a batch is a list of prompts, not one prompt")
    require_plain_list(prompts, "a batch")
    return list(prompts)


def _is_conversation(prompt: object) -> bool:
    return isinstance(prompt, list | tuple) and bool(prompt) and isinstance(prompt[0], Mapping)


def _has_chunks(prompt: object) -> bool:
    kinds = (str, Medium, list, tuple, range, np.ndarray)
    return isinstance(prompt, list | tuple) and any(isinstance(item, kinds) for item in prompt)


def _doubt_chunks(prompt: object) -> None:
    """Warn if the chunks of one prompt look like a batch of prompts."""
    if not isinstance(prompt, list | tuple) or len(prompt) < 2:
        return
    are_ids = (
        isinstance(item, list | tuple | range)
        or (isinstance(item, np.ndarray) and item.ndim == 1 and item.dtype.kind in "iu")
        for item in prompt
    )
    if all(isinstance(item, str) for item in prompt) or all(are_ids):
        warn(
            f"these {len(prompt)} items are joined into one prompt. For {len(prompt)} prompts, use "
            "run_batch or a loop. For one, join them yourself, or use run_batch([items])"
        )


class PromptReader:
    """Reads every form of prompt for one model, with its tokenizer, template and projector."""

    def __init__(self, file: GGUFFile, info: ModelInfo, projector: Projector | None) -> None:
        self._file, self._info, self._projector = file, info, projector
        #: One to use in place of the file's own.
        self.given_tokenizer: Tokenizer | None = None

    def use_tokenizer_json(self, path: Path) -> None:
        parsed = read_tokenizer_json(path, self._info.vocab_size)
        self.given_tokenizer = Tokenizer(self._file, parsed)

    @property
    def tokenizer(self) -> Tokenizer:
        return self.given_tokenizer or self._own_tokenizer

    @cached_property
    def _own_tokenizer(self) -> Tokenizer:
        return Tokenizer(self._file)

    @cached_property
    def template(self) -> ChatTemplate:
        return ChatTemplate(self._file.metadata, self.tokenizer)

    @cached_property
    def _tool_template(self) -> ChatTemplate:
        if TOOL_TEMPLATE_KEY not in self._file.metadata:
            return self.template
        return ChatTemplate(self._file.metadata, self.tokenizer, TOOL_TEMPLATE_KEY)

    @cached_property
    def _image_slot(self) -> int | None:
        if self._projector is None or self._projector.encoder.plan.tower != "vision":
            return None
        tokens = vocabulary_of(self.tokenizer).tokens
        return tokens.index(IMAGE_SLOT) if IMAGE_SLOT in tokens else None

    def tokenize(
        self, text: str | Medium, add_bos: bool | None = None, special: bool = True
    ) -> list[int]:
        if not isinstance(text, Medium):
            return self.tokenizer.encode(text, add_bos=add_bos, special=special)
        if self._projector is None:
            raise EmberError(f"{text} needs the model's projector: name its file as mmproj")
        return self._projector.tokens(text, self.tokenizer)

    def refuse_if_far_too_long(self, given: object, limit: int | None = None) -> None:
        """Refuse a huge text without tokenizing all of it, which for 8 MB takes 15 s and 1.5 GB.

        `given` is a text, or a prompt or messages that hold texts. The count is rough, so a text
        that is only a little too long passes here, and `check_prompt` refuses it.
        """
        limit = limit or self._info.context_length
        if isinstance(given, Mapping):
            if given.get("role") != "assistant":  # A template may drop an answer's thoughts.
                self.refuse_if_far_too_long(given.get("content", given.get("text")), limit)
        elif isinstance(given, list | tuple):
            for item in given:
                if type(item) is not int:
                    self.refuse_if_far_too_long(item, limit)
        elif isinstance(given, str) and len(given) > max(limit, 4 * _PIECE):
            count = 0
            for start in range(0, len(given), _PIECE):
                with suppress(EmberError):  # Tokenizing the whole says where it is not Unicode.
                    count += len(self.tokenize(given[start : start + _PIECE], False))
                if (count := count - _TOKENS_PER_CUT) > limit:
                    raise EmberError(
                        f"the tokens of {len(given):,} characters do not fit the context of {limit}"
                        + context_advice(self._info, limit)
                    )

    def _chunk_ids(self, chunk: object) -> list[int]:
        if isinstance(chunk, str | Medium):
            return self.tokenize(chunk, add_bos=False)
        if isinstance(chunk, np.ndarray) and chunk.dtype.kind == "f":
            return row_tokens(chunk, self._info)
        return check_ids([chunk] if is_id(chunk) else chunk, self._info.vocab_size)

    def _of_any_length(self, prompt: Any) -> tuple[object, list[range]]:
        """A prompt's ids, not yet checked, and its chunks. No BOS is put before ids or rows."""
        require_plain_list(prompt, "a prompt")
        if isinstance(prompt, set | frozenset):
            raise EmberError("a prompt cannot be a set, which has no order: give a list")
        if _is_conversation(prompt):  # One that ends with an answer is taken as it stands.
            check_messages(prompt)
            return self.read_chat(prompt, {}, prompt[-1]["role"] != "assistant", None), []
        if not _has_chunks(prompt):
            return self.tokenize(prompt) if isinstance(prompt, str) else prompt, []
        each = list(map(self._chunk_ids, prompt))
        ids = own = list(chain.from_iterable(each))
        if isinstance(prompt[0], str | Medium):
            ids = with_bos(self.tokenizer, own)
        starts = accumulate(map(len, each), initial=len(ids) - len(own))
        return ids, [range(*ends) for ends in pairwise(starts)]

    def read(self, prompt: Prompt) -> Tokens:
        """Read a call's only prompt, with a warning if it looks like a batch."""
        _doubt_chunks(prompt)
        return self.read_one_of_many(prompt)

    def read_one_of_many(self, prompt: Prompt) -> Tokens:
        self.refuse_if_far_too_long(prompt)
        tokens, chunks = self._of_any_length(prompt)
        ids = check_prompt(tokens, self._info, 0, self._info.context_length)
        slot = self._image_slot  # A token with its image is a RowToken, and no plain int.
        if slot is not None and any(type(token) is int and token == slot for token in ids):
            warn(
                f"the prompt has {IMAGE_SLOT} tokens without an image, which run as they are. "
                "An array or a copy as ints drops the image: give the list of tokens itself"
            )
        if self._projector is not None:
            self._projector.doubt_bare_audio(ids)
        return Tokens(ids, chunks or [range(len(ids))])

    def read_each(self, prompts: Iterable[Prompt]) -> list[Tokens]:
        return list(map(self.read_one_of_many, as_batch(prompts)))

    def read_chat(
        self,
        messages: Messages,
        variables: Mapping[str, Any],
        new_turn: bool | None,
        continuing: bool | None,
    ) -> list[int]:
        """`new_turn` is add_generation_prompt, and `continuing` is continue_final_message."""
        check_messages(messages)
        require_instance("variables", variables, Mapping, "a dict")
        if new_turn and continuing:
            raise EmberError("give add_generation_prompt or continue_final_message, not both")
        if new_turn is None and continuing is None and messages[-1]["role"] == "assistant":
            warn(
                "the last message is the assistant's, so its turn is closed and a new one begins. "
                "continue_final_message=True goes on with its text, and False keeps this reading"
            )
        opens = not continuing if new_turn is None else new_turn
        if "messages" in variables or variables.get("add_generation_prompt", opens) != opens:
            warn(
                "messages and add_generation_prompt are ignored among the variables: give them as "
                "arguments of tokenize_chat"
            )
        template = self.template if variables.get("tools") is None else self._tool_template
        plain, inserts = set_media_aside(messages, template.source, self.tokenize)
        given = {**variables, "add_generation_prompt": opens}
        return template.encode(plain, given, inserts, bool(continuing))

    def to_score(self, prompt: Prompt, continuation: Prompt | None) -> tuple[list[int], int]:
        """The ids of both texts, however many, and the position of the first one to be scored."""
        size = self._info.vocab_size
        _doubt_chunks(prompt)
        ids = check_ids(self._of_any_length(prompt)[0], size)
        if continuation is None:
            return ids, 1
        if not isinstance(continuation, str):
            return ids + check_ids(continuation, size), len(ids)
        if not isinstance(prompt, str):
            return ids + check_ids(self.tokenizer.encode_continuation(continuation), size), len(ids)
        joined = check_ids(self.tokenize(prompt + continuation), size)
        return joined, shared_length(ids, joined)
