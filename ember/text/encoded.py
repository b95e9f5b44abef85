"""A prompt as tokens, with what is known of where they came from."""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

from ember.errors import EmberError, whole_number
from ember.row_tokens import shared_length
from ember.text.contents import Messages, new_mark, role_of
from ember.text.roles import in_place_of
from ember.text.tokenizer import Tokenizer
from ember.text.words import cuts_a_word, in_a_word


class PromptPart(NamedTuple):
    """The `name` is "text", "ids", "rows", "image", "audio", "answer", or a message's role."""

    name: str
    positions: range


class Occurrence(NamedTuple):
    """One occurrence of a text: its bytes in `Encoded.text`, and the tokens that spell it."""

    span: tuple[int, int]
    positions: list[int]


class Chat(NamedTuple):
    messages: Messages
    #: Gives the ids of other messages, with the template's variables that these had. It takes the
    #: keywords `new_turn` and `continuing`, whose defaults are this chat's.
    render: Callable[..., list[int]]
    #: Whether the chat ends by opening the assistant's turn.
    new_turn: bool
    #: See `Reader.unthinking`.
    unthinking: str
    #: Whether the chat ends in the last message's text, which the model goes on with.
    is_continued: bool


@dataclass(frozen=True, eq=False)
class Encoded:
    """What the front door makes of a prompt. Only `ids` is computed before it is asked for."""

    #: The prompt's tokens, and then any answer's. Those of an image or a clip carry their rows.
    ids: list[int]
    #: Position -1 is the last before this one. Later rows count as decode.
    prompt_length: int
    #: Gives the tokenizer, which a prompt of ids may never need.
    get_tokenizer: Callable[[], Tokenizer] = field(repr=False)
    #: A part for each chunk. A BOS before a list of chunks belongs to none.
    chunks: Sequence[PromptPart] = ()
    #: The text that was tokenized, if the prompt was a text.
    typed: str | None = None
    chat: Chat | None = None

    @property
    def prompt_ids(self) -> list[int]:
        """The ids without any answer's. A chat's know its turns."""
        return in_place_of(self.ids, self.ids[: self.prompt_length])

    @property
    def ends_in_text(self) -> bool:
        """Whether the last tokens were made of text. Those that were given as ids never change."""
        return self.chat is not None or self.chunks[-1].name == "text"

    @property
    def has_bos(self) -> bool:
        return self.ids[:1] == [self.get_tokenizer().bos_id]

    @cached_property
    def _bytes(self) -> tuple[bytes, list[tuple[int, int]], int]:
        """The text, each token's span in it, and how many tokens were put before it."""
        if self.typed is None:
            pieces = self.get_tokenizer().token_bytes(self.ids)
            return b"".join(pieces), list(pairwise(accumulate(map(len, pieces), initial=0))), 0
        spans = [span for _, span in self.get_tokenizer().byte_offsets(self.typed)]
        n_added = len(self.ids) - len(spans)
        return self.typed.encode(), [(0, 0)] * n_added + spans, n_added

    @property
    def spelled(self) -> bytes:
        """The bytes of `text`."""
        return self._bytes[0]

    @property
    def text(self) -> str:
        """What was typed, or else what the ids spell. In a chat, that has the template's text."""
        return self.spelled.decode(errors="replace")

    @property
    def offsets(self) -> list[tuple[int, int]]:
        """Each token's span of bytes in `text`."""
        return self._bytes[1]

    @property
    def n_added(self) -> int:
        """How many tokens, such as a BOS, were put before a prompt that is a text."""
        return self._bytes[2]

    @property
    def parts(self) -> list[PromptPart]:
        """The chunks, or the texts of a chat's messages, and then any answer."""
        parts = list(self.chunks)
        if self.chat is not None:
            parts = [
                PromptPart(role_of(self.chat.messages[number]), range(own[0], own[-1] + 1))
                for number, start, end in self.passages
                if (own := self.tokens_at(start, end))
            ]
        if self.prompt_length < len(self.ids):
            parts.append(PromptPart("answer", range(self.prompt_length, len(self.ids))))
        return parts

    def space_before_reply(self) -> str | None:
        """The space that the template writes before a reply, if this prompt opens one."""
        if self.chat is None or not self.chat.new_turn:
            return None
        reply = {"role": "assistant", "content": (mark := new_mark())}
        try:
            ids = self.chat.render([*self.chat.messages, reply], new_turn=False, continuing=True)
        except EmberError:  # Some templates take no second reply in a row.
            return ""
        before = b"".join(self.get_tokenizer().token_bytes(ids)).removesuffix(mark.encode())
        return " " if before == self.spelled + b" " else ""

    def select(self, positions: object) -> list[int]:
        """Turn any form of positions in the prompt into a list, counted from 0."""
        from ember.text.regions import select

        return select(positions, self.prompt_ids)

    def refuse_first_position(self, positions: Sequence[int], taken_for: str) -> None:
        """Refuse to let the row of position 0 stand for a word or for a prompt."""
        if 0 in positions:
            [token] = self.get_tokenizer().labels(self.ids[:1])
            advice = "put some text before it"
            if not self.has_bos and self.get_tokenizer().bos_id is not None:
                advice = f"load the model with bos=True (--bos), or {advice}"
            raise EmberError(
                f"{token!r} is at position 0, where a model parks its attention and the values are "
                f"much the same for any token, so that row cannot be {taken_for}: {advice}"
            )

    # Finding a text

    def find(self, text: str, occurrence: int | None = None, word_parts: bool = False) -> list[int]:
        """The positions of every occurrence, or of one: 1 is the first, and -1 the last."""
        places = self.places(text, word_parts)
        if occurrence is not None:
            number = whole_number("occurrence", occurrence, -(2**31))
            if not 0 < abs(number) <= len(places):
                raise EmberError(
                    f"{text!r} occurs {len(places)} time(s), so the occurrence cannot be {number}: "
                    "count from 1, or back from -1"
                )
            places = [places[number - 1 if number > 0 else number]]
        return sorted({position for place in places for position in place.positions})

    def places(
        self, text: str, word_parts: bool = False, from_message: int | None = None
    ) -> list[Occurrence]:
        """Where `text` stands as whole words. There is at least one place.

        With `word_parts`, a text that is nowhere whole may be a part of a word or of a token. A
        chat's messages are searched before its template's text. With `from_message`, only the
        messages from that one on are searched.
        """
        if not isinstance(text, str) or not text:
            raise EmberError(f"expected some text to find, not {text!r}")
        scopes = [[(s, e) for number, s, e in self.passages if number >= (from_message or 0)]]
        if from_message is None or self.chat is None:
            scopes.append([(0, len(self.spelled))])
        found = [
            [each for span in scope for each in self._matches(text, *span)] for scope in scopes
        ]
        for matches in found:
            if whole := [span for span, is_whole in matches if is_whole]:
                return [self._place(text, span, word_parts) for span in whole]
        if not any(found):
            searched = b" ".join(self.spelled[slice(*span)] for span in scopes[-1])
            raise EmberError(
                f"{text!r} is not in the prompt {searched.decode(errors='replace')!r:.200}"
            )
        if not word_parts:
            raise _only_a_part(text, f"a word in the prompt {self.text!r:.200}")
        return [self._place(text, span, True) for span, _ in next(filter(None, found))]

    def _matches(self, text: str, start: int, end: int) -> Iterator[tuple[tuple[int, int], bool]]:
        """Each span of `text` among these bytes, and whether it cuts no word."""
        searched = self.spelled[start:end].decode(errors="surrogateescape")
        if text[0] == " " != searched[:1] and self._follows_a_space(start):
            searched, start = f" {searched}", start - 1
        whole_until = 0
        for match in re.finditer(f"(?={re.escape(text)})", searched):
            ends = match.start(), match.start() + len(text)
            if ends[0] >= whole_until:
                is_whole = not any(cuts_a_word(searched, at) for at in ends)
                whole_until = ends[1] if is_whole else whole_until
                first, last = (len(searched[:at].encode(errors="surrogateescape")) for at in ends)
                yield (max(start + first, 0), start + last), is_whole

    def _follows_a_space(self, at: int) -> bool:
        """Whether a template or SentencePiece has put a space before the text at this byte."""
        if at:
            return self.spelled[at - 1 : at] == b" "
        first = self.ids[self.n_added : self.n_added + 1]
        return b"".join(self.get_tokenizer().token_bytes(first)).startswith(b" ")

    def tokens_at(self, start: int, end: int) -> list[int]:
        return [i for i, (first, last) in enumerate(self.offsets) if first < end and start < last]

    def _place(self, text: str, span: tuple[int, int], word_parts: bool) -> Occurrence:
        if not (own := self.tokens_at(*span)):
            raise EmberError(f"no token covers {text!r}")
        whole, first, last = self.spelled, self.offsets[own[0]][0], self.offsets[own[-1]][1]
        beside = (whole[first : span[0]] + whole[span[1] : last]).decode(errors="ignore")
        if in_a_word(beside) and not word_parts:
            raise _only_a_part(text, f"the tokens {whole[first:last].decode(errors='replace')!r}")
        return Occurrence(span, own)

    @cached_property
    def passages(self) -> list[tuple[int, int, int]]:
        """For each text in a chat's messages: the message's number, and the text's bytes.

        The chat is rendered again with a mark for each text, which shows the template's own text.
        """
        if self.chat is None:
            return []
        mark, (whole, _, _) = new_mark(), self._bytes
        marked, texts = _with_marks(self.chat.messages, mark)
        frame = b"".join(self.get_tokenizer().token_bytes(self.chat.render(marked)))
        pieces = re.split(rb"%b(\d+?)%b" % (mark.encode(), mark.encode()), frame)
        at, found = 0, []
        for before, index, after in zip(pieces[::2], pieces[1::2], pieces[2::2], strict=False):
            number, text = texts[int(index)]
            at += shared_length(before, whole[at : at + len(before)])
            end = whole.find(after, at) if after.strip() else -1
            end = len(whole) if end < 0 else end
            # The text may stand again in a later message, so it must begin before `end`.
            if at <= (start := whole.find(core := text.strip().encode(), at)) <= end:
                at = start + len(core)
            else:  # The template has rewritten the text, as when it drops a thought.
                start, at = at, end
            found.append((number, start, at))
        return found


def _only_a_part(text: str, of: str) -> EmberError:
    return EmberError(
        f"{text!r} is only a part of {of}. Check its letter case, or accept a part with "
        "word_parts=True (--word-parts)"
    )


def _with_marks(messages: Messages, mark: str) -> tuple[Messages, list[tuple[int, str]]]:
    """The messages with a numbered mark for each text, and each mark's message and text."""
    texts: list[tuple[int, str]] = []

    def marked(number: int, content: Any) -> Any:
        if isinstance(content, list):
            return [marked(number, part) for part in content]
        if isinstance(content, Mapping) and isinstance(content.get("text"), str):
            return {**content, "text": marked(number, content["text"])}
        if not isinstance(content, str) or not content.strip():
            return content
        texts.append((number, content))
        return f"{mark}{len(texts) - 1}{mark}"

    changed = [{**m, "content": marked(i, m.get("content"))} for i, m in enumerate(messages)]
    return changed, texts
