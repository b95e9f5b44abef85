"""What to extract, and from which positions."""

import json
import re
from dataclasses import dataclass

from ember.errors import EmberError, one_of, whole_number
from ember.formats.json_files import Json
from ember.formats.records import Record
from ember.research.means import FIRST_POSITIONS

POSITIONS = ("prompt_final", "word_final_subtoken", "word_mean", "full_prompt_mean", "all")

_PLACEHOLDER = re.compile(r"\{\{ *(\w[\w .-]*?) *\}\}|\{(\w[\w .-]*)\}")


@dataclass(frozen=True)
class Settings:
    """The names are those of config.toml."""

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
    word_parts: bool | None = None
    first_position: str | None = None

    def __post_init__(self) -> None:
        one_of("token_position", self.token_position, POSITIONS)
        for name in ("prompt_template", "word_field", "sample_id_field"):
            if not isinstance(text := getattr(self, name), str) or not text:
                raise EmberError(f"{name} must be text, not {text!r}")
        for name in ("write_logits", "prompt_hashes_only"):
            if not isinstance(flag := getattr(self, name), bool):
                raise EmberError(f"{name} must be true or false, not {flag!r}")
        if self.first_position is not None:
            one_of("first_position", self.first_position, FIRST_POSITIONS)
        if not isinstance(self.word_parts, bool | None):
            raise EmberError(f"word_parts must be true or false, not {self.word_parts!r}")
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
                whole_number("occurrence", self.occurrence, 1)
        if self.max_seq_len is not None:
            whole_number("max_seq_len", self.max_seq_len, 1)
        try:
            json.dumps(dict(self.run_metadata or {}), allow_nan=False)
        except (TypeError, ValueError) as error:
            raise EmberError(f"run_metadata must be a table that JSON can hold: {error}") from error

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
    def fields(self) -> list[str]:
        """Those that every row must have."""
        names = [double or single for double, single in _PLACEHOLDER.findall(self.prompt_template)]
        names += [self.word_field] * self.by_word + list(filter(None, [self.occurrence_field]))
        return list(dict.fromkeys(names))

    def prompt_of(self, record: Record) -> str:
        return _PLACEHOLDER.sub(lambda m: record.text(m[1] or m[2]), self.prompt_template)
