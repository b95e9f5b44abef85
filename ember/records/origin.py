"""What a result was computed from, and the base classes of the results that know it."""

from __future__ import annotations

import dataclasses
import os
import shlex
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol, TypeVar, cast

import numpy as np

from ember.errors import EmberError, as_path, brief
from ember.formats.json_files import Json
from ember.records.models import ModelRecord, Spellings

Prompts = Mapping[str, Sequence[Sequence[int]]]


class Steps(Protocol):
    """An experiment as it was during one call. It is false if it changed no value."""

    @property
    def code_names(self) -> list[str]:
        """The names of the steps that are a user's code."""

    def describe(self) -> list[Json]: ...


@dataclass(frozen=True)
class Arguments:
    """All that a job was given beside its model and prompts.

    `metrics` has, for each argument that is a metric, its `name` and an entry for each prompt
    under `by_prompt`. Only an own sweep has `variants`.
    """

    settings: Json
    metrics: dict[str, Json]
    experiment: Steps
    variants: Sequence[Steps] | None = None

    @property
    def last_metric(self) -> str:
        """The one that may be a user's function. A circuit's first metric never is."""
        return "held_out_metric" if "held_out_metric" in self.metrics else "metric"

    def code(self) -> dict[str, list[str]]:
        """For each argument that holds a user's code, the names of its functions and classes."""
        entries = (each for metric in self.metrics.values() for each in metric["by_prompt"])
        found = {"metric": [each["name"] for each in entries if each["kind"] == "code"]}
        found["experiment"] = self.experiment.code_names
        found["variants"] = [name for each in self.variants or () for name in each.code_names]
        return {argument: sorted(set(names)) for argument, names in found.items() if names}

    def answer_ids(self) -> list[int]:
        entries = (each for metric in self.metrics.values() for each in metric["by_prompt"])
        keys = "right", "wrong", "answer"
        return [token for each in entries for key in keys for token in each.get(key, ())]


class Origin:
    """The model, prompts and settings that a result came from.

    Attributes:
        job: The function or method that was called, such as "patch_sweep".
        model: Its `name`, `path`, `sha256`, `info` and `precision`.
        prompts: Lists of token ids, by the name of the argument, such as "clean".
        is_edited: Whether every run was under an experiment that changes values.
        path: The file that the result was last saved to or loaded from, if any.
    """

    def __init__(
        self,
        job: str,
        spellings: Spellings,
        model: ModelRecord,
        prompts: Prompts,
        arguments: Arguments | None,
        is_edited: bool,
    ) -> None:
        """Without `arguments`, the result can be shown, but not saved."""
        self.job, self.spellings, self.model = job, spellings, model
        self.prompts = {name: list(map(list, each)) for name, each in prompts.items()}
        self.arguments, self.is_edited = arguments, is_edited
        self.path: Path | None = None
        #: Whether the file that this was loaded from fails its checksum.
        self.is_altered = False
        #: Of an item in its batch.
        self.place: int | None = None

    @classmethod
    def of(cls, job: str, model: ModelRecord, prompts: Prompts, arguments: Arguments) -> Origin:
        is_edited = bool(arguments.experiment)
        return cls(job, Spellings(model, {}), model, prompts, arguments, is_edited)

    def of_item(self, place: int) -> Origin:
        """For one item of this batch, which is saved only with the others."""
        prompts = {"prompt": self.prompts.get("prompt") or [self.prompts["prompts"][place]]}
        origin = Origin(self.job, self.spellings, self.model, prompts, None, self.is_edited)
        origin.place = place
        return origin

    def changed(self, prompts: Prompts, settings: Json, metrics: dict[str, Json]) -> Origin:
        """For a result that is derived from this one: these arguments are added or replaced."""
        old = self.arguments
        assert old is not None
        new = dataclasses.replace(
            old, settings=old.settings | settings, metrics=old.metrics | metrics
        )
        prompts = {**self.prompts, **prompts}
        return Origin(self.job, self.spellings, self.model, prompts, new, self.is_edited)

    def __repr__(self) -> str:
        return f"<the origin of a {self.job} of {self.n_prompts} prompt(s) on {self.model.name}>"

    @property
    def settings(self) -> Json:
        """The job's other arguments, as a result file has them."""
        return self.arguments.settings if self.arguments else {}

    @property
    def main_prompts(self) -> list[list[int]]:
        """The prompts that were measured. Of pairs, the clean ones."""
        names = self.prompts.keys() & {"prompt", "prompts", "clean"}
        return self.prompts[names.pop()] if names else []

    @property
    def n_prompts(self) -> int:
        """A pair counts as one."""
        return len(self.main_prompts)

    @property
    def n_items(self) -> int:
        """Of a batch: one for each prompt, or in steering for each strength."""
        return len(self.settings.get("strengths", ())) or self.n_prompts

    def mentioned_ids(self) -> set[int]:
        """Those of the prompts and of the metric's answers."""
        answers = self.arguments.answer_ids() if self.arguments else []
        return set(answers).union(*(ids for each in self.prompts.values() for ids in each))

    def token_bytes(self, ids: Iterable[int]) -> list[bytes]:
        return self.spellings.token_bytes(ids)

    def labels(self, ids: Iterable[int]) -> list[str]:
        """The text of each token. A loaded result knows only those that it mentions."""
        return self.spellings.labels(ids)

    def replay_command(self) -> str:
        """How to compute the result again: from a shell, unless it needs a user's code."""
        if self.arguments is None:
            return "a single run is replayed from its manifest, and an item from its whole batch"
        name = self.path.name if self.path else "finding.json"
        command = shlex.join(["ember", "replay", f"./{name}" if name.startswith("-") else name])
        if code := self.arguments.code():
            passed = ", ".join(f"{argument}=..." for argument in code)
            command = f"research.replay({name!r}, {passed})"
        return command if self.path else f"{command}  # after result.save({name!r}), or --save"

    def facts(self) -> dict[str, str]:
        """What a page says of its source. This reads the model's whole file, once."""
        try:
            sha256 = self.model.sha256
        except EmberError as error:
            sha256 = f"unknown: {error}"
        facts = {"Model": self.model.name, "SHA-256": sha256}
        for section, kind in (("adapters", "Adapter"), ("saes", "SAE")):
            for number, each in enumerate(self.model.sections.get(section, ()), 1):
                facts[f"{kind} {number}"] = f"{Path(each['path']).name}, SHA-256 {each['sha256']}"
        version = self.model.sections["runtime"]["ember_version"]
        return facts | {
            "Computed by": f"ember {version}, {self.job}, precision {self.model.precision}",
            "Replay": self.replay_command(),
        }


