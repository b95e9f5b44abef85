"""What to extract, and from which positions."""

import json
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import get_args

import numpy as np

from ember.errors import EmberError, is_many, one_of, require_instance, whole_number, whole_numbers
from ember.formats.given_prompts import GivenPrompt
from ember.formats.json_files import Json
from ember.formats.prompt_fields import prompt_in, require_plain_spaces
from ember.formats.rows import FORMATS, Row
from ember.research.jobs.means import FirstPosition
from ember.text import regions
from ember.text.roles import Region

POSITIONS = ("prompt_final", "word_final_subtoken", "word_mean", "full_prompt_mean", "all")

_PLACEHOLDER = re.compile(r"\{\{ *(\w[\w .-]*?) *\}\}|\{(\w[\w .-]*)\}")
_WORD_END = re.compile(r"[\w}:]")


def _plain(value: object) -> object:
    """Replace NumPy's values by Python's, since settings are written as JSON and TOML."""
    if isinstance(value, np.generic | np.ndarray):
        return value.tolist()
    if isinstance(value, Mapping):
        return {_plain(key): _plain(item) for key, item in value.items()}
    return list(map(_plain, value)) if isinstance(value, list | tuple) else value


@dataclass(frozen=True)
class Settings:
    """An extraction's settings, named as in config.toml and in the arguments of `extract`."""

    prompt_template: str
    token_position: str
    word_field: str
    occurrence: int | str | None
    sample_id_field: str
    write_logits: bool
    prompt_hashes_only: bool
    max_seq_len: int | None
    input_format: str | None
    run_metadata: Json | None
    word_parts: bool | None
    first_position: str | None
    chat: bool
    system: str | None
    window: int | None
    stride: int | None
    keep_fields: Iterable[str] | None
    #: A list, or a slice or a role as `regions.spelled` writes it.
    positions: object

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            vars(self)[name] = _plain(value)
        if self.input_format is not None:
            one_of("input_format", self.input_format, FORMATS)
        one_of("token_position", self.token_position, POSITIONS)
        for name in ("prompt_template", "word_field", "sample_id_field"):
            require_instance(name, getattr(self, name), str, "text")
        for name in ("write_logits", "prompt_hashes_only", "chat"):
            require_instance(name, getattr(self, name), bool, "true or false")
        if self.first_position is not None:
            one_of("first_position", self.first_position, get_args(FirstPosition))
        if self.word_parts is not None:
            require_instance("word_parts", self.word_parts, bool, "true or false")
        if not _PLACEHOLDER.search(self.prompt_template):
            raise EmberError(
                f"the template {self.prompt_template!r} has no field, such as {{prompt}}"
            )
        if self.occurrence is not None:
            if not self.by_word:
                raise EmberError(
                    "an occurrence needs the position word_final_subtoken or word_mean"
                )
            if not isinstance(self.occurrence, str):
                vars(self)["occurrence"] = whole_number("occurrence", self.occurrence, 1)
        self._check_lengths()
        self._check_positions()
        if not isinstance(self.system, str | None):
            raise EmberError(f"system must be a message's text, not {self.system!r:.200}")
        if self.keep_fields is not None:
            names = list(self.keep_fields) if is_many(self.keep_fields) else [self.keep_fields]
            if not all(isinstance(name, str) for name in names):
                raise EmberError(f"keep_fields must be names of fields, not {names!r:.200}")
            vars(self)["keep_fields"] = names
        try:
            if self.run_metadata is not None:
                vars(self)["run_metadata"] = dict(self.run_metadata)
                json.dumps(self.run_metadata, allow_nan=False)
        except (TypeError, ValueError) as error:
            raise EmberError(f"run_metadata must be a table that JSON can hold: {error}") from error

    def _check_positions(self) -> None:
        if (given := self.chosen) is None:
            return
        if self.by_word:
            raise EmberError(f"give positions, or find a word with {self.token_position}, not both")
        if isinstance(given, slice):
            given = regions.checked_slice(given)
        if isinstance(given, Region):
            vars(self)["positions"] = regions.spelled(given)
        else:
            vars(self)["positions"] = whole_numbers("positions", given, from_end=True)

    @property
    def chosen(self) -> object:
        """The positions, as any call takes them."""
        given = self.positions
        return (regions.parsed(given) if isinstance(given, str) else None) or given

    def _check_lengths(self) -> None:
        for name in ("max_seq_len", "window", "stride"):
            if (length := getattr(self, name)) is not None:
                vars(self)[name] = whole_number(name, length, 1)
        if self.stride is not None and self.window is None:
            raise EmberError("a stride was given: give a window too")

    @property
    def by_word(self) -> bool:
        return self.token_position.startswith("word_")

    @property
    def pooling(self) -> str:
        if self.token_position == "all":
            return "none"
        return "mean" if self.token_position.endswith("_mean") else "single"

    @property
    def occurrence_field(self) -> str | None:
        named = isinstance(self.occurrence, str) and self.occurrence not in ("first", "last")
        return str(self.occurrence) if named else None

    @property
    def template_fields(self) -> list[str]:
        return [double or single for double, single in _PLACEHOLDER.findall(self.prompt_template)]

    @property
    def only_field(self) -> str | None:
        """The template's field, if it has nothing else. Only that may hold ids or messages."""
        return self.template_fields[0] if _PLACEHOLDER.fullmatch(self.prompt_template) else None

    @property
    def fields(self) -> list[str]:
        """The fields that every row must have."""
        others = [self.word_field if self.by_word else None, self.occurrence_field]
        return list(dict.fromkeys([*self.template_fields, *filter(None, others)]))

    def prompt_of(self, row: Row) -> GivenPrompt:
        if self.only_field:
            return prompt_in(row, self.only_field)

        def filling(match: re.Match[str]) -> str:
            text = row.text(name := match[1] or match[2])
            # In "{context}{target}", only the cell's own space keeps two words apart.
            follows_word = _WORD_END.match(match.string[: match.start()][-1:])
            lost_space = str(row.as_written(name))[0] == " " != text[0]
            return f" {text}" if follows_word and lost_space else text

        template = self.prompt_template
        text = _PLACEHOLDER.sub(filling, template)
        written = _PLACEHOLDER.sub(lambda at: str(row.as_written(at[1] or at[2])), template)
        require_plain_spaces(row, written, text)
        return text


SETTING_NAMES = tuple(Settings.__annotations__)
