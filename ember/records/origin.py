"""What a result was computed from."""

from __future__ import annotations

import shlex
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

from ember.errors import EmberError
from ember.formats.json_files import Json
from ember.records.models import ModelRecord, Spellings
from ember.text.roles import known_turns, with_turns

#: The `kind` of a user's hook, class or metric, of which only the name and parameters are kept.
CODE = "code"

PromptsByName = Mapping[str, Sequence[Sequence[int]]]


class Steps:
    """An experiment as it was during one call. It is false if it changed no value.

    A step is JSON, or a function that gives it, so that arrays are encoded only on demand.
    """

    def __init__(self, steps: Sequence[Json | Callable[[], Json]] = ()) -> None:
        self._steps = steps

    @property
    def code_names(self) -> list[str]:
        """The names of the steps that are a user's code."""
        described = (step for step in self._steps if isinstance(step, dict))
        return [step["name"] for step in described if step["kind"] == CODE]

    def __len__(self) -> int:
        return len(self._steps)

    def __iter__(self) -> Iterator[Json]:
        return (step if isinstance(step, dict) else step() for step in self._steps)

    def describe(self) -> list[Json]:
        return list(self)


@dataclass(frozen=True)
class Arguments:
    """All that a job was given beside its model and prompts.

    `metrics` has, for each argument that is a metric, its `name` and an entry for each prompt
    under `by_prompt`. Only an own sweep has `variants`.
    """

    settings: Json = field(default_factory=dict)
    metrics: dict[str, Json] = field(default_factory=dict)
    experiment: Steps = field(default_factory=Steps)
    variants: Sequence[Steps] | None = None

    @property
    def last_metric(self) -> str:
        """The argument that may be a user's function. A circuit's first metric never is one."""
        return "held_out_metric" if "held_out_metric" in self.metrics else "metric"

    def code(self) -> dict[str, list[str]]:
        """For each argument that holds a user's code, the names of its functions and classes."""
        entries = (each for metric in self.metrics.values() for each in metric["by_prompt"])
        found = {"metric": [each["name"] for each in entries if each["kind"] == CODE]}
        found["experiment"] = self.experiment.code_names
        found["variants"] = [name for each in self.variants or () for name in each.code_names]
        return {argument: sorted(set(names)) for argument, names in found.items() if names}

    def answer_ids(self) -> list[int]:
        entries = (each for metric in self.metrics.values() for each in metric["by_prompt"])
        keys = "right", "wrong", "answer"
        return [token for each in entries for key in keys for token in each.get(key, ())]


