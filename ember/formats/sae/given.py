"""Writes a dictionary that a user holds as arrays into a folder in SAELens's format."""

import json
from pathlib import Path
from typing import Any

import numpy as np
from safetensors.numpy import save

from ember.errors import EmberError, optional_flag, whole_number
from ember.formats import hub
from ember.formats.json_files import Json, read_json, write_json
from ember.formats.mapped_file import hex_sha256, sha256_at
from ember.formats.output import whole_file
from ember.formats.tensors import Floats, as_array

_WEIGHTS, _SETTINGS = "sae_weights.safetensors", "cfg.json"
_LAYOUT = "W_enc is [width, features] and W_dec [features, width], so torch's Linear needs .T"


def _floats(name: str, given: Any, *shape: int | None) -> Floats:
    with np.errstate(over="ignore"):
        array = np.ascontiguousarray(as_array(name, given, np.float32))
    sizes = zip(shape, array.shape, strict=False)
    if array.ndim != len(shape) or not array.size or any(a not in (None, b) for a, b in sizes):
        expected = ", ".join(str(size or "any") for size in shape)
        raise EmberError(f"{name} has the shape {array.shape}, not ({expected}): {_LAYOUT}")
    if not np.isfinite(array).all():
        raise EmberError(f"{name} has values that are not finite")
    return array


def as_saelens(
    given: Json, k: object, subtracts: object, is_transcoder: bool
) -> tuple[dict[str, Floats], Json]:
    """The checked tensors, and the settings. `given` has None for an array that was left out."""
    tensors = {"W_enc": _floats("W_enc", given["W_enc"], None, None)}
    width, n_features = tensors["W_enc"].shape
    tensors["W_dec"] = _floats(
        "W_dec", given["W_dec"], n_features, None if is_transcoder else width
    )
    for name, size in (("b_enc", n_features), ("b_dec", tensors["W_dec"].shape[1])):
        tensors[name] = _floats(name, np.zeros(size) if given[name] is None else given[name], size)
    subtracts = optional_flag("apply_b_dec_to_input", subtracts)
    if subtracts and is_transcoder:
        raise EmberError("a transcoder's b_dec is of its output, so it cannot apply to the input")
    if subtracts is None and not is_transcoder and tensors["b_dec"].any():
        raise EmberError(
            "say whether your encoder reads x - b_dec, or x itself: give apply_b_dec_to_input=True "
            "or False"
        )
    settings: Json = {"d_in": width, "d_sae": n_features, "apply_b_dec_to_input": bool(subtracts)}
    architecture = "transcoder" if is_transcoder else "standard"
    if (threshold := given["threshold"]) is not None:
        each = np.full(n_features, threshold) if np.ndim(threshold) == 0 else threshold
        tensors["threshold"] = _floats("threshold", each, n_features)
        architecture = "jumprelu_transcoder" if is_transcoder else "jumprelu"
    if k is not None:
        if threshold is not None:
            raise EmberError("give either k or threshold, not both")
        if (k := whole_number("k", k, 1)) > n_features:
            raise EmberError(f"k is {k}, but there are only {n_features} features")
        settings["k"], architecture = k, "topk_transcoder" if is_transcoder else "topk"
    return tensors, settings | {"architecture": architecture}


def write_folder(tensors: dict[str, Floats], settings: Json, folder: Path | None) -> Path:
    """Write the SAE and return its file of weights. By default, the folder is in ember's cache.

    That folder is named by the contents.
    """
    data = save(tensors)
    sha256 = hex_sha256(data)
    if folder is None:
        name = hex_sha256(json.dumps([sha256, settings]).encode())[:16]
        folder = hub.cache_folder() / "saes" / name
    weights, beside = folder / _WEIGHTS, folder / _SETTINGS
    is_other = beside.is_file() and read_json(beside) != settings
    if is_other or (weights.is_file() and sha256_at(weights) != sha256):
        raise EmberError(f"{folder} already holds another SAE: give a new folder")
    if weights.is_file() and beside.is_file():
        return weights
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise EmberError(f"cannot make {folder}: {error.strerror}") from error
    write_json(beside, settings)
    with whole_file(weights) as draft:
        draft.write_bytes(data)
    return weights
