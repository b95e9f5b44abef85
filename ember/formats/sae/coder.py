"""What every format is read into: a coder (an SAE or a transcoder), and how it was trained."""

import re
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

from ember.formats.tensors import Floats, Tensor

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


class Matrix(NamedTuple):
    """`tensor` is [out, in] as a GGUF matrix is, or [in, out] if it is `transposed`."""

    tensor: Tensor
    transposed: bool


@dataclass(frozen=True, eq=False)
class Coder:
    """features = activation(x @ encoder + encoder_bias); output = features @ decoder + its bias."""

    activation: Activation
    encoder: Matrix
    encoder_bias: Floats
    #: [features, output width]
    decoder: Tensor
    decoder_bias: Floats
    is_transcoder: bool = False
    #: Whether the decoder's bias is first subtracted from x, after any normalization.
    subtracts_bias: bool = False
    normalization: Normalization = "none"
    #: For "jumprelu". "gated" tests x @ encoder against them, before any factor or bias.
    thresholds: Floats | None = None
    #: For "gated": what x @ encoder is multiplied by before its bias is added.
    gains: Floats | None = None
    k: int = 0
    #: Whether features are scaled as if each of the decoder's rows had the norm 1.
    by_decoder_norm: bool = False
    #: The output also gains x @ skip.
    skip: Matrix | None = None
    #: In a cross-layer set, entry j is as `decoder`, and writes to the layer j + 1 further on.
    later_decoders: tuple[Tensor, ...] = ()

    @property
    def input_width(self) -> int:
        return self.encoder.tensor.shape[0 if self.encoder.transposed else 1]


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
    #: Whether the sites are from a set's list, and not from the coder's own files.
    is_listed: bool = False


def layer_in(name: str) -> int:
    """The layer of a set's member: the first number in the name of its file or folder."""
    return int(re.findall(r"\d+", name)[0])


def slices_from(decoder: Tensor, first: int) -> list[Tensor]:
    """A cross-layer decoder [features, layers, width], as a view for each layer from `first`."""
    n_features, n_layers, width = decoder.shape
    shape, data = (n_features, n_layers * width), decoder.data.reshape(n_features, -1)
    whole = replace(decoder, shape=shape, data=data)
    return [whole.columns(n * width, (n + 1) * width) for n in range(first, n_layers)]
