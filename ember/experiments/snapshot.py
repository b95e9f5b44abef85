"""An experiment as it was during one call, kept so that the call's result can be saved later."""

from __future__ import annotations

import copy
import json
from collections.abc import Iterator
from typing import Any

from ember.errors import EmberError
from ember.experiments.edit_list import Edits, is_built_in, rebuild_edit
from ember.experiments.edits import EachPrompt, Edit
from ember.experiments.lineup import AnyExperiment, experiments_in
from ember.experiments.parts import Part
from ember.experiments.plain_edits import Noise
from ember.experiments.protocol import Experiment
from ember.experiments.zero_layer_output import ZeroLayerOutput
from ember.formats.json_files import Json

#: The `kind` of a user's hook or class, of which only the name and the parameters are kept.
_CODE = "code"


class Snapshot:
    """The steps of an experiment, in order. Observers change no value, and are left out.

    A step is an edit, or JSON. An edit is copied without its arrays, which never change, and is
    turned into JSON only when that is asked for.
    """

    def __init__(self, steps: list[Edit | Json]) -> None:
        self._steps = steps

    @classmethod
    def of(cls, experiment: AnyExperiment) -> Snapshot:
        editors = filter(_may_edit, experiments_in(experiment))
        return cls([step for each in editors for step in _steps_of(each)])

    def __bool__(self) -> bool:
        return bool(self._steps)

    @property
    def code_names(self) -> list[str]:
        """The names of the steps that are a user's code."""
        described = (step for step in self._steps if isinstance(step, dict))
        return [step["name"] for step in described if step["kind"] == _CODE]

    @property
    def treats_prompts_alike(self) -> bool:
        """Whether it is known to do the same to a prompt whatever that prompt's number is."""
        kinds = {step.kind if isinstance(step, Edit) else step["kind"] for step in self._steps}
        return kinds.isdisjoint((_CODE, EachPrompt.kind, Noise.kind))

    @property
    def sites(self) -> list[str]:
        """As its edits name them."""
        return [s.site if isinstance(s, Edit) else s["site"] for s in self._steps if _is_edit(s)]

    def describe(self) -> list[Json]:
        return [step._describe() if isinstance(step, Edit) else step for step in self._steps]

    def rebuilt(self) -> AnyExperiment:
        """An experiment that does the same. There must be no `code_names`."""
        return list(map(_rebuilt, self._steps))


def changes_values(experiment: AnyExperiment) -> bool:
    """Whether its snapshot would have any step. This copies nothing, and calls no user's code."""
    return any(map(_may_edit, experiments_in(experiment)))


def _may_edit(experiment: Experiment | Part) -> bool:
    if isinstance(experiment, Part):
        return any(not each.observation_only for each in experiment.experiments)
    if type(experiment) is Edits:
        return bool(experiment.edits)
    return not experiment.observation_only


def _is_edit(step: Edit | Json) -> bool:
    return isinstance(step, Edit) or "site" in step


def _rebuilt(step: Edit | Json) -> Edit | Experiment:
    if isinstance(step, Edit):
        return step
    if step["kind"] == ZeroLayerOutput.name:
        return ZeroLayerOutput(step["layer"], step["stage"])
    if step["kind"] == _CODE:
        raise EmberError(f"{step['name']!r} is code, which is never stored")
    return rebuild_edit(step)


def _steps_of(experiment: Experiment | Part) -> Iterator[Edit | Json]:
    if isinstance(experiment, Part):
        yield _code("a part of a job", None)
    elif type(experiment) is Edits:
        for edit in experiment.edits:
            yield _copied(edit) if is_built_in(edit) else _code(type(edit).__name__, None)
    elif type(experiment) is ZeroLayerOutput:
        yield {"kind": experiment.name, **experiment.parameters()}
    else:
        yield _code(str(experiment.name), _parameters_of(experiment))


def _code(name: str, parameters: Any) -> Json:
    return {"kind": _CODE, "name": name, "parameters": parameters}


def _parameters_of(experiment: Experiment) -> Any:
    """None if they fail, or JSON cannot hold them. That must not stop a call that nobody saves."""
    try:
        return json.loads(json.dumps(dict(experiment.parameters()), allow_nan=False))
    except Exception:
        return None


def _copied(edit: Edit) -> Edit:
    own = copy.copy(edit)
    vars(own).update({name: list(x) for name, x in vars(edit).items() if isinstance(x, list)})
    if isinstance(own, EachPrompt):
        own.edits = [each and _copied(each) for each in own.edits]
    return own
