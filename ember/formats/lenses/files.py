"""The `.pt` files of jacobian-lens and TransformerLens, and those of tuned-lens."""

import dataclasses
import re
from pathlib import Path
from typing import Any, TypeVar

import msgspec

from ember.errors import EmberError, brief, naming
from ember.formats.json_files import read_json
from ember.formats.lenses.lens import Fitting, Kind, LoadedLens, Marks, Translator
from ember.formats.output import as_input
from ember.formats.torch_file import TorchFile, TorchTensor
from ember.formats.torch_writer import write_torch

T = TypeVar("T")

TUNED_WEIGHTS, TUNED_SETTINGS = "params.pt", "config.json"
_PUBLISHED_NAME = re.compile(r"(.+)_jacobian_lens\.pt")
_MOST_LAYERS = 1024  # Any number of matrices can share one storage, and each is hashed.
_FLOATS = ("F16", "BF16", "F32", "F64")


class _Provenance(msgspec.Struct):
    model_name: str | None = None
    target_layer: int | None = None
    ember_marks: Marks | None = None


class _JacobianFile(_Provenance):
    """A finished lens has `J`. A checkpoint of its fit has the sum over `n_done` prompts."""

    J: dict[int, Any] | None = None
    jacobian_sum: dict[int, Any] = {}
    n_done: int | None = None
    n_prompts: int | None = None
    source_layers: list[int] | None = None
    d_model: int | None = None
    metadata: _Provenance | None = None


class _TunedSettings(msgspec.Struct):
    d_model: int
    num_hidden_layers: int
    base_model_name_or_path: str | None = None
    bias: bool = True
    lens_type: str = "linear_tuned_lens"


def _as(kind: type[T], value: object, what: str) -> T:
    try:
        return msgspec.convert(value, kind, str_keys=True)
    except (msgspec.ValidationError, UnicodeError) as error:
        raise EmberError(f"{what} is not that of a lens: {error!s:.300}") from error


def _tensor(name: str, value: object, *shape: int) -> TorchTensor:
    if not isinstance(value, TorchTensor) or value.kind not in _FLOATS:
        raise EmberError(f"{name} is {'missing' if value is None else 'no tensor of floats'}")
    if value.array.shape != shape or not value.array.size:
        raise EmberError(f"{name} has the shape {value.array.shape}, and not {shape}")
    return value


def _jacobian(file: TorchFile) -> tuple[Fitting, dict[int, Translator]]:
    stored = _as(_JacobianFile, file.value, "its dict")
    n_prompts = stored.n_prompts if stored.n_done is None else stored.n_done
    matrices, count = (stored.jacobian_sum, n_prompts or 0) if stored.J is None else (stored.J, 1)
    if not matrices or min(matrices) < 0 or count < 1:
        raise EmberError(
            f"it has matrices for the layers {brief(list(matrices))}, of {count} prompts"
        )
    if stored.source_layers is not None and {*stored.source_layers} != matrices.keys():
        raise EmberError(
            f"its source_layers are {brief(stored.source_layers)}, but it has matrices for "
            f"{brief(list(matrices))}"
        )
    first = matrices[min(matrices)]
    width = stored.d_model or (
        max(first.array.shape, default=0) if isinstance(first, TorchTensor) else 0
    )
    translators = {
        layer + 1: Translator(_tensor(f"the matrix of layer {layer}", x, width, width), None, count)
        for layer, x in matrices.items()
    }
    about, in_name = stored.metadata or stored, _PUBLISHED_NAME.fullmatch(file.path.name)
    target = stored.target_layer if about.target_layer is None else about.target_layer
    name = about.model_name or stored.model_name or (in_name[1] if in_name else None)
    n_layers = None if target is None else target + 1
    return Fitting(width, n_layers, name, about.ember_marks, n_prompts), translators


def _tuned(file: TorchFile) -> tuple[Fitting, dict[int, Translator]]:
    if not (beside := file.path.with_name(TUNED_SETTINGS)).exists():
        raise EmberError(f"a tuned lens needs its {TUNED_SETTINGS} beside it")
    settings = _as(_TunedSettings, read_json(as_input(beside)), TUNED_SETTINGS)
    if settings.lens_type != "linear_tuned_lens":
        raise EmberError(f"its lens_type is {settings.lens_type!r:.80}, not 'linear_tuned_lens'")
    width, left, translators = settings.d_model, dict(file.value), {}

    def take(name: str, *shape: int) -> TorchTensor:
        return _tensor(name, left.pop(name, None), *shape)

    for layer in range(settings.num_hidden_layers):
        bias = take(f"{layer}.bias", width) if settings.bias else None
        translators[layer] = Translator(take(f"{layer}.weight", width, width), bias)
    if left:
        raise EmberError(f"it has {brief(list(left))}, which {TUNED_SETTINGS} has no place for")
    return Fitting(width, settings.num_hidden_layers, settings.base_model_name_or_path), translators


def read_lens(path: Path) -> LoadedLens:
    file = TorchFile(path)
    keys = file.value.keys() if isinstance(file.value, dict) else set()
    kind: Kind = "tuned" if "0.weight" in keys else "jacobian"
    with naming(f"cannot read {path} as a lens"):
        if keys.isdisjoint({"J", "jacobian_sum", "0.weight"}):
            raise EmberError(
                "a Jacobian lens is a dict with 'J', and a tuned lens one with '0.weight', but "
                f"this has {brief(list(keys)) if keys else 'no keys'}"
            )
        read = _tuned if kind == "tuned" else _jacobian
        lens = LoadedLens(kind, path, *read(file), file.file, read_lens)
        if max(lens.translators) > _MOST_LAYERS:
            raise EmberError(f"it is for more than {_MOST_LAYERS} layers, which no model has")
        _ = lens.sha256  # Hashing refuses values that are not finite.
    return lens


def write_jacobian(path: Path, lens: LoadedLens) -> None:
    """Write a Jacobian lens, less the `model_name`, which TransformerLens takes in one spelling."""
    width, n_layers, _, marks, n_prompts = lens.fitting
    assert n_layers is not None
    layers = [n_run - 1 for n_run in sorted(lens.translators)]
    metadata = {"target_layer": n_layers - 1, "ember_marks": marks and dataclasses.asdict(marks)}
    matrices = {layer: lens.arrays(site)[0] for layer, site in zip(layers, lens.sites, strict=True)}
    sizes = {"n_prompts": n_prompts, "source_layers": layers, "d_model": width}
    write_torch(path, {"J": matrices, **sizes, "metadata": metadata})
