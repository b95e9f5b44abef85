"""Refuses a lens that is for another model. Another quantization is the same model."""

from collections.abc import Iterator

import numpy as np

from ember import EmberError, Model
from ember.api.access import require_one_stream
from ember.convert.sources import describe_origin
from ember.formats.lenses.lens import LoadedLens, Marks
from ember.formats.lenses.names import contradicting, is_among
from ember.plan.values import Doubles

_MARKED_VALUES = 32
_MARKED_NORMS = ("attn_norm.weight", "post_attention_norm.weight", "output_norm.weight")
_MARKED_MATRICES = ("token_embd.weight", "attn_output.weight", "ffn_down.weight")
_BF16_ROUNDING = 2.0**-8
_LEAST_COSINE = 0.7  # Weights of 2 bits keep about 0.95, and unrelated weights have 0.


def marks_of(model: Model) -> Marks:
    weights = model.weights
    gains = {name: weights[name] for name in weights if name.endswith(_MARKED_NORMS)}
    rows = {name: weights.rows(name, [1])[0] for name in weights if name.endswith(_MARKED_MATRICES)}
    return Marks(
        {name: values[:_MARKED_VALUES].tolist() for name, values in gains.items()},
        {name: values[:_MARKED_VALUES].tolist() for name, values in rows.items()},
        [f"{each.sha256} at {each.strength}" for each in model.adapters],
    )


def _paired(was: dict[str, list[float]], now: dict[str, list[float]]) -> tuple[Doubles, Doubles]:
    """The values that both marks have, since converters differ in the tensors that they write."""
    pairs = [pair for name in was for pair in zip(was[name], now.get(name, ()), strict=False)]
    # A damaged file may hold any number.
    old, new = np.nan_to_num(np.array(pairs, np.float64)).clip(-1e30, 1e30).reshape(-1, 2).T
    return old, new


def _other_weights(was: Marks, model: Model) -> Iterator[str]:
    now = marks_of(model)
    old, new = _paired(was.rows, now.rows)
    if (old * new).sum() < _LEAST_COSINE * np.sqrt(np.square(old).sum() * np.square(new).sum()):
        yield "it was fitted on other weights"
    old, new = _paired(was.gains, now.gains)
    # A checkpoint may have been rounded to 16 bits. A converter then adds 1 to Gemma's gains.
    size = np.abs(old) + model.info.architecture.startswith("gemma")
    if (np.abs(old - new) > _BF16_ROUNDING * size + 1e-7).any():
        yield "it was fitted on a model with other norm weights, as a fine-tuned one has"
    if not set(was.adapters) <= set(now.adapters):
        yield "it was fitted with an adapter that this model lacks, or has at another strength"


def _names_of(model: Model) -> list[str]:
    return [model.info.name, model.path.stem]


def _other_name(lens: LoadedLens, wanted: str, model: Model) -> Iterator[str]:
    if is_among(wanted, names := _names_of(model)):
        return  # Finding the repository would hash the model's file.
    hub = describe_origin(model.path, model.sha256) or {}
    if hub.get("file"):  # A repository of GGUF files is named as freely as the files are.
        checkpoint, names = None, [*names, hub["repo"]]
    else:
        checkpoint = hub.get("repo")
    if name := contradicting(wanted, checkpoint, names):
        is_from_file = lens.path and lens.path.name == f"{wanted}_jacobian_lens.pt"
        source = "its file's name says that " if is_from_file else ""
        yield f"{source}it was fitted on {wanted:.200}, and this is {name}"


def _depth_of(lens: LoadedLens, model: Model) -> int:
    """The depth of the lens's model, which is guessed from the matrices if the lens lacks it."""
    width, _, name, *_ = lens.fitting
    deepest, n_layers = max(lens.translators), model.info.n_layers
    if deepest == n_layers and (lens.arrays(lens.sites[-1])[0] == np.eye(width)).all():
        return lens.fitting.n_layers or n_layers
    if lens.fitting.n_layers is not None:
        return max(lens.fitting.n_layers, deepest + 1)
    is_named = name is not None and is_among(name, _names_of(model))
    is_whole = deepest == len(lens.translators) > 1 and not is_named
    return deepest + 1 if is_whole else max(deepest + 1, n_layers)


def require_fitting(lens: LoadedLens, model: Model, any_model: bool) -> None:
    """Refuse a lens of another model. With `any_model`, refuse only what cannot be computed."""
    require_one_stream(model, "a fitted lens", "use the plain logit_lens")
    info, (width, _, name, marks, _) = model.info, lens.fitting
    refusal = (
        f"the lens{f' {lens.path}' if lens.path else ''} is for another model than {info.name}"
    )
    if width != info.hidden_size:
        raise EmberError(f"{refusal}: its width is {width}, and not {info.hidden_size}")
    depth, causes = _depth_of(lens, model), []
    if depth != info.n_layers:
        leads = "leads" if lens.fitting.n_layers else "seems, by its matrices, to lead"
        causes.append(
            f"it {leads} to the end of {depth} layers, and this model has {info.n_layers}"
        )
    if depth > info.n_layers:
        raise EmberError(f"{refusal}: {causes[0]}")
    if any_model:
        return
    if marks:
        causes += _other_weights(marks, model)
    elif name:
        causes += _other_name(lens, name, model)
    if causes:
        raise EmberError(f"{refusal}: {causes[0]}. To use it anyway, give any_model (--any-model)")