class Recorded:
    """A result that knows its origin. That is no field, so `dataclasses.replace` drops it."""

    __slots__ = ()

    @property
    def origin(self) -> Origin:
        """The model, prompts and settings that this came from."""
        if (origin := origin_of(self)) is None:
            raise EmberError(
                f"this {type(self).__name__} was not returned by ember as it is, so there is no "
                "record of what it was computed from"
            )
        return origin


class WithSlot(Recorded):
    """For dataclasses. The origin is in a slot, so that `vars` gives only the fields."""

    __slots__ = ("_origin",)

    def __repr__(self) -> str:
        """Short whatever the size: an array shows its shape, and long lists and texts are cut."""
        fields = dataclasses.fields(cast(Any, self))
        shown = [
            f"{field.name}={brief(value)}"
            for field in fields
            if not field.name.startswith("_")
            and (value := getattr(self, field.name)) is not None
            and (field.repr or isinstance(value, np.ndarray))
        ]
        if captures := getattr(self, "captures", None):
            shown.append(f"captures={brief(list(map(str, captures)))}")
        return f"{type(self).__name__}({', '.join(shown)})"

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_origin": origin_of(self)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        for name, value in state.items():
            object.__setattr__(self, name, value)


class Savable(Recorded):
    """A result that can be written to a file, loaded without its model, and replayed."""

    __slots__ = ()

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the values, with the model's hash, the prompts, the settings and the edits.

        `research.load_result` reads the file, and `ember replay` computes it again. Functions of
        your own are not stored.

        Args:
            path: A JSON file. It appears whole or not at all.
        """
        from ember.records.result_file import write_result

        write_result(as_path(path), self.origin, self._values(), self._shown_ids())
        self.origin.path = as_path(path)

    def _values(self) -> Json:
        """What was computed, as arrays, numbers, texts, lists and dicts."""
        return public_fields(self)

    def _shown_ids(self) -> Iterable[int]:
        """The tokens that it can show, beside those of the prompts and answers."""
        return ()


Result = TypeVar("Result", bound=Recorded)


def origin_of(result: object) -> Origin | None:
    return getattr(result, "_origin", None)


def with_origin(result: Result, origin: Origin) -> Result:
    object.__setattr__(result, "_origin", origin)
    return result


def values_of(result: Savable) -> Json:
    return result._values()


def public_fields(instance: Any) -> Json:
    """Of a dataclass, and of any that it holds. Arrays are not copied."""
    names = (field.name for field in dataclasses.fields(instance))
    values = {name: getattr(instance, name) for name in names if not name.startswith("_")}
    return {
        name: public_fields(value) if dataclasses.is_dataclass(value) else value
        for name, value in values.items()
    }
