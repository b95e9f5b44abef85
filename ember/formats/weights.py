"""A file's weights as floats, for reading."""

from collections.abc import Iterable, Iterator, Mapping, Sequence

import numpy as np
from numpy.typing import NDArray

from ember.errors import EmberError, check_ids
from ember.formats.gguf_reader import GGUFFile
from ember.formats.lora.adapter import EMBEDDING, HEAD, Adapter
from ember.formats.tensors import Tensor


class Weights(Mapping[str, NDArray[np.float32]]):
    """A model's weights as float32, by their GGUF names. `Model.weights` gives it.

    A matrix is [out, in]. Each look-up dequantizes the weight into a new, read-only array, and
    includes what any adapters add to it. If a model's output head is its embedding, and an adapter
    changes either of them, the head is listed apart as "output.weight".
    """

    def __init__(self, file: GGUFFile, adapters: Sequence[Adapter] = ()) -> None:
        self._file, self._tensors, self._adapters = file, file.tensors, adapters
        if any(adapter.updates.keys() & {EMBEDDING, HEAD} for adapter in adapters):
            self._tensors = {HEAD: file.tensors[EMBEDDING]} | file.tensors

    def __repr__(self) -> str:
        return f"<ember weights, {len(self)} tensors of {self._file.path}>"

    def __iter__(self) -> Iterator[str]:
        return iter(self._tensors)

    def __len__(self) -> int:
        return len(self._tensors)

    def __contains__(self, name: object) -> bool:
        return isinstance(name, str) and name in self._tensors

    def __getitem__(self, name: str) -> NDArray[np.float32]:
        tensor = self._tensor(name)
        return self._values(name, slice(None)).reshape(tensor.shape)

    def rows(self, name: str, rows: Iterable[int]) -> NDArray[np.float32]:
        """Some rows of a matrix, such as a few tokens' embeddings, without dequantizing the rest.

        Args:
            name: The matrix, such as "token_embd.weight".
            rows: Indices along its first axis.

        Returns:
            Read-only float32, [len(rows), in].
        """
        tensor = self._tensor(name)
        try:
            chosen = np.array(check_ids(rows, len(tensor.data)), np.int32)
        except EmberError:
            raise EmberError(f"{name} has rows 0 to {len(tensor.data) - 1}, not {rows!r}") from None
        return self._values(name, chosen)

    def _values(self, name: str, rows: slice | NDArray[np.int32]) -> NDArray[np.float32]:
        self._require_unchanged()
        values = self._tensors[name].dequantize(rows)
        for adapter in self._adapters:
            if name in adapter.updates:
                values = adapter.updates[name].added_to(values, rows)
        values = _frozen(values)
        self._require_unchanged()
        return values

    def _require_unchanged(self) -> None:
        self._file.require_unchanged()
        for adapter in self._adapters:
            adapter.file.require_unchanged()

    def _tensor(self, name: str) -> Tensor:
        if name not in self:
            raise _UnknownWeight(f"there is no weight {name!r}: list(model.weights) has the names")
        return self._tensors[name]


class _UnknownWeight(EmberError, KeyError):
    __str__ = EmberError.__str__


def _frozen(values: NDArray[np.float32]) -> NDArray[np.float32]:
    own = values if values.flags.writeable else values.copy()  # F32 comes as a view of the file.
    own.flags.writeable = False
    return own
