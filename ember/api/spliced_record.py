"""What the results of a spliced model keep of it."""

from dataclasses import replace
from functools import cached_property
from typing import Any

from ember.api.loading import LoadedModel
from ember.api.origins import UsedModel
from ember.formats.json_files import Json, entry_for
from ember.records.models import ModelRecord


class SplicedRecord(ModelRecord):
    """The SAEs' files are hashed only when a record needs that, since a set has gigabytes."""

    def __init__(self, model: LoadedModel) -> None:
        self._plain, self._saes = UsedModel(replace(model, saes=())), model.saes
        self.info, self.path = self._plain.info, self._plain.path

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"sections": self.sections, "_saes": ()}

    @cached_property
    def sections(self) -> Json:  # type: ignore[override]
        return self._plain.sections | entry_for("saes", self._saes)

    @property
    def name(self) -> str:
        return self._plain.name

    @property
    def precision(self) -> str:
        return self._plain.precision

    @property
    def sha256(self) -> str:
        return self._plain.sha256

    def describe(self) -> Json:
        return self._plain.describe() | self.sections

    def token_bytes(self, ids: list[int]) -> list[bytes]:
        return self._plain.token_bytes(ids)
