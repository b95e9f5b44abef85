"""One sequence's cache as a safetensors file, in a layout that owes nothing to the kernels.

Format 1 has `tokens` and each `cache.N`. Format 2 is written only for a recurrent model. It adds
each `state.N`, and for each edited site `positions.SITE` and `edits.SITE`: those rows, end to end.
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
from ember.plan.ops.site import AtSite
from ember.plan.plan import Plan
from ember.plan.sites import Site
from ember.provenance.identity import ModelIdentity
from ember.runtime.edit_log import EditedRows
from ember.version import ARITHMETIC_VERSION

_FORMAT, _VERSIONS = "ember.kv-cache", ("1", "2")


class Saved(NamedTuple):
    tokens: list[int]
    #: As `Session.read` gives them.
    states: list[CacheValues]
    #: What edits wrote at each position. Empty unless the model is recurrent.
    edits: list[EditedRows]


def _version_for(plan: Plan) -> str:
    return "2" if plan.recurrences else "1"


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
        if [tensors[name].dtype for name in names if name in tensors] != [np.int32, np.float32]:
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
    # Adapters go under the model's key, so that an older ember, which would ignore a new key,
    # refuses the cache too.
    adapters = "".join(f" with the adapter {each.fingerprint}" for each in backend.plan.adapters)
    return {
        "model_sha256": model.sha256 + adapters,
        "precision": backend.precision,
        "backend": backend.name,
        "arithmetic_version": str(ARITHMETIC_VERSION),
        "long_rope": "True" if backend.plan.long_rope else None,
    }


def _checksum(tensors: dict[str, CacheValues]) -> str:
    running = hashlib.sha256()
    for name in sorted(tensors):
        if name.startswith("edits."):  # The name says where they act, and no shape checks it.
            running.update(name.encode())
        running.update(tensors[name].tobytes())
    return running.hexdigest()


def save_cache(path: Path, backend: Backend, model: ModelIdentity, sequence: Saved) -> None:
    import safetensors.numpy

    plan, tokens = backend.plan, np.array(sequence.tokens, np.int32)
    states = zip(_shapes(plan, len(tokens)), sequence.states, strict=True)
    tensors = {name: np.ascontiguousarray(values) for name, values in states}
    tensors |= {"tokens": tokens} | _edits_as_tensors(sequence.edits)
    version = _version_for(plan)
    metadata = {"format": _FORMAT, "format_version": version, "sha256": _checksum(tensors)}
    metadata |= {key: value for key, value in _origin(backend, model).items() if value is not None}
    saved = safetensors.numpy.save(tensors, metadata)
    # The library writes the metadata in a random order. Sorted, it takes the same room.
    size = int.from_bytes(saved[:8], "little")
    header = json.dumps(json.loads(saved[8 : 8 + size]), sort_keys=True, separators=(",", ":"))
    with whole_file(path) as draft, draft.open("wb") as file:
        file.writelines([saved[:8], header.encode().ljust(size), memoryview(saved)[8 + size :]])


def load_cache(path: Path, backend: Backend, model: ModelIdentity) -> Saved:
    import safetensors

    try:
        with safetensors.safe_open(path, "numpy") as file:
            metadata = file.metadata() or {}
            if metadata.get("format") != _FORMAT:
                raise EmberError(f"{path} is not a saved cache")
            if (version := metadata.get("format_version")) not in _VERSIONS:
                raise EmberError(f"{path} has format_version {version}; this ember reads 1 and 2")
            for key, own in _origin(backend, model).items():
                if metadata.get(key) != own:
                    raise EmberError(f"{path} was saved with {key} {metadata.get(key)}, not {own}")
            if version != (due := _version_for(backend.plan)):
                raise EmberError(f"{path} has format_version {version}, but this model's is {due}")
            tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
    except (OSError, TypeError, safetensors.SafetensorError) as error:
        raise EmberError(f"cannot read the saved cache {path}: {error}") from error

    n_tokens = tensors["tokens"].size if "tokens" in tensors else 0
    shapes, is_whole = _shapes(backend.plan, n_tokens), _checksum(tensors) == metadata.get("sha256")
    edits = _take_edits(tensors, backend.plan, n_tokens) if backend.plan.recurrences else []
    found = {name: tensor.shape for name, tensor in tensors.items()}
    if found != shapes | {"tokens": (n_tokens,)} or not is_whole:
        raise EmberError(f"{path} is damaged: its contents do not match its sha256 and the model")
    return Saved(tensors["tokens"].tolist(), [tensors[name] for name in shapes], edits)
