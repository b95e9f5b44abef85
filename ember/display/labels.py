"""How tokens and the other labels of rows and columns are written."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace


def printable(text: str) -> str:
    """Line ends and other control characters are written as Python escapes them."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)


def visible(token: str, longest: int | None = None) -> str:
    """A token with its spaces shown as dots, and cut to `longest` characters."""
    text = printable(token).replace(" ", "·")
    return text if longest is None or len(text) <= longest else text[: longest - 1] + "…"


def quoted(token: str, longest: int | None = None) -> str:
    return f"“{visible(token, longest)}”"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}" if count == 1 else f"{count:,} {noun}s"


def spaced(places: Sequence[float], least: float) -> list[int]:
    """The indices of the ascending places that get a label, none nearer than `least`.

    The last is among them, and so is the first unless it is too near to the last.
    """
    shown: list[int] = []
    for index, place in enumerate(places):
        has_room = not shown or place - places[shown[-1]] >= least
        if (has_room and places[-1] - place >= least) or index == len(places) - 1:
            shown.append(index)
    return shown


@dataclass(frozen=True)
class Axis:
    """An axis of an array or a view. With `positions`, the labels are tokens.

    `corrupted` has the positions at which a corrupt prompt differs from its clean one. `pieces` has
    the tokens' bytes, which running text needs: a label has half a character only as an escape.
    """

    name: str
    labels: Sequence[str]
    positions: Sequence[int] | None = None
    corrupted: frozenset[int] = frozenset()
    is_numbered: bool = False
    own_columns: Mapping[str, Sequence[object]] | None = None
    pieces: Sequence[bytes] | None = None

    @classmethod
    def numbered(cls, name: str, numbers: Iterable[int]) -> Axis:
        return cls(name, [str(number) for number in numbers], is_numbered=True)

    @classmethod
    def of_prompt(cls, tokens: Sequence[str], name: str = "token") -> Axis:
        return cls(name, tokens, range(len(tokens)))

    @classmethod
    def of_bytes(cls, pieces: Sequence[bytes]) -> Axis:
        labels = [piece.decode(errors="backslashreplace") for piece in pieces]
        return cls("token", labels, range(len(pieces)), pieces=pieces)

    def spelled(self) -> Sequence[bytes]:
        return self.pieces or [label.encode(errors="backslashreplace") for label in self.labels]

    def spelled_as(self, prompts: Iterable[Axis]) -> Axis:
        """This axis, with the bytes of the first of these prompts that has the same tokens."""
        for prompt in prompts:
            if not self.pieces and self.positions and max(self.positions) < len(prompt):
                own = prompt.only(self.positions)
                if own.labels == list(self.labels):
                    return replace(self, pieces=own.pieces)
        return self

    def __len__(self) -> int:
        return len(self.labels)

    def is_corrupted(self, index: int) -> bool:
        return self.positions is not None and self.positions[index] in self.corrupted

    def corrupted_indices(self) -> list[int]:
        return [index for index in range(len(self)) if self.is_corrupted(index)]

    def label(self, index: int, longest: int | None = None) -> str:
        """A token is in quotes and its position in brackets, since a token may be a number."""
        if self.positions is None:
            return self.labels[index]
        mark = "*" if self.is_corrupted(index) else ""
        return f"{mark}{quoted(self.labels[index], longest)} [{self.positions[index]}]"

    def place(self, index: int) -> str:
        """An index's name in a message, such as "layer 4" or "position 2 ' Mary'"."""
        if self.positions is None:
            return f"{self.name} {self.labels[index]}".strip()
        name = "position" if self.name == "token" else self.name
        return f"{name} {self.positions[index]} {self.labels[index]!r}"

    def columns(self) -> Mapping[str, Iterable[object]]:
        """The columns of a table that say where on this axis a row is."""
        if self.own_columns:
            return self.own_columns
        if self.positions is None:
            return {self.name: map(int, self.labels) if self.is_numbered else self.labels}
        if self.name == "token":
            return {"position": self.positions, "token": self.labels}
        return {self.name: self.positions, f"{self.name}_token": self.labels}

    def all_labels(self, longest: int | None = None) -> list[str]:
        return [self.label(index, longest) for index in range(len(self))]

    def only(self, indices: Sequence[int]) -> Axis:
        positions = None if self.positions is None else [self.positions[i] for i in indices]
        labels, pieces = [self.labels[i] for i in indices], self.pieces
        pieces = pieces and [pieces[i] for i in indices]
        return replace(self, labels=labels, positions=positions, pieces=pieces)

    def after_first_position(self) -> list[int]:
        """The indices of all but position 0."""
        return [i for i in range(len(self)) if self.positions is None or self.positions[i] != 0]
