"""The one rule by which a slice or a `Role` becomes positions, and how each is written down."""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ember.errors import EmberError, indices_in, whole_number
from ember.text.reply_parts import PartOfReply
from ember.text.roles import (
    ChatReader,
    Region,
    Role,
    Turns,
    conversation_of,
    refuse_misplaced_regions,
)
from ember.text.thoughts import style_of

_ENDLESS = 2**31
_SLICE = re.compile(r"(-?\d{1,9})?:(-?\d{1,9})?(?::(\d{1,9}))?")
_ROLE = re.compile(
    r"(?i)(?:(system|developer|user|assistant|tool)|role:([^:]+))"
    r"(?::(-?\d{1,9}))?(?::(thought|answer))?"
)


class Text(NamedTuple):
    """A prompt, and what a call reads after it."""

    prompt: Sequence[int]
    answer: Sequence[int] = ()
    #: As in `Lineup.begin`: how many tokens may be generated, 0 in scoring, and otherwise None.
    max_tokens: int | None = None
    #: Whether any prompt of the call has an answer.
    has_answers: bool = False

    @property
    def end(self) -> int:
        return len(self.prompt) + len(self.answer) + (self.max_tokens or 0)


class Found(NamedTuple):
    """A region's positions in one sequence: those in the prompt, and then the later ones."""

    listed: NDArray[np.int64]
    later: range = range(0)
    #: If there is a part, it chooses among the later positions, as their tokens become known.
    part: PartOfReply | None = None

    def see(self, positions: NDArray[Any], tokens: NDArray[Any]) -> None:
        if self.part is not None:
            for position, token in zip(positions.tolist(), tokens.tolist(), strict=True):
                self.part.see(position, token)

    def below(self, end: int) -> NDArray[np.int64]:
        """The positions that come before `end`, in rising order."""
        whole, later = self.listed, self.later
        if self.part is not None:
            whole = np.append(whole, np.array(self.part.positions, np.int64))
        elif later:
            whole = np.append(whole, np.arange(later.start, min(later.stop, end), later.step))
        return whole[: whole.searchsorted(end)]

    def ranks(self, positions: NDArray[Any]) -> NDArray[np.intp]:
        """For each position, how many of the region's come before it, or -1 if it is outside."""
        own = np.append(self.below(int(positions.max(initial=0)) + 1), _ENDLESS)
        ranks = np.searchsorted(own, positions)
        return np.where(own[ranks] == positions, ranks, -1)

    def first_from(self, start: int) -> int:
        """No position from `start` on comes before the one returned."""
        if (index := self.listed.searchsorted(start)) < len(self.listed):
            return int(self.listed[index])
        return max(start, self.later.start) if self.later and start < self.later.stop else _ENDLESS


def checked_slice(given: slice) -> slice:
    start, stop = (
        None if each is None else whole_number("each end of a slice", each, -_ENDLESS)
        for each in (given.start, given.stop)
    )
    step = None if given.step is None else whole_number("a slice's step", given.step, 1)
    first = start or 0
    if stop is not None and stop <= first and (first < 0 or stop >= 0):
        raise EmberError(f"{given!r} is empty: it ends at or before its start")
    return slice(start, stop, step)


def is_absolute(region: Region) -> bool:
    """Whether it has the same positions after any prompt."""
    return isinstance(region, slice) and min(region.start or 0, region.stop or 0) >= 0


def absolute(given: slice, length: int = 0) -> Found:
    """A slice that `is_absolute`, in a sequence whose prompt has this length."""
    whole = range(_ENDLESS)[given]
    inside = range(whole.start, min(whole.stop, length), whole.step)
    return Found(np.arange(inside.start, inside.stop, inside.step), whole[len(inside) :])


def find(region: Region, text: Text) -> Found:
    """The region in a text. One without any position there is refused."""
    if isinstance(region, Role):
        return _of_role(region, text)
    region, length = checked_slice(region), len(text.prompt)
    found = absolute(region, length) if is_absolute(region) else Found(np.arange(length)[region])
    if found.first_from(0) >= text.end:
        later = f", and at most {text.end - length} after them" if text.end > length else ""
        raise EmberError(f"{region!r} is empty, since the prompt has {length} token(s){later}")
    return found


def select(positions: object, prompt: Sequence[int], answer: Sequence[int] = ()) -> list[int]:
    """List any form of positions, counted from 0. Only a region reaches into the `answer`."""
    if not isinstance(positions, Region):
        refuse_misplaced_regions(positions)
        return indices_in("position", positions, len(prompt))
    text = Text(prompt, answer, has_answers=bool(answer))
    if not (chosen := find(positions, text).below(text.end).tolist()):
        raise EmberError(f"{positions!r} is empty: the answer has no such part")
    return list(chosen)


def _reader_of(ids: Sequence[int]) -> ChatReader:
    conversation = conversation_of(ids)
    reader = conversation.reader() if conversation and conversation.reader else None
    if reader is None:
        raise EmberError("the model that read this chat is closed, so its roles cannot be found")
    return reader


def turns_of(ids: Sequence[int]) -> Turns | None:
    """The turns of a chat, or None if these are not the ids of one."""
    if (conversation := conversation_of(ids)) is None:
        return None
    if not conversation.turns:
        conversation.turns.update(_reader_of(ids).turns(conversation.asked))
    return conversation.turns


