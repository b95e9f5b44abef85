"""Describes an open model and a call's experiment, for the origin of the call's result."""

from __future__ import annotations

import dataclasses
import pickle
import weakref
from collections.abc import Sequence
from functools import cached_property
from typing import Any

from ember.api.loading import LoadedModel
from ember.backends.protocol import Backend
from ember.errors import EmberError
from ember.experiments.lineup import AnyExperiment, experiments_in, may_edit
from ember.formats.gguf_reader import open_gguf
from ember.formats.json_files import Json, entry_for
from ember.records.identity import ModelIdentity
from ember.records.models import ModelRecord, vocabulary_sha256
from ember.records.origin import Arguments, Origin
from ember.text.tokenizer import Tokenizer, describe_tokenizer
from ember.version import ARITHMETIC_VERSION, __version__


def describe_engine(backend: Backend) -> Json:
    return {
        "ember_version": __version__,
        "arithmetic_version": ARITHMETIC_VERSION,
        "backend": backend.name,
        "precision": backend.precision,
        **({"long_rope": True} if backend.plan.long_rope else {}),
        **backend.describe(),
    }


class UsedModel(ModelRecord):
    """A model that was open when the result was made. Once closed, its file is opened again."""

    def __init__(self, model: LoadedModel) -> None:
        backend, given = model.backend, model.reader.given_tokenizer
        runtime = describe_engine(backend) | {"reading_version": model.identity.reading_version}
        added = entry_for("adapters", backend.plan.adapters)
        super().__init__(backend.plan.info, str(model.identity.path), {"runtime": runtime} | added)
        self._file, self._stamps = model.identity.path, model.identity.stamps
        self._known_sha256: str | None = None
        # A set of transcoders has gigabytes, so like the model it is hashed only for a record.
        # One SAE is hashed at once, so that a result can be saved after its file is overwritten.
        self._unhashed = model.saes
        if len(model.saes) == 1:
            self.with_saes()
        self._live_identity: weakref.ref[ModelIdentity] | None = weakref.ref(model.identity)
        self._live_reader = weakref.ref(model.reader) if given is None else None
        self._live_tokenizer = None if given is None else weakref.ref(given)
        #: A tokenizer's pickle is only its paths and its hash.
        self._given_tokenizer = None if given is None else pickle.dumps(given)

    def with_saes(self) -> Json:
        self.sections |= entry_for("saes", self._unhashed)
        self._unhashed = ()
        return self.sections

    @property
    def neuronpedia_ids(self) -> dict[int, str]:
        unhashed = {sae.layer: sae.neuronpedia_id for sae in self._unhashed if sae.neuronpedia_id}
        return unhashed or super().neuronpedia_ids

    def __getstate__(self) -> dict[str, Any]:
        """A pickle has the model's hash if that is known, so a copy of the file will do."""
        self.with_saes()
        identity = self._live_identity and self._live_identity()
        known = self._known_sha256 or (identity and vars(identity).get("sha256"))
        forgotten = dict.fromkeys(("_live_identity", "_live_reader", "_live_tokenizer"))
        return vars(self) | forgotten | {"_known_sha256": known}

    def _identity(self) -> ModelIdentity:
        if identity := self._live_identity and self._live_identity():
            return identity
        try:
            identity = ModelIdentity(open_gguf(self._file))
        except EmberError as error:
            raise EmberError(f"the model that made this result is gone: {error}") from error
        if identity.stamps != self._stamps and identity.sha256 != self._known_sha256:
            raise EmberError(f"{self.path} has been replaced since it made this result")
        return identity

    def _tokenizer(self) -> Tokenizer:
        if self._given_tokenizer is not None:
            given = self._live_tokenizer and self._live_tokenizer()
            return given or pickle.loads(self._given_tokenizer)
        reader = self._live_reader and self._live_reader()
        if reader and reader.given_tokenizer is None:
            return reader.tokenizer
        self._identity()  # Checks that the file is still the same.
        return Tokenizer(open_gguf(self._file))

    @property
    def sha256(self) -> str:
        self._known_sha256 = self._known_sha256 or self._identity().sha256
        return self._known_sha256

    @cached_property
    def _files(self) -> Json:
        model = self._identity().description | {"info": dataclasses.asdict(self.info)}
        tokenizer = self._tokenizer()
        vocabulary = {"vocabulary_sha256": vocabulary_sha256(tokenizer)}
        return {"model": model, "tokenizer": describe_tokenizer(tokenizer) | vocabulary}

    def describe(self) -> Json:
        return self._files | self.with_saes()

    def token_bytes(self, ids: list[int]) -> list[bytes]:
        return self._tokenizer().token_bytes(ids)


def arguments_of(
    settings: Json,
    experiment: AnyExperiment,
    metrics: dict[str, Json] | None = None,
    variants: Sequence[AnyExperiment] | None = None,
) -> Arguments:
    """A copy of a call's arguments, so that no later change to one reaches the record."""
    from ember.experiments.snapshot import snapshot_of
    from ember.records.exact_json import plain

    snapshots = None if variants is None else list(map(snapshot_of, variants))
    return Arguments(plain(settings), metrics or {}, snapshot_of(experiment), snapshots)


def single_origin(
    job: str, model: ModelRecord, prompt: Sequence[int], experiment: AnyExperiment
) -> Origin:
    """The origin of a run or a completion, which is shown but not saved."""
    arguments = Arguments()
    if any(map(may_edit, experiments_in(experiment))):
        from ember.experiments.snapshot import snapshot_of

        arguments = Arguments(experiment=snapshot_of(experiment, is_saved=False))
    return Origin(job, model, {"prompt": [prompt]}, arguments, is_savable=False)
