"""Which model made a result. This keeps no file open, and hashes the model only when asked."""

from __future__ import annotations

import dataclasses
import hashlib
import json
import pickle
import weakref
from abc import ABC, abstractmethod
from collections.abc import Iterable
from contextlib import suppress
from functools import cached_property
from pathlib import PurePath
from typing import Any

from ember.api.loading import LoadedModel
from ember.backends.protocol import Backend
from ember.convert.sources import source_of
from ember.errors import EmberError
from ember.formats.gguf_reader import open_gguf
from ember.formats.json_files import Json
from ember.formats.lora.adapter import describe_adapters
from ember.formats.sae.in_a_model import describe_saes
from ember.plan.plan import ModelInfo
from ember.provenance.identity import ModelIdentity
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


class ModelRecord(ABC):
    """`sections` are a result file's `runtime`, and its `adapters` and `saes` if there are any."""

    def __init__(self, info: ModelInfo, path: str, sections: Json) -> None:
        self.info, self.path, self.sections = info, path, sections

    @property
    def name(self) -> str:
        """The file's name, and those of any adapters."""
        paths = [self.path, *(each["path"] for each in self.sections.get("adapters", ()))]
        return " with ".join(PurePath(path).name for path in paths)

    @property
    def precision(self) -> str:
        return str(self.sections["runtime"]["precision"])

    def flags(self) -> list[str]:
        """How a command names this model: by its repository if that is known, or else its file."""
        with suppress(EmberError):  # The file may be gone.
            if hub := self.describe()["model"].get("hub"):
                source, kind = source_of(hub)
                return ["--model", source, "--type", kind] if kind else ["--model", source]
        return ["--model", PurePath(self.path).name]

    @property
    @abstractmethod
    def sha256(self) -> str:
        """Of the model's file."""

    @abstractmethod
    def describe(self) -> Json:
        """`sections`, after a result file's `model` and `tokenizer`."""

    @abstractmethod
    def token_bytes(self, ids: list[int]) -> list[bytes]:
        """Raises an EmberError if the vocabulary is not at hand."""


class StoredModel(ModelRecord):
    """As a result file describes it."""

    def __init__(self, document: Json) -> None:
        self._files = {key: document[key] for key in ("model", "tokenizer")}
        sections: Json = {
            key: document[key] for key in ("runtime", "adapters", "saes") if key in document
        }
        info, path = document["model"]["info"], str(document["model"]["path"].file)
        super().__init__(ModelInfo(**info), path, sections)

    @property
    def sha256(self) -> str:
        return str(self._files["model"]["sha256"])

    def describe(self) -> Json:
        return self._files | self.sections

    def token_bytes(self, ids: list[int]) -> list[bytes]:
        raise EmberError("a result file holds only the tokens that it mentions")


class UsedModel(ModelRecord):
    """One that was open when the result was made. Once it is closed, its file is opened again."""

    def __init__(self, model: LoadedModel) -> None:
        backend, given = model.backend, model.reader.given_tokenizer
        runtime = describe_engine(backend) | {"reading_version": model.identity.reading_version}
        added = describe_adapters(backend.plan.adapters) | describe_saes(model.saes)
        super().__init__(backend.plan.info, str(model.identity.path), {"runtime": runtime} | added)
        self._file, self._stamps = model.identity.path, model.identity.stamps
        self._known_sha256: str | None = None
        self._live_identity: weakref.ref[ModelIdentity] | None = weakref.ref(model.identity)
        self._live_reader = weakref.ref(model.reader) if given is None else None
        self._live_tokenizer = None if given is None else weakref.ref(given)
        #: A tokenizer's pickle is only its paths and its hash.
        self._given_tokenizer = None if given is None else pickle.dumps(given)

    def __getstate__(self) -> dict[str, Any]:
        """A hash that is known goes along, so that a copy of the file elsewhere will do."""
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
        return self._files | self.sections

    def token_bytes(self, ids: list[int]) -> list[bytes]:
        return self._tokenizer().token_bytes(ids)


def vocabulary_sha256(tokenizer: Tokenizer) -> str:
    """Of each ordinary token's id and bytes, on which two converters of one model agree."""
    ids = tokenizer.ordinary_ids()
    pieces = [piece.hex() for piece in tokenizer.token_bytes(ids)]
    return hashlib.sha256(json.dumps([ids, pieces]).encode()).hexdigest()


class Spellings:
    """The bytes of the tokens that a result mentions. It stands in for a tokenizer."""

    def __init__(self, model: ModelRecord, known: dict[int, bytes]) -> None:
        self._model, self.known = model, known

    def learn(self, ids: Iterable[int]) -> None:
        """Ask the model's vocabulary for those ids that are new."""
        if new := sorted(set(map(int, ids)) - self.known.keys()):
            self.known.update(zip(new, self._model.token_bytes(new), strict=True))

    def token_bytes(self, ids: Iterable[int]) -> list[bytes]:
        """A token that cannot be looked up is shown by its id, as `<123>`."""
        ids = list(ids)
        try:
            self.learn(ids)
        except EmberError:
            return [self.known.get(token, b"<%d>" % token) for token in ids]
        return [self.known[token] for token in ids]

    def labels(self, ids: Iterable[int]) -> list[str]:
        return [piece.decode(errors="backslashreplace") for piece in self.token_bytes(ids)]
