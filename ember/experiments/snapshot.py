"""An experiment as it was during one call, kept so that the call's result can be saved later."""

from __future__ import annotations

import copy
import json
from collections.abc import Iterator
from typing import Any

from ember.errors import EmberError
from ember.experiments.edit_list import Edits, is_built_in, rebuild_edit
from ember.experiments.edits import EachPrompt, Edit
from ember.experiments.lineup import AnyExperiment, experiments_in, may_edit
from ember.experiments.parts import Part
from ember.experiments.protocol import Experiment
from ember.experiments.zero_layer_output import ZeroLayerOutput
from ember.formats.json_files import Json
from ember.records.origin import CODE, Steps


def snapshot_of(experiment: AnyExperiment, is_saved: bool = True) -> Steps:
    """A copy of the experiment without observers. Edits share their arrays, which never change.

    A user's code is asked for its parameters only if the snapshot `is_saved`.
    """
    editors = filter(may_edit, experiments_in(experiment))
    steps = (step for each in editors for step in _steps_of(each, is_saved))
    return Steps([step._describe if isinstance(step, Edit) else step for step in steps])


def rebuilt(steps: list[Json]) -> AnyExperiment:
    """An experiment that does what these steps describe. None may be a user's code."""
    return list(map(_rebuilt, steps))


def _rebuilt(step: Json) -> Edit | Experiment:
    if step["kind"] == ZeroLayerOutput.name:
        return ZeroLayerOutput(step["layer"], step["stage"])
    if step["kind"] == CODE:
        raise EmberError(f"{step['name']!r} is code, which is never stored")
    return rebuild_edit(step)


def _steps_of(experiment: Experiment | Part, is_saved: bool) -> Iterator[Edit | Json]:
    if isinstance(experiment, Part):
        yield _code("a part of a job", None)
    elif type(experiment) is Edits:
        for edit in experiment.edits:
            yield (
                _copied(edit._current()) if is_built_in(edit) else _code(type(edit).__name__, None)
            )
    elif type(experiment) is ZeroLayerOutput:
        yield {"kind": experiment.name, **experiment.parameters()}
    else:
        yield _code(str(experiment.name), _parameters_of(experiment) if is_saved else None)


def _code(name: str, parameters: Any) -> Json:
    return {"kind": CODE, "name": name, "parameters": parameters}


def _parameters_of(experiment: Experiment) -> Any:
    """The parameters, or None if they fail or are no JSON, which must not stop the call."""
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
