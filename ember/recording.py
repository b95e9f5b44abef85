"""Gathers what one call was and what it computed into a manifest."""

import copy
import json
import sys
import time

from ember import _cpu
from ember.audit.manifest import SCHEMA_VERSION, Manifest
from ember.errors import EmberError
from ember.experiments import ActivationStats, Edits, ZeroLayerOutput
from ember.experiments.protocol import Experiment
from ember.formats.json_files import Json
from ember.levels import FEATURES
from ember.media.records import describe_media
from ember.opening import Opened
from ember.runtime.backend import Backend
from ember.runtime.hooks import Hooks
from ember.runtime.native import NativeBackend
from ember.text.sampling import Sampler, describe_chain
from ember.version import ARITHMETIC_VERSION, __version__


def describe_runtime(backend: Backend) -> Json:
    level, threads, device = None, 1, None
    if isinstance(backend, NativeBackend):
        level, threads, device = backend.kernels.level, backend.threads, backend.describe_device()
    return {
        "ember_version": __version__,
        "arithmetic_version": ARITHMETIC_VERSION,
        "backend": backend.name,
        "precision": backend.precision,
        "cpu_level": level,
        "threads": threads,
        **({"device": device} if device else {}),
        "cpu_features_detected": [
            feature for each in _cpu.supported_levels() for feature in FEATURES[each]
        ],
        # ember 0.1's names for the thread count.
        "rayon_current_num_threads": threads,
        "rayon_num_threads_env": None,
    }


def _installed_commit() -> str | None:
    """Installers note the commit of a git URL. The working directory's would be someone else's."""
    from importlib.metadata import distribution  # 40 ms, which only recording should pay.

    origin = json.loads(distribution("ember").read_text("direct_url.json") or "{}")
    commit: str | None = origin.get("vcs_info", {}).get("commit_id")
    return commit


def describe_experiment(experiment: Experiment, hooks: Hooks) -> Json:
    try:
        parameters = json.loads(json.dumps(dict(experiment.parameters()), allow_nan=False))
    except (TypeError, ValueError) as error:
        raise EmberError(f"{experiment.name}.parameters() cannot be recorded: {error}") from error
    original = type(experiment) in (ActivationStats, ZeroLayerOutput)
    return {
        **(parameters if original else {}),  # Where ember 0.1 had them.
        "name": str(experiment.name),
        "built_in": original or type(experiment) is Edits,
        "modifies_execution": not experiment.observation_only,
        "parameters": parameters,
        "sites": list(map(str, hooks.sites_in_order)),
    }


class Recording:
    """Made before the run, so that whatever cannot be recorded fails before any work."""

    def __init__(
        self, model: Opened, hooks: Hooks, prompt: str | None, ids: list[int], logits: str
    ) -> None:
        backend, tokenizer = model.backend, model.reader.tokenizer
        self._hooks, self._ids = hooks, list(map(int, ids))
        self._execution: Json = {
            "mode": "run",
            "logits": logits,
            "prompt": prompt,
            "max_seq_len": backend.plan.info.context_length,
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
        if hooks.experiment is not None:
            self._execution["experiment"] = describe_experiment(hooks.experiment, hooks)
        self._setting = {
            "schema_version": SCHEMA_VERSION,
            "command_argv": list(sys.argv),
            "source": {"git_commit": _installed_commit()},
            "compiler": {"c_compiler": _cpu.COMPILER, "rustc_version_verbose": None},
            "runtime": describe_runtime(backend),
            "model": copy.deepcopy(model.identity.description),
            "tokenizer": {
                "path": tokenizer._path and str(tokenizer._path),
                "sha256": tokenizer._sha256,
            },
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

    def finish(self, generated: list[int], text: str | None, stop_reason: str | None) -> Manifest:
        hooks, execution = self._hooks, self._execution
        assert hooks.hashes is not None
        execution["modified"] = hooks.interventions > 0
        if hooks.experiment is not None:
            execution["experiment"]["intervention_count"] = hooks.interventions
        if type(edits := hooks.experiment) is Edits:
            execution["experiment"]["firings"] = list(edits.firings)
            execution["modified"] = any(edits.firings)
        result = {
            "prompt_token_ids": self._ids,
            "generated_token_ids": list(generated),
            "text": text,
            "stop_reason": stop_reason,
            "steps": hooks.hashes.steps(len(self._ids)),
        }
        finished = {"created_at_unix": int(time.time()), "execution": execution, "result": result}
        return Manifest(self._setting | finished)
