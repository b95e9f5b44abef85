"""Arguments that differ from prompt to prompt."""

from collections.abc import Iterable, Sequence
from typing import Generic, TypeVar

from ember.errors import EmberError, brief

Item = TypeVar("Item", covariant=True)


class PerPrompt(Generic[Item]):
    """One value for each prompt of a call. Any argument of an edit but its site may be one.

    `Zero("9:heads", positions=PerPrompt([[3], [5]]))` zeroes position 3 of the first prompt and
    position 5 of the second. An empty list of positions leaves its prompt alone.

    Args:
        values: One item for each prompt, in the order of the prompts.
    """

    def __init__(self, values: Iterable[Item]) -> None:
        if isinstance(values, str | bytes | dict | set) or not isinstance(values, Iterable):
            raise EmberError(f"PerPrompt takes a list with an item for each prompt, not {values!r}")
        self.values: Sequence[Item] = tuple(values)
        if not self.values:
            raise EmberError("PerPrompt needs an item for each prompt, but its list is empty")

    def __repr__(self) -> str:
        return f"PerPrompt({brief(list(self.values)):.200})"