def require_same_roles(
    named: Iterable[object], first: Sequence[int], second: Sequence[int]
) -> None:
    """Raise if a role among `named` is elsewhere in a chat that gives its values to another."""
    for role in (each for each in named if isinstance(each, Role)):
        places = []
        for turns in filter(None, map(turns_of, (first, second))):
            own = [m[role.part or "text"] for m in turns["messages"] if m["role"] == role.name]
            places.append(own if role.turn is None else own[role.turn :][:1])
        if places and places[0] != places[-1]:
            raise EmberError(
                f"{role!r} has the positions {places[0]} in one chat, but {places[-1]} in the "
                "other: make their messages equally long, or list the positions"
            )


def _of_role(role: Role, text: Text) -> Found:
    length = len(text.prompt)
    if (turns := turns_of(text.prompt)) is None:
        raise EmberError(
            f"{role!r} needs a chat, and this prompt is not one: give a list of messages (--chat), "
            "or the very list that tokenize_chat returned. For other prompts, use a slice"
        )
    messages, goes_on = list(turns["messages"]), bool(text.max_tokens or text.has_answers)
    if is_new := goes_on and turns["ending"] == "new":
        messages.append({"role": "assistant", "text": [], "thought": [], "answer": []})
    chosen = _messages_of(role, messages, text, is_new)
    spans = (span for message in chosen for span in message[role.part or "text"])
    # An answer's join may have taken the last token off the prompt.
    listed = np.array(sorted({at for a, b in spans for at in range(a, min(b, length))}), np.int64)
    if goes_on and turns["ending"] != "closed" and chosen[-1] is messages[-1]:
        part = role.part and _part_of_reply(role, text, bool(chosen[-1][role.part]))
        return Found(listed, range(length, _ENDLESS), part)
    if not len(listed):
        dropped = ". Many templates drop the thoughts of earlier turns" * (role.part == "thought")
        raise EmberError(
            f"{role!r} is empty: it has no {role.part or 'text'} in this chat{dropped}"
        )
    return Found(listed)


def _messages_of(role: Role, messages: list[Turns], text: Text, is_new: bool) -> list[Turns]:
    if not (own := [message for message in messages if message["role"] == role.name]):
        roles = ", ".join(dict.fromkeys(message["role"] for message in messages))
        advice = (role.name == "assistant") * (
            ". Add the reply to the chat, as reply.message. A metric reads no row of an answer of "
            "one token, which is chosen at positions=-1"
        )
        raise EmberError(f"{role!r} is empty: the chat has only messages of {roles}{advice}")
    if role.turn is None:
        return own
    if not -len(own) <= role.turn < len(own):
        raise EmberError(
            f"{role!r} is empty: the chat has {len(own)} turn(s) of that role, counted from 0"
        )
    # A metric reads no row of an answer of one token, so the turn would depend on its length.
    if role.turn < 0 and is_new and own[-1] is messages[-1] and own[1:] and text.max_tokens is None:
        raise EmberError(
            f"{role!r} could count back from the metric's answer, which is turn {len(own) - 1}, or "
            "from the reply before it: count from 0"
        )
    return [own[role.turn]]


def _part_of_reply(role: Role, text: Text, has_begun: bool) -> PartOfReply | None:
    """What finds the role's part in the coming reply, or None if the part is all of it."""
    tokenizer = _reader_of(text.prompt).tokenizer
    if style_of(tokenizer) is None:
        if role.part == "thought":
            raise EmberError(f"{role!r} is empty: this model has no marks for a thought")
        return None
    assert role.part is not None
    part = PartOfReply(tokenizer, text.prompt, role.part, has_begun)
    for position, token in enumerate(text.answer, len(text.prompt)):
        part.see(position, token)
    return part


# In files and flags


def described(region: Region) -> dict[str, Any]:
    if isinstance(region, slice):
        return {"start": region.start, "stop": region.stop, "step": region.step}
    return {"role": region.name, "turn": region.turn, "part": region.part}


def rebuilt(entry: dict[str, Any]) -> Region:
    if "role" in entry:
        return Role(entry["role"], entry["turn"], entry["part"])
    return slice(entry["start"], entry["stop"], entry["step"])


def parsed(text: str) -> Region | None:
    """A slice such as `3:`, or a role such as `user:-1` or `assistant:thought`. Otherwise None."""
    if match := _SLICE.fullmatch(text.strip()):
        return checked_slice(slice(*(each and int(each) for each in match.groups())))
    if not (match := _ROLE.fullmatch(text.strip())):
        return None
    part: Any = match[4] and match[4].lower()
    return Role(match[1] or match[2], None if match[3] is None else int(match[3]), part)


def spelled(region: Region) -> str:
    """The inverse of `parsed`."""
    if isinstance(region, slice):
        ends = region.start, region.stop, *filter(None, [region.step])
        return ":".join("" if each is None else str(each) for each in ends)
    name = region.name if _ROLE.fullmatch(region.name) else f"role:{region.name}"
    return ":".join(str(each) for each in (name, region.turn, region.part) if each is not None)
