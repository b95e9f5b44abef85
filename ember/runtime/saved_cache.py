"""One sequence's cache as a safetensors file, in a layout that owes nothing to the kernels.

The file has `tokens`, `marks` and each `cache.N`. A recurrent model adds each `state.N`, and for
each edited site `positions.SITE` and `edits.SITE`: those rows, end to end. Formats 1 and, for a
recurrent model, 2 lack `marks`, and their checksum does not cover the header.
"""

import hashlib
import json
import math
from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ember.backends.protocol import Backend, CacheValues
from ember.errors import EmberError
from ember.formats.output import whole_file
from ember.formats.suffixes import check_suffix
from ember.plan.ops.site import AtSite
from ember.plan.plan import Plan
from ember.plan.sites import Site
from ember.records.identity import ModelIdentity
from ember.row_tokens import RowToken
from ember.runtime.edit_log import EditedRows
from ember.runtime.marks import UNEDITED, UNKNOWN
from ember.version import ARITHMETIC_VERSION

_FORMAT, _VERSIONS = "ember.kv-cache", ("1", "2", "3")
# The types that a tensor may have, by the first part of its name. No two of a kind have one size,
# so a changed type is noticed even in the formats whose checksum does not cover it.
_FLOATS = ("F16", "F32", "F64")
_DTYPES: dict[str, tuple[str, ...]] = {"cache": _FLOATS, "state": _FLOATS, "edits": ("F32",)}
_DTYPES |= {"tokens": ("I32",), "positions": ("I32",), "marks": ("I64",)}


class Saved(NamedTuple):
    tokens: list[int]
    #: The caches and recurrent states, as `Session.read` gives them.
    states: list[CacheValues]
    #: What edits wrote at each position. Empty unless the model is recurrent.
    edits: list[EditedRows]
    #: How each row was edited.
    marks: list[int]


def _shapes(plan: Plan, n_tokens: int) -> dict[str, tuple[int, ...]]:
    """The shape of each cache and recurrent state, by its name in the file."""
    shapes: dict[str, tuple[int, ...]] = {
        f"cache.{i}": (2, n_tokens, cache.n_kv_heads, cache.head_dim)
        for i, cache in enumerate(plan.caches)
    }
    return shapes | {f"state.{i}": state.shape for i, state in enumerate(plan.recurrences)}


def _edits_as_tensors(edits: list[EditedRows]) -> dict[str, CacheValues]:
    edited, tensors = defaultdict[Site, list[int]](list), {}
    for position, rows in enumerate(edits):
        for site in rows:
            edited[site].append(position)
    for site, positions in edited.items():
        tensors[f"positions.{site}"] = np.array(positions, np.int32)
        tensors[f"edits.{site}"] = np.concatenate([edits[at][site].ravel() for at in positions])
    return tensors


def _take_edits(tensors: dict[str, CacheValues], plan: Plan, n_tokens: int) -> list[EditedRows]:
    """The inverse of `_edits_as_tensors`. It removes the tensors that it used from `tensors`.

    Any that do not fit the model stay there, and the caller then finds the file damaged.
    """
    edits: list[EditedRows] = [{} for _ in range(n_tokens)]
    for op in plan.ops:
        if not isinstance(op, AtSite) or op.chosen_only:
            continue
        names = f"positions.{op.site}", f"edits.{op.site}"
        if not tensors.keys() >= set(names):
            continue
        positions, values = tensors[names[0]].ravel().tolist(), tensors[names[1]].ravel()
        shapes = [op.out.shape(position + 1) for position in positions]
        ends = np.cumsum([0, *map(math.prod, shapes)])
        if ends[-1] == len(values) and all(0 <= position < n_tokens for position in positions):
            for i, position in enumerate(positions):
                edits[position][op.site] = values[ends[i] : ends[i + 1]].reshape(shapes[i])
            del tensors[names[0]], tensors[names[1]]
    return edits


def _origin(backend: Backend, model: ModelIdentity) -> dict[str, str | None]:
    """What must match, because each changes the bits that a cache holds."""
    # Adapters and corrected keys go under the model's key, so that an older ember, which would
    # ignore a new key, refuses the cache too.
    adapters = "".join(f" with the adapter {each.fingerprint}" for each in backend.plan.adapters)
    corrected = "".join(f" with {key} corrected" for key in backend.plan.corrected_keys)
    return {
        "model_sha256": model.sha256 + corrected + adapters,
        "precision": backend.precision,
        "backend": backend.name,
        "arithmetic_version": str(ARITHMETIC_VERSION),
        "long_rope": "True" if backend.plan.long_rope else None,
    }


