"""One sequence's cache as a safetensors file, in a layout that owes nothing to the kernels."""

import hashlib
import json
from pathlib import Path

import numpy as np

from ember.backends.protocol import Backend, CacheValues
from ember.errors import EmberError
from ember.formats.output import whole_file
from ember.provenance.identity import ModelIdentity
from ember.version import ARITHMETIC_VERSION

_FORMAT, _VERSION = "ember.kv-cache", "1"


def _origin(backend: Backend, model: ModelIdentity) -> dict[str, str | None]:
    """What must match, because each changes the bits that a cache holds."""
    # Under the model's key, so that an ember that knows no adapters refuses the cache too.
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
        running.update(tensors[name].tobytes())
    return running.hexdigest()


def save_cache(
    path: Path, backend: Backend, model: ModelIdentity, tokens: list[int], caches: list[CacheValues]
) -> None:
    import safetensors.numpy

    tensors = {f"cache.{i}": np.ascontiguousarray(values) for i, values in enumerate(caches)}
    tensors["tokens"] = np.array(tokens, np.int32)
    metadata = {"format": _FORMAT, "format_version": _VERSION, "sha256": _checksum(tensors)}
    metadata |= {key: value for key, value in _origin(backend, model).items() if value is not None}
    saved = safetensors.numpy.save(tensors, metadata)
    # The library writes the metadata in a random order. Sorted, it takes the same room.
    size = int.from_bytes(saved[:8], "little")
    header = json.dumps(json.loads(saved[8 : 8 + size]), sort_keys=True, separators=(",", ":"))
    with whole_file(path) as draft, draft.open("wb") as file:
        file.writelines([saved[:8], header.encode().ljust(size), memoryview(saved)[8 + size :]])


def load_cache(
    path: Path, backend: Backend, model: ModelIdentity
) -> tuple[list[int], list[CacheValues]]:
    import safetensors

    try:
        with safetensors.safe_open(path, "numpy") as file:
            metadata = file.metadata() or {}
            if metadata.get("format") != _FORMAT:
                raise EmberError(f"{path} is not a saved cache")
            if (version := metadata.get("format_version")) != _VERSION:
                raise EmberError(
                    f"{path} has format_version {version}; this ember reads {_VERSION}"
                )
            for key, own in _origin(backend, model).items():
                if metadata.get(key) != own:
                    raise EmberError(f"{path} was saved with {key} {metadata.get(key)}, not {own}")
            tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
    except (OSError, TypeError, safetensors.SafetensorError) as error:
        raise EmberError(f"cannot read the saved cache {path}: {error}") from error

    n_tokens = tensors["tokens"].size if "tokens" in tensors else 0
    shapes = {
        f"cache.{i}": (2, n_tokens, cache.n_kv_heads, cache.head_dim)
        for i, cache in enumerate(backend.plan.caches)
    }
    found = {name: tensor.shape for name, tensor in tensors.items()}
    if found != shapes | {"tokens": (n_tokens,)} or _checksum(tensors) != metadata.get("sha256"):
        raise EmberError(f"{path} is damaged: its contents do not match its sha256 and the model")
    return tensors["tokens"].tolist(), [tensors[name] for name in shapes]
