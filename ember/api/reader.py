"""The front door: text, ids, chats, media, answers and rows of a file become tokens only here."""

from __future__ import annotations

import copy
import weakref
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property, partial
from itertools import accumulate, chain, pairwise
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol, Self, runtime_checkable

from ember.api.prompts import (
    Answer,
    Positions,
    Prompt,
    Prompts,
    as_batch,
    fitting,
    has_chunks,
    is_id,
    is_one_prompt,
    kind_of,
    refuse_a_batch,
    row_tokens,
)
from ember.errors import (
    EmberError,
    TooLong,
    check_ids,
    is_many,
    naming,
    require_instance,
)
from ember.experiments.per_prompt import PerPrompt
from ember.formats.gguf_reader import GGUFFile
from ember.formats.given_prompts import (
    GivenPrompt,
    in_chat,
    is_conversation,
    parse_ids,
    require_plain_list,
)
from ember.formats.ollama import in_standard_form
from ember.media.medium import IMAGE_SLOT, Medium
from ember.plan.plan import ModelInfo, context_advice
from ember.readings import is_first_reading
from ember.text.contents import Messages, check_messages, role_of
from ember.text.encoded import Chat, Encoded, PromptPart
from ember.text.roles import ChatIds, Conversation, Role, Turns, in_place_of
from ember.text.thoughts import TEMPLATE_KEY
from ember.text.tokenizer import Tokenizer, vocabulary_of, with_bos, with_bos_rule

if TYPE_CHECKING:
    from ember.api.projector import Projector
    from ember.formats.ollama_store import OllamaChats
    from ember.formats.rows import Row
    from ember.text.answers import Answered
    from ember.text.chat import ChatTemplate

_PIECE = 1 << 14  # A long text is tokenized in pieces of this size, to see that it cannot fit.
_TOKENS_PER_CUT = 64  # Far more than cutting a text in two can add.


class Form(NamedTuple):
    """What is made of a text that a flag or a row gives: a user's message, or ids."""

    chat: bool = False
    system: str | None = None
    ids: bool = False

    def prompt_of(self, given: GivenPrompt) -> GivenPrompt:
        if self.ids and isinstance(given, str):
            return parse_ids(given)
        return in_chat(given, self.system) if self.chat or self.system is not None else given


@runtime_checkable
class HasAnswers(Protocol):
    """A built-in metric, whose answers may be text."""

    def read(
        self, reader: Reader, cases: Sequence[Sequence[Encoded]]
    ) -> tuple[list[list[list[int]]], Self]: ...


def _is_begun(messages: Messages) -> bool:
    """Whether the last message is a reply that the model can go on with."""
    last = messages[-1]
    return role_of(last) == "assistant" and not last.get("tool_calls")


