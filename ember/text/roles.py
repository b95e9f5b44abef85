"""`Role`, which names positions by who speaks, and the ids of a chat, which can tell."""

from __future__ import annotations

import weakref
from collections.abc import Iterable, Sequence
from typing import Any, Literal, NamedTuple, Protocol

from ember.errors import EmberError, one_of, whole_number
from ember.text.contents import role_of
from ember.text.tokenizer import Tokenizer

_SIDES = "system", "user", "assistant"

ReplyPart = Literal["thought", "answer"]
#: Where each message of a chat is, as JSON. `text/turns.py` makes and describes it.
Turns = dict[str, Any]


class Role:
    """The positions of what one side of a chat says. It goes wherever `positions` do.

    These are the tokens of the messages' own text, without the template's text or any image. Tokens
    that are generated or scored after the chat are the assistant's.

    Args:
        name: A message's role, such as "system", "user" or "assistant".
        turn: Only one of that role's messages: 0 is the first, and -1 the last. By default, all.
        part: Only the "thought" or the "answer" of the assistant's replies, without their marks.
    """

    def __init__(self, name: str, turn: int | None = None, part: ReplyPart | None = None) -> None:
        if not isinstance(name, str) or not name.strip():
            raise EmberError(f'a role is a name such as "user" or "assistant", not {name!r}')
        self.name = role_of({"role": name})
        self.turn = None if turn is None else whole_number("turn", turn, -(2**31))
        self.part = part
        if part is not None:
            one_of("part", part, ("thought", "answer"))
            if self.name != "assistant":
                raise EmberError(f"only the assistant's messages have a {part}, not the {name}'s")

    def __repr__(self) -> str:
        given = (f", {k}={x!r}" for k, x in vars(self).items() if k != "name" and x is not None)
        return f"Role({self.name!r}{''.join(given)})"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Role) and vars(self) == vars(other)

    def __hash__(self) -> int:
        return hash((self.name, self.turn, self.part))


#: Positions that are named and not listed, so that they depend on the prompt.
Region = slice | Role


def refuse_misplaced_regions(positions: object) -> None:
    """Refuse a role's bare name, or a region inside a list, where positions must be numbers."""
    if isinstance(positions, str) and positions in _SIDES:
        raise EmberError(f"a role's positions are written ember.Role({positions!r})")
    if isinstance(positions, list | tuple) and any(isinstance(x, Region) for x in positions):
        raise EmberError(
            "a list of positions holds only numbers. To give each prompt its own slice or role, "
            "use PerPrompt. To join several, add up the lists that model.positions gives"
        )


class ChatReader(Protocol):
    @property
    def tokenizer(self) -> Tokenizer: ...

    def turns(self, asked: Any) -> Turns: ...


class Conversation(NamedTuple):
    """What a chat's ids remember. Copies of the ids share it."""

    #: The turns stay empty until a `Role` needs them: finding them renders the chat twice more.
    turns: Turns
    #: What the reader needs in order to find them.
    asked: object = None
    #: The reference is weak, so that a result does not keep a closed model's file open.
    reader: weakref.ref[ChatReader] | None = None


class ChatIds(list[int]):
    """A chat's ids. A slice or a copy is a plain list, and a changed list counts as one."""

    def __init__(self, ids: Iterable[int], conversation: Conversation | None = None) -> None:
        """`dataclasses.asdict` copies a list by its type, and gives no `conversation`."""
        super().__init__(ids)
        self._conversation, self._hash = conversation, hash(tuple(self))

    def __reduce__(self) -> tuple[object, ...]:
        if turns := known_turns(self):
            return ChatIds, (list(self), Conversation(turns))
        return list, (list(self),)


def conversation_of(ids: object) -> Conversation | None:
    is_intact = isinstance(ids, ChatIds) and ids._hash == hash(tuple(ids))
    return ids._conversation if is_intact and isinstance(ids, ChatIds) else None


def known_turns(ids: Sequence[int]) -> Turns | None:
    """The turns, if a `Role` has needed them. A file must then have them beside the ids."""
    return (conversation.turns or None) if (conversation := conversation_of(ids)) else None


def with_turns(ids: Iterable[int], turns: Turns | None) -> list[int]:
    """The inverse of `known_turns`. It makes a new list."""
    return ChatIds(ids, Conversation(turns)) if turns else list(ids)


def in_place_of(old: object, ids: Iterable[int], reader: ChatReader | None = None) -> list[int]:
    """A new list of `ids`, which are those of the prompt `old` but for its last few tokens."""
    if (conversation := conversation_of(old)) is None:
        return list(ids)
    if reader is not None:
        conversation = conversation._replace(reader=weakref.ref(reader))
    return ChatIds(ids, conversation)
