"""What every call of a model needs of it, so that the calls need not know `Model`."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING, NamedTuple

from ember.api.loading import LoadedModel
from ember.api.origins import arguments_of
from ember.errors import flag
from ember.experiments.lineup import AnyExperiment
from ember.formats.json_files import Json
from ember.records.models import ModelRecord
from ember.records.origin import Origin
from ember.runtime.call import Call, lineup_for
from ember.runtime.sequences import Sequences

if TYPE_CHECKING:
    from ember.api.recording import Recording
    from ember.records.trace import Trace


class InUse(NamedTuple):
    """A model for the length of one call, which goes on even if the model is closed meanwhile."""

    parts: LoadedModel
    record: ModelRecord

    def call(
        self,
        experiment: AnyExperiment,
        capture: Iterable[str],
        record: bool = False,
        trace: Trace | None = None,
    ) -> Call:
        plan = self.parts.backend.plan
        lineup = lineup_for(plan, experiment)
        return Call(plan, lineup, capture, record=flag("record", record), trace=trace)

    def recording(
        self, call: Call, prompt: object, ids: list[int], logits: str
    ) -> Recording | None:
        """What makes the manifest, if the call is recorded."""
        if call.hashes is None:
            return None
        from ember.api.recording import Recording

        return Recording(self.parts, call, prompt, ids, logits)

    def sequences(self) -> Sequences:
        return Sequences(self.parts.backend, self.parts.backend.plan.info.context_length)

    def origin(
        self, job: str, prompts: list[list[int]], settings: Json, experiment: AnyExperiment
    ) -> Origin:
        name = "prompts" if job.endswith("_batch") else "prompt"
        return Origin(job, self.record, {name: prompts}, arguments_of(settings, experiment))
