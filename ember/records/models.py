"""Which model made a result, and how its tokens are spelled. This keeps no file open."""

from __future__ import annotations

import json
from abc import ABC, abstractmethod
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path, PurePath

from ember.convert.sources import describe_origin, ollama_name, source_of
from ember.errors import EmberError
from ember.formats.json_files import Json
from ember.formats.mapped_file import hex_sha256
from ember.plan.plan import ModelInfo
from ember.plan.sites import Site
from ember.text.tokenizer import Tokenizer


class ModelRecord(ABC):
    """`sections` are a result file's `runtime` and any `adapters`."""

    def __init__(self, info: ModelInfo, path: str, sections: Json) -> None:
        self.info, self.path, self.sections = info, path, sections

    def with_saes(self) -> Json:
        """`sections`, with any `saes`. This may hash their files, once."""
        return self.sections

    @property
    def neuronpedia_ids(self) -> dict[int, str]:
        """The id on Neuronpedia of each SAE that has one, by its layer."""
        linked = (each for each in self.sections.get("saes", ()) if "neuronpedia_id" in each)
        return {Site(each["site"]).layer or 0: each["neuronpedia_id"] for each in linked}

    @property
    def name(self) -> str:
        """The file's name, or Ollama's for it, and those of any adapters."""
        adapters = (PurePath(each["path"]).name for each in self.sections.get("adapters", ()))
        return " with ".join([self._ollama_name() or PurePath(self.path).name, *adapters])

    def _ollama_name(self) -> str | None:
        return ollama_name(Path(self.path))

    @property
    def precision(self) -> str:
        return str(self.sections["runtime"]["precision"])

    def _hub(self) -> Json | None:
        with suppress(EmberError):  # The file may be gone.
            return describe_origin(Path(self.path), self.sha256)
        return None

    @property
    def full_name(self) -> str:
        """`name`, and the repository and commit if those are known. This hashes the file, once."""
        hub = self._hub()
        return f"{self.name}, from {source_of(hub)[0]}" if hub else self.name

    def flags(self) -> list[str]:
        """How a command names this model: by its repository if that is known, or else its file."""
        own = f"ollama://{name}" if (name := self._ollama_name()) else PurePath(self.path).name
        source, kind = source_of(hub) if (hub := self._hub()) else (own, None)
        return ["--model", source, "--type", kind] if kind else ["--model", source]

    @property
    @abstractmethod
    def sha256(self) -> str:
        """The hash of the model's file."""

    @abstractmethod
    def describe(self) -> Json:
        """`with_saes`, after a result file's `model` and `tokenizer`."""

    @abstractmethod
    def token_bytes(self, ids: list[int]) -> list[bytes]:
        """Raises an EmberError if the vocabulary is not at hand."""


class StoredModel(ModelRecord):
    """A model as a result file describes it."""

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

    def _hub(self) -> Json | None:
        hub: Json | None = self._files["model"].get("hub")
        return hub

    def _ollama_name(self) -> str | None:
        name: str | None = self._files["model"].get("ollama_name")
        return name

    def describe(self) -> Json:
        return self._files | self.sections

    def token_bytes(self, ids: list[int]) -> list[bytes]:
        raise EmberError("a result file holds only the tokens that it mentions")


def vocabulary_sha256(tokenizer: Tokenizer) -> str:
    """Hash the ordinary tokens' ids and bytes. Converters may differ in the other tokens."""
    ids = tokenizer.ordinary_ids()
    pieces = [piece.hex() for piece in tokenizer.token_bytes(ids)]
    return hex_sha256(json.dumps([ids, pieces]).encode())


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