def _checksum(tensors: dict[str, CacheValues], metadata: dict[str, str]) -> str:
    running = hashlib.sha256()
    if covers_header := metadata["format_version"] == _VERSIONS[-1]:
        fields = {key: value for key, value in metadata.items() if key != "sha256"}
        running.update(json.dumps(fields, sort_keys=True).encode())
    for name, tensor in sorted(tensors.items()):
        if covers_header:
            running.update(json.dumps([name, tensor.dtype.name, tensor.shape]).encode())
        elif name.startswith("edits."):
            running.update(name.encode())
        running.update(tensor.tobytes())
    return running.hexdigest()


def _lasting_marks(plan: Plan, sequence: Saved) -> list[int]:
    """A file holds neither an image's rows nor an SAE, so no mark vouches for those."""
    has_sae = any(site.stage == "features" for site in plan.sites)
    return [
        UNKNOWN if isinstance(token, RowToken) or (has_sae and mark != UNEDITED) else mark
        for token, mark in zip(sequence.tokens, sequence.marks, strict=True)
    ]


def save_cache(path: Path, backend: Backend, model: ModelIdentity, sequence: Saved) -> None:
    import safetensors.numpy

    plan, tokens = backend.plan, np.array(sequence.tokens, np.int32)
    states = zip(_shapes(plan, len(tokens)), sequence.states, strict=True)
    tensors = {name: np.ascontiguousarray(values) for name, values in states}
    tensors |= {"tokens": tokens} | _edits_as_tensors(sequence.edits)
    tensors["marks"] = np.array(_lasting_marks(plan, sequence), np.int64)
    metadata = {"format": _FORMAT, "format_version": _VERSIONS[-1]}
    metadata |= {key: value for key, value in _origin(backend, model).items() if value is not None}
    metadata["sha256"] = _checksum(tensors, metadata)
    saved = safetensors.numpy.save(tensors, metadata)
    # The library writes the metadata in a random order. Sorted, it takes the same room.
    size = int.from_bytes(saved[:8], "little")
    header = json.dumps(json.loads(saved[8 : 8 + size]), sort_keys=True, separators=(",", ":"))
    with whole_file(check_suffix(path, ".safetensors")) as draft, draft.open("wb") as file:
        file.writelines([saved[:8], header.encode().ljust(size), memoryview(saved)[8 + size :]])


def _read(path: Path) -> tuple[dict[str, str], dict[str, CacheValues]]:
    """The metadata and the tensors of a cache whose checksum holds."""
    import safetensors

    try:
        with safetensors.safe_open(path, "numpy") as file:
            metadata, names = file.metadata() or {}, file.keys()
            if metadata.get("format") != _FORMAT:
                raise EmberError(f"{path} is not a saved cache")
            if (version := metadata.get("format_version")) not in _VERSIONS:
                raise EmberError(f"{path} has format_version {version}; this ember reads 1 to 3")
            for name in names:
                dtype = file.get_slice(name).get_dtype()
                if dtype not in _DTYPES.get(name.partition(".")[0], ()):
                    raise EmberError(f"{path} is damaged: it has a tensor {name} of type {dtype}")
            tensors = {name: file.get_tensor(name) for name in names}
    except OSError as error:
        raise EmberError(f"cannot read the saved cache {path}: {error}") from error
    except safetensors.SafetensorError as error:
        raise EmberError(f"cannot read {path}, which is damaged or no cache: {error}") from error
    if _checksum(tensors, metadata) != metadata.get("sha256"):
        raise EmberError(f"{path} is damaged: its contents do not match its sha256")
    return metadata, tensors


def load_cache(path: Path, backend: Backend, model: ModelIdentity) -> Saved:
    (metadata, tensors), plan = _read(path), backend.plan
    for key, own in _origin(backend, model).items():
        if metadata.get(key) != own:
            raise EmberError(f"{path} was saved with {key} {metadata.get(key)}, not {own}")
    n_tokens = tensors["tokens"].size if "tokens" in tensors else 0
    if metadata["format_version"] == ("2" if plan.recurrences else "1"):
        tensors.setdefault("marks", np.full(n_tokens, UNKNOWN))
    shapes = _shapes(plan, n_tokens)
    edits = _take_edits(tensors, plan, n_tokens) if plan.recurrences else []
    found = {name: tensor.shape for name, tensor in tensors.items()}
    if found != shapes | {"tokens": (n_tokens,), "marks": (n_tokens,)}:
        raise EmberError(f"{path} is damaged: its tensors do not fit the model")
    states = [tensors[name] for name in shapes]
    return Saved(tensors["tokens"].tolist(), states, edits, tensors["marks"].tolist())