class Reader:
    """Reads every form of prompt for one model, with its tokenizer, template and projector."""

    def __init__(
        self,
        file: GGUFFile,
        info: ModelInfo,
        projector: Projector | None,
        ollama_chats: OllamaChats | None = None,
    ) -> None:
        self._file, self._info, self._projector = file, info, projector
        #: What Ollama would do with a chat, if the model was named as one of Ollama's.
        self.ollama_chats = ollama_chats
        #: A tokenizer in place of the file's own, or that one with another rule for the BOS.
        self.given_tokenizer: Tokenizer | None = None

    def with_tokenizer(self, tokenizer: Tokenizer | None) -> Self:
        other = copy.copy(self)
        other.use(tokenizer)
        return other

    def with_bos(self, bos: bool | None) -> Self:
        """This reader, but it puts a BOS before every text, or none. None changes nothing."""
        return self if bos is None else self.with_tokenizer(with_bos_rule(self.tokenizer, bos))

    def use(self, tokenizer: Tokenizer | None) -> None:
        self.given_tokenizer = tokenizer
        for name in ("template", "_tool_template", "_image_slot"):  # These hold the old one.
            vars(self).pop(name, None)

    @property
    def tokenizer(self) -> Tokenizer:
        return self.given_tokenizer or self._own_tokenizer

    @cached_property
    def _own_tokenizer(self) -> Tokenizer:
        return Tokenizer(self._file)

    @cached_property
    def template(self) -> ChatTemplate:
        from ember.text.chat import ChatTemplate

        metadata = in_standard_form(self._file).metadata
        if self.ollama_chats and TEMPLATE_KEY not in metadata:
            self.ollama_chats.refuse_format(self._file.path)
        return ChatTemplate(metadata, self.tokenizer)

    @property
    def is_for_chats(self) -> bool:
        """Whether the model has a format for chats, be it one that ember cannot follow."""
        if self.ollama_chats:  # A base model of Gemma 3 is lent Google's template too.
            return self.ollama_chats.has_format or TEMPLATE_KEY in self._file.metadata
        return TEMPLATE_KEY in in_standard_form(self._file).metadata

    def refuse_other_chat(self, messages: Messages) -> None:
        """Refuse a chat to which Ollama would add messages that the template does not."""
        if self.ollama_chats is None:
            return
        has_own, template = role_of(messages[0]) == "system", self.template
        self.ollama_chats.refuse_additions(
            self._file.path, has_own, lambda others: template.text(others, {}, False)
        )

    @cached_property
    def _tool_template(self) -> ChatTemplate:
        from ember.text.chat import TOOL_TEMPLATE_KEY, ChatTemplate

        if TOOL_TEMPLATE_KEY not in self._file.metadata:
            return self.template
        return ChatTemplate(self._file.metadata, self.tokenizer, TOOL_TEMPLATE_KEY)

    @cached_property
    def unthinking(self) -> str:
        """A short chat's prompt with thinking switched off, or "" if the template makes none."""
        switched_off = {"add_generation_prompt": True, "enable_thinking": False}
        with suppress(EmberError):
            return self.template.text([{"role": "user", "content": "Hi"}], switched_off, False)
        return ""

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

    def shown(self, ids: Iterable[int]) -> str:
        return " ".join(map(repr, self.tokenizer.labels(ids)))

    # Prompts

    def one(
        self,
        prompt: Prompt | Encoded,
        answer: Answer | None = None,
        *,
        exact: bool = False,
        any_length: bool = False,
    ) -> Encoded:
        """A call's only prompt, followed by any answer. `exact` is as in `answered`.

        Unless the caller takes `any_length`, the tokens fit the context, and there is at least one.
        """
        refuse_a_batch(prompt)
        if not any_length:
            self.refuse_if_far_too_long([prompt, answer])
        read = self._read(prompt)
        if answer is not None:
            [ids], [after] = self.answered([read], [answer], exact=exact)
            whole = in_place_of(ids, ids + after)
            read = replace(read, ids=whole, prompt_length=len(ids), typed=None)
        if not any_length:
            fitting(read.ids, self._info)
        return read

    def many(
        self, prompts: Iterable[Prompt | Encoded], name: str = "prompts", any_length: bool = False
    ) -> list[Encoded]:
        """A batch, in which an item that is a list of texts can only be one prompt's chunks."""
        each = []
        for index, prompt in enumerate(as_batch(prompts)):
            with naming(f"{name}[{index}]"):
                if not any_length:
                    self.refuse_if_far_too_long(prompt)
                each.append(read := self._read(prompt))
                if not any_length:
                    fitting(read.ids, self._info)
        return each

    def one_or_many(
        self, prompts: Prompts | Encoded, name: str = "prompts", any_length: bool = False
    ) -> list[Encoded]:
        """One prompt or a batch. To the research jobs, a list of texts is a list of prompts."""
        require_plain_list(prompts, name)
        if isinstance(prompts, str | Encoded):
            return self.many([prompts], name, any_length)
        if not (items := list(prompts) if is_many(prompts) else []):
            raise EmberError(f"{name} must hold at least one prompt")
        return self.many([items] if is_one_prompt(items) else items, name, any_length)

    def pairs(
        self, clean: Prompts | Encoded, corrupt: Prompts | Encoded
    ) -> list[tuple[Encoded, Encoded]]:
        good, bad = self.one_or_many(clean, "clean"), self.one_or_many(corrupt, "corrupt")
        if len(good) != len(bad):
            raise EmberError(f"there are {len(good)} clean prompts, but {len(bad)} corrupt ones")
        for index, pair in enumerate(zip(good, bad, strict=True)):
            with naming(f"pair {index}"):
                self.require_pair(pair[0].ids, pair[1].ids)
        return list(zip(good, bad, strict=True))

    def require_pair(self, clean: list[int], corrupt: list[int]) -> None:
        if len(clean) != len(corrupt):
            raise EmberError(
                f"the clean prompt has {len(clean)} tokens, {self.shown(clean)}, but the corrupt "
                f"one has {len(corrupt)}, {self.shown(corrupt)}"
            )

    def row(self, row: Row, field: str, form: Form, *, any_length: bool = False) -> Encoded:
        """The prompt in one field of a file's row."""
        from ember.formats.prompt_fields import prompt_in

        given = prompt_in(row, field, form.ids)
        with naming(row.where):
            return self.one(form.prompt_of(given), any_length=any_length)

    def positions(
        self, given: Positions, prompts: Sequence[list[int]], answers: Sequence[Sequence[int]] = ()
    ) -> list[list[int]]:
        """Each prompt's positions, counted from 0, in the order given.

        A slice or a role may go on into the `answers`, which are read after the prompts.
        """
        from ember.text.regions import select

        if isinstance(given, Iterator):
            given = list(given)
        each = given.values if isinstance(given, PerPrompt) else [given] * len(prompts)
        if len(each) != len(prompts):
            raise EmberError(f"there are {len(prompts)} prompt(s), but positions for {len(each)}")
        found = []
        for number, (own, ids) in enumerate(zip(each, prompts, strict=True)):
            try:
                found.append(select(own, ids, answers[number] if answers else ()))
            except EmberError as error:
                tokens = "" if isinstance(own, Role) else f", {self.shown(ids):.300}"
                raise EmberError(f"prompt {number}{tokens}: {error}") from error
        return found

    def _encoded(self, ids: list[int], kind: str, **known: Any) -> Encoded:
        known = {"chunks": [PromptPart(kind, range(len(ids)))]} | known
        return Encoded(ids, len(ids), lambda: self.tokenizer, **known)

    def _read(self, prompt: Any) -> Encoded:
        """Read any form of prompt. No BOS is put before ids or rows."""
        if isinstance(prompt, Encoded):
            return prompt
        if isinstance(prompt, Mapping) and "role" in prompt:
            return self.chat([prompt])
        require_plain_list(prompt, "a prompt")
        if isinstance(prompt, set | frozenset):
            raise EmberError("a prompt cannot be a set, which has no order: give a list")
        if is_conversation(prompt):
            return self.chat(prompt)
        if isinstance(prompt, str):
            ids = check_ids(self.tokenize(prompt), self._info.vocab_size)
            read = self._encoded(ids, "text", typed=prompt)
        elif has_chunks(prompt):
            each = list(map(self._chunk_ids, prompt))
            ids = own = check_ids(chain.from_iterable(each), self._info.vocab_size)
            if isinstance(prompt[0], str | Medium):
                ids = with_bos(self.tokenizer, own)
            starts = accumulate(map(len, each), initial=len(ids) - len(own))
            spans = (range(*ends) for ends in pairwise(starts))
            read = self._encoded(ids, "", chunks=list(map(PromptPart, map(kind_of, prompt), spans)))
        else:
            ids = in_place_of(prompt, check_ids(prompt, self._info.vocab_size), self)
            read = self._encoded(ids, "ids")
        self.refuse_bare_placeholders(read.ids)
        return read

    def _chunk_ids(self, chunk: Any) -> list[int]:
        if (kind := kind_of(chunk)) == "ids":
            return self._given_ids(chunk)
        return row_tokens(chunk, self._info) if kind == "rows" else self.tokenize(chunk, False)

    def _given_ids(self, given: Any) -> list[int]:
        return check_ids([given] if is_id(given) else given, self._info.vocab_size)

    def refuse_bare_placeholders(self, ids: list[int]) -> None:
        if self._projector is None or is_first_reading():
            return
        slot = self._image_slot  # A token with its image is a RowToken, and no plain int.
        if slot is not None and any(type(token) is int and token == slot for token in ids):
            raise EmberError(
                f"the prompt has {IMAGE_SLOT} tokens without an image. Put the ember.Image in the "
                "prompt, or give the list of tokens itself: an array or a copy as ints drops it"
            )
        self._projector.refuse_bare_audio(ids)

    def refuse_if_far_too_long(self, given: object, limit: int | None = None) -> None:
        """Refuse a huge text without tokenizing all of it, which for 8 MB takes 15 s and 1.5 GB.

        `given` is a text, or a prompt or messages that hold texts. The count is rough, so a text
        that is only a little too long passes here, and is refused once it is tokenized.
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
                    raise TooLong(
                        f"the tokens of {len(given):,} characters do not fit the context of {limit}"
                        + context_advice(self._info, limit)
                    )

    # Chats

    def chat(
        self,
        messages: Messages,
        variables: Mapping[str, Any] | None = None,
        new_turn: bool | None = None,
        continuing: bool | None = None,
    ) -> Encoded:
        """A conversation, of any length. A last message of the assistant's is continued.

        `new_turn` is add_generation_prompt, and `continuing` is continue_final_message. Giving
        either of them closes that message, unless `continuing` is True.
        """
        check_messages(messages)
        self.refuse_other_chat(messages)
        require_instance("variables", {} if variables is None else variables, Mapping, "a dict")
        given = dict(variables or {})
        if "messages" in given:
            raise EmberError("messages is an argument of its own, and cannot be a variable")
        new_turn = _either(given, "add_generation_prompt", new_turn)
        continuing = _either(given, "continue_final_message", continuing)
        if new_turn and continuing:
            raise EmberError("give add_generation_prompt or continue_final_message, not both")
        if new_turn is None and continuing is None:
            continuing = _is_begun(messages)
        opens = not continuing if new_turn is None else new_turn
        render = partial(self._render, variables=given, new_turn=opens, continuing=bool(continuing))
        ids = check_ids(render(messages), self._info.vocab_size)
        self.refuse_bare_placeholders(ids)
        # The messages are copied, since a caller may add to them and use these ids later.
        asked = hash(tuple(ids)), list(map(dict, messages)), given, new_turn, continuing
        ids = ChatIds(ids, Conversation({}, asked, weakref.ref(self)))
        chat = Chat(messages, render, opens, self.unthinking, bool(continuing))
        return self._encoded(ids, "text", chat=chat)

    def turns(self, asked: Any) -> Turns:
        """Where the messages are in the chat that was `asked` for."""
        from ember.text.turns import turns_in

        hashed, *arguments = asked
        if hash(tuple((read := self.chat(*arguments)).ids)) != hashed:
            raise EmberError("this model gives the chat other ids: give its messages, not its ids")
        return turns_in(read)

    def _render(
        self, messages: Messages, variables: dict[str, Any], new_turn: bool, continuing: bool
    ) -> list[int]:
        template = self.template if variables.get("tools") is None else self._tool_template
        from ember.media.messages import set_media_aside

        plain, inserts = set_media_aside(messages, template.source, self.tokenize)
        return template.encode(
            plain, variables | {"add_generation_prompt": new_turn}, inserts, continuing
        )

    # Answers

    def answered(
        self,
        prompts: Sequence[Encoded],
        answers: Sequence[Answer],
        *,
        single: bool = False,
        exact: bool = False,
        advice: str = "log_probability (--metric log-probability) takes longer answers",
    ) -> Answered:
        """Tokenize answers that follow one prompt, or both prompts of a pair.

        A prompt's last tokens change where its text and the answers' are tokenized as one, if all
        of them agree on how. With `single`, each answer must be one token, and only spaces move
        between a prompt and its answers. With `exact`, no space is added to an answer.
        `advice` ends the error for an answer that is too long.
        """
        from ember.text.answers import Answered, join_answers

        ids = [prompt.ids for prompt in prompts]
        texts = [answer for answer in answers if isinstance(answer, str)]
        if texts:
            may_change = len(texts) == len(answers) and all(p.ends_in_text for p in prompts)
            joined, of_texts = join_answers(prompts, texts, may_change, single, exact)
            ids = list(map(in_place_of, ids, joined))
        found = [
            of_texts.pop(0) if isinstance(answer, str) else self._given_ids(answer)
            for answer in answers
        ]
        for answer, own in zip(answers, found, strict=True):
            self.refuse_bare_placeholders(own)
            if single and len(own) > 1:
                labels = self.tokenizer.labels(own)
                if len(own) == 2 and labels[0].isspace():
                    advice = "end the prompt with the space, and leave it off the answer"
                raise EmberError(
                    f"the answer {answer!r:.100} must be one token, but it is {labels}: {advice}"
                )
        return Answered(ids, found)


def _either(variables: dict[str, Any], name: str, argument: bool | None) -> bool | None:
    """An argument that may also stand among a template's variables, as it does in transformers."""
    other = variables.pop(name, argument)
    if argument is not None and other != argument:
        raise EmberError(f"{name} is {argument}, but {other!r} among the variables: give it once")
    return None if other is None else bool(other)
