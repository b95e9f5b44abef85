"""Gathers what one call was and what it computed into a manifest."""

import copy
import json
import time
from contextlib import suppress
from pathlib import Path

from ember import _cpu
from ember.api.loading import LoadedModel
from ember.api.media_records import describe_media
from ember.api.origins import describe_engine
from ember.backends.protocol import Backend
from ember.formats.json_files import Json, entry_for
from ember.formats.recorded_paths import with_relative_paths
from ember.levels import FEATURES
from ember.records.documents import with_checksum
from ember.records.manifest import SCHEMA_VERSION, Manifest, holding
from ember.runtime.call import Call
from ember.text.grammars import llguidance
from ember.text.roles import known_turns
from ember.text.sampling import Sampler, describe_chain
from ember.text.tokenizer import describe_tokenizer


def describe_runtime(backend: Backend) -> Json:
    own = describe_engine(backend)
    return {
        **own,
        "cpu_features_detected": [
            feature for each in _cpu.supported_levels() for feature in FEATURES[each]
        ],
        # The thread count again, under the keys that readers of ember 0.1's manifests expect.
        "rayon_current_num_threads": own["threads"],
        "rayon_num_threads_env": None,
    }


def describe_setting(model: LoadedModel, in_brief: bool = False) -> Json:
    """The sections of a manifest that are the same for every run of a model.

    `in_brief` leaves out what is in the model's file, whose checksums would read all of it again.
    """
    reading = {"reading_version": model.identity.reading_version}
    return {
        "runtime": describe_runtime(model.backend) | reading,
        "model": model.identity.in_brief if in_brief else copy.deepcopy(model.identity.description),
        "tokenizer": describe_tokenizer(model.reader.tokenizer),
        **entry_for("adapters", model.backend.plan.adapters),
        **entry_for("saes", model.saes),
    }


def _installed_commit() -> str | None:
    """The commit that ember was installed from, if that was by a git URL.

    Asking git would give the commit of whichever repository the user is working in.
    """
    from importlib.metadata import distribution  # 40 ms, which only recording should pay.

    origin = json.loads(distribution("ember").read_text("direct_url.json") or "{}")
    commit: str | None = origin.get("vcs_info", {}).get("commit_id")
    return commit


class Recording:
    """A manifest in the making. It begins before the run, so what it cannot hold fails early."""

    def __init__(
        self, model: LoadedModel, call: Call, prompt: object, ids: list[int], logits: str
    ) -> None:
        self._call, self._prompt, self._ids = call, ids, list(map(int, ids))
        self._execution: Json = {
            "mode": "run",
            "logits": logits,
            "prompt": prompt if isinstance(prompt, str) else None,
            "max_seq_len": call.plan.info.context_length,
            "max_tokens": 0,
            "sampler": None,
            "seed": None,
            "stop": [],
            "temperature": 0.0,
            "top_k": None,
            "top_p": None,
        }
        if media := describe_media(ids):
            self._execution["media"] = media
        if call.lineup:
            self._execution["experiment"] = call.lineup.describe(used_rows=True)
        self._setting = {
            "schema_version": SCHEMA_VERSION,
            "source": {"git_commit": _installed_commit()},
            "compiler": {"c_compiler": _cpu.COMPILER, "rustc_version_verbose": None},
            **describe_setting(model),
        }
        if model.projector is not None and any(each["kind"] != "rows" for each in media):
            self._setting["projector"] = model.projector.identity.location

    def note_generation(self, max_tokens: int, sampler: Sampler, stop: list[str]) -> None:
        self._execution.update(mode="generate", max_tokens=max_tokens, stop=stop, seed=sampler.seed)
        if sampler.chain is not None:
            steps = describe_chain(sampler.chain)
            last = {step["step"]: step for step in steps}
            self._execution.update(
                sampler=steps,
                temperature=last.get("temperature", {}).get("value", 1.0),
                top_k=last.get("top_k", {}).get("k"),
                top_p=last.get("top_p", {}).get("p"),
            )
            if last.keys() & {"json_schema", "regex"}:
                self._execution["llguidance_version"] = llguidance().__version__

    def finish(self, generated: list[int], text: str | None, stop_reason: str | None) -> Manifest:
        lineup, hashes, execution = self._call.lineup, self._call.hashes, self._execution
        assert hashes is not None
        execution["modified"] = lineup.modified
        if lineup:
            execution["experiment"]["intervention_count"] = lineup.interventions
        if lineup.roles:
            execution["turns"] = known_turns(self._prompt)
        if lineup.firings:
            execution["experiment"]["firings"] = lineup.firings
        result = {
            "prompt_token_ids": self._ids,
            "generated_token_ids": list(generated),
            "text": text,
            "stop_reason": stop_reason,
            "steps": hashes.steps(len(self._ids)),
        }
        finished = {"created_at_unix": int(time.time()), "execution": execution, "result": result}
        document = self._setting | finished
        with suppress(FileNotFoundError):  # The working folder may have been deleted.
            document = with_relative_paths(document, Path.cwd())
        return holding(Manifest({}), with_checksum(document))
