"""What every format is read into: a coder (an SAE or a transcoder), and how it was trained."""

import re
from dataclasses import dataclass, replace
from decimal import Context, Decimal
from functools import cached_property
from typing import Literal, NamedTuple

import numpy as np

from ember.formats.tensors import Floats, Tensor, widen

#: The "signed" ones have no ReLU. With "identity", the features are the pre-activations.
Activation = Literal[
    "relu",
    "jumprelu",
    "gated",
    "topk",
    "abstopk",
    "groupmax",
    "signed_jumprelu",
    "signed_topk",
    "identity",
]
Normalization = Literal["none", "layer_norm", "constant_norm_rescale"]

_VIEWS = {"F32": "<f4", "F16": "<f2", "BF16": "<u2"}
_ROWS_AT_ONCE = 1024


class Matrix(NamedTuple):
    """`tensor` is [out, in] as a GGUF matrix is, or [in, out] if it is `transposed`."""

    tensor: Tensor
    transposed: bool

    @property
    def n_inputs(self) -> int:
        return self.tensor.shape[0 if self.transposed else 1]

    @property
    def n_outputs(self) -> int:
        return self.tensor.shape[1 if self.transposed else 0]

    @property
    def T(self) -> "Matrix":
        return Matrix(self.tensor, not self.transposed)

    def of_inputs(self, inputs: slice | list[int]) -> Floats:
        """A new array of what each of these inputs is multiplied by, [inputs, out]."""
        values = self.tensor.data.view(_VIEWS[self.tensor.type.name])
        return widen(np.array(values[inputs] if self.transposed else values[:, inputs].T))


@dataclass(frozen=True, eq=False)
class Coder:
    """features = activation(x @ encoder + encoder_bias); output = features @ decoder + its bias."""

    activation: Activation
    encoder: Matrix
    encoder_bias: Floats
    decoder: Matrix
    decoder_bias: Floats
    is_transcoder: bool = False
    #: Whether the decoder's bias is first subtracted from x, after any normalization.
    subtracts_bias: bool = False
    normalization: Normalization = "none"
    #: The thresholds of "jumprelu". "gated" tests x @ encoder by them, before any factor or bias.
    thresholds: Floats | None = None
    #: For "gated": what x @ encoder is multiplied by before its bias is added.
    gains: Floats | None = None
    k: int = 0
    #: Whether features are scaled as if each of the decoder's rows had the norm 1.
    by_decoder_norm: bool = False
    #: The output also gains x @ skip.
    skip: Matrix | None = None
    #: In a cross-layer set, entry j is as `decoder`, and writes to the layer j + 1 further on.
    later_decoders: tuple[Matrix, ...] = ()
    #: Whether a threshold is for its feature times the norm of that feature's row of the decoder.
    tests_by_decoder_norm: bool = False
    #: If the files state them: what x is first multiplied by, and what the output is divided by.
    scales: tuple[float, float] | None = None

    @property
    def input_width(self) -> int:
        return self.encoder.n_inputs

    @property
    def n_features(self) -> int:
        return self.encoder.n_outputs

    @cached_property
    def decoder_norms(self) -> Floats:
        """The squares are summed in order, in float64, so that every machine has the same bits."""
        decoder, sums = self.decoder, np.zeros(self.decoder.n_inputs)
        if decoder.transposed:
            for first in range(0, len(sums), _ROWS_AT_ONCE):
                rows = slice(first, first + _ROWS_AT_ONCE)
                squares = np.square(decoder.of_inputs(rows), dtype=np.float64)
                sums[rows] = np.cumsum(squares, axis=1)[:, -1]
        else:
            for output in range(decoder.n_outputs):
                sums += np.square(decoder.T.of_inputs([output])[0], dtype=np.float64)
        return np.sqrt(sums).astype(np.float32)


@dataclass(frozen=True)
class Training:
    """What a coder's files say about its training. None means that they do not say."""

    #: The files' own name for where the coder reads, for messages.
    hook: str | None = None
    site: str | None = None
    output_site: str | None = None
    #: Whether the output site stands for a module's result, which a norm may still follow.
    is_module_output: bool = False
    #: How TransformerLens had changed the model's weights.
    center: bool | None = False
    fold_value_biases: bool | None = False
    fold_ln: bool | None = False
    #: Whether inputs were multiplied by a constant that the weights do not hold.
    needs_scaling: bool = False
    prepend_bos: bool | None = None
    context_size: int | None = None
    l0: float | None = None
    #: The name for where it writes, in files that have one apart from `hook`.
    output_hook: str | None = None
    #: For a layer of a cross-layer set, how many layers the set has.
    set_layers: int = 0
    #: Whether the sites are from a list or a path, which a copy of the coder's files would lack.
    is_listed: bool = False


def layer_in(name: str) -> int:
    """The layer of a set's member: the first number in the name of its file or folder."""
    return int(re.findall(r"\d+", name)[0])


def slices_from(decoder: Tensor, first: int) -> list[Matrix]:
    """A cross-layer decoder [features, layers, width], as a view for each layer from `first`."""
    n_features, n_layers, width = decoder.shape
    shape, data = (n_features, n_layers * width), decoder.data.reshape(n_features, -1)
    whole = replace(decoder, shape=shape, data=data)
    slices = (whole.columns(n * width, (n + 1) * width) for n in range(first, n_layers))
    return [Matrix(each, transposed=True) for each in slices]


def exp(values: Floats) -> Floats:
    """exp, taken in Decimal because its last bit differs between C libraries."""
    context = Context(prec=20, traps=[])
    with np.errstate(over="ignore"):
        return np.array([float(context.exp(Decimal(x))) for x in values.tolist()], np.float32)