def _stamp_of(path: Path) -> tuple[int, ...] | None:
    """What changes when a file is written again. None if it is gone."""
    with suppress(OSError):
        status = path.stat()
        return status.st_ino, status.st_size, status.st_mtime_ns
    return None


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
        model: ModelRecord,
        prompts: PromptsByName,
        arguments: Arguments,
        spellings: Spellings | None = None,
        is_savable: bool = True,
    ) -> None:
        self.job, self.model, self.arguments = job, model, arguments
        self.spellings = spellings or Spellings(model, {})
        self.prompts = {
            name: [with_turns(ids, known_turns(ids)) for ids in each]
            for name, each in prompts.items()
        }
        #: False for a single run or an item of a batch, whose `arguments` only a page lists.
        self.is_savable = is_savable
        self.path = None
        #: Whether the file that this was loaded from fails its checksum.
        self.is_altered = False
        self.file_version: int | None = None
        #: The result's index in its batch, if it is an item of one.
        self.place: int | None = None

    @property
    def path(self) -> Path | None:
        return self._path

    @path.setter
    def path(self, path: Path | None) -> None:
        self._path = path
        self._stamped = path and (path.absolute(), _stamp_of(path))

    @property
    def saved_file(self) -> Path | None:
        """`path` from the root, for as long as that file holds this result."""
        if self._stamped and _stamp_of(self._stamped[0]) == self._stamped[1]:
            return self._stamped[0]
        return None

    @property
    def is_edited(self) -> bool:
        return bool(self.arguments.experiment)

    def of_item(self, place: int) -> Origin:
        """The origin of one item of this batch, which is saved only with the others."""
        prompts = {"prompt": self.prompts.get("prompt") or [self.prompts["prompts"][place]]}
        origin = Origin(
            self.job, self.model, prompts, self.arguments, self.spellings, is_savable=False
        )
        origin.place = place
        return origin

    def changed(self, prompts: PromptsByName, settings: Json, metrics: dict[str, Json]) -> Origin:
        """The origin of a result derived from this one, with these arguments added or replaced."""
        old = self.arguments
        new = replace(old, settings=old.settings | settings, metrics=old.metrics | metrics)
        return Origin(self.job, self.model, {**self.prompts, **prompts}, new, self.spellings)

    def __repr__(self) -> str:
        return f"<the origin of a {self.job} of {self.n_prompts} prompt(s) on {self.model.name}>"

    @property
    def settings(self) -> Json:
        """The job's other arguments, as a result file has them."""
        return self.arguments.settings if self.is_savable else {}

    @property
    def metric_site(self) -> str | None:
        """The site that the job's metric reads in place of the logits, if any."""
        metric = self.arguments.metrics.get("metric")
        return metric["by_prompt"][0].get("site") if metric else None

    @property
    def main_prompts(self) -> list[list[int]]:
        """The prompts that were measured. Of pairs, the clean ones."""
        names = self.prompts.keys() & {"prompt", "prompts", "clean", "positive"}
        return self.prompts[names.pop()] if names else []

    @property
    def n_prompts(self) -> int:
        """The number of prompts that were measured. A pair counts as one."""
        return len(self.main_prompts)

    @property
    def n_items(self) -> int:
        """The number of a batch's items: one per prompt, or one per strength in steering."""
        return len(self.settings.get("strengths", ())) or self.n_prompts

    def mentioned_ids(self) -> set[int]:
        """The token ids of the prompts and of the metric's answers."""
        answers = self.arguments.answer_ids()
        return set(answers).union(*(ids for each in self.prompts.values() for ids in each))

    def token_bytes(self, ids: Iterable[int]) -> list[bytes]:
        return self.spellings.token_bytes(ids)

    def labels(self, ids: Iterable[int]) -> list[str]:
        """The text of each token. A loaded result knows only those that it mentions."""
        return self.spellings.labels(ids)

    def replay_command(self) -> str:
        """How to compute the result again: from a shell, unless it needs a user's code.

        A file is named only while it holds this result, since another result's would pass too.
        """
        if not self.is_savable:
            return "a single run is replayed from its manifest, and an item from its whole batch"
        if not self.path:
            return "none, since this result was not saved. Use result.save(path) or --save first"
        name = self.path.name
        if not self.saved_file:
            return f"none, since this result's file, {name}, has changed or gone. Save it again"
        if code := self.arguments.code():
            passed = ", ".join(f"{argument}=..." for argument in code)
            return f"research.replay({name!r}, {passed})"
        return shlex.join(["ember", "replay", f"./{name}" if name.startswith("-") else name])

    def facts(self) -> dict[str, str]:
        """What a page says of its source. This reads the model's whole file, once."""
        try:
            sha256 = self.model.sha256
        except EmberError as error:
            sha256 = f"unknown: {error}"
        facts = {"Model": self.model.full_name, "SHA-256": sha256}
        for section, kind in (("adapters", "Adapter"), ("saes", "SAE")):
            for number, each in enumerate(self.model.with_saes().get(section, ()), 1):
                facts[f"{kind} {number}"] = f"{Path(each['path']).name}, SHA-256 {each['sha256']}"
        version = self.model.sections["runtime"]["ember_version"]
        return facts | {
            "Computed by": f"ember {version}, {self.job}, precision {self.model.precision}",
            "Replay": self.replay_command(),
        }
