"""Small things that many tests need."""

import os
from unittest import mock

import gguf
import numpy as np

import ember
from ember import _cpu
from ember._summary import summarize

LEVELS = _cpu.supported_levels()
GPT2 = "openai-community/gpt2"
PYTHIA = "EleutherAI/pythia-70m"
SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"


def load_at(level, path, **options):
    with mock.patch.dict(os.environ, EMBER_ISA=level):
        return ember.load(path, **options)


def assert_same_bits(actual, expected):
    assert actual.dtype == expected.dtype == np.float32
    np.testing.assert_array_equal(actual.view(np.uint32), expected.view(np.uint32), strict=True)


def log_softmax(logits):
    shifted = logits.astype(np.float64) - logits.max(axis=-1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(axis=-1, keepdims=True))


def mean_kl(expected, actual):
    p, q = log_softmax(expected), log_softmax(actual)
    return (np.exp(p) * (p - q)).sum(axis=-1).mean()


class Probe(ember.Experiment):
    """Keeps every (event, values) that it is shown, after applying `edit` if there is one."""

    name = "probe"

    def __init__(self, sites, edit=None):
        self._sites, self._edit, self.seen = sites, edit, []
        self.observation_only = edit is None

    def sites(self, model):
        return self._sites

    def on_site(self, event, values):
        if self._edit:
            self._edit(event, values)
        self.seen.append((event, values))


def rewrite(source, path, keys=(), tensors=(), **writer_options):
    """Copy a GGUF file with the `gguf` package, changing keys and tensors. None removes one.

    A tensor is an array, or a pair of quantized bytes and their type.
    """
    reader = gguf.GGUFReader(source)
    values = {key: field.contents() for key, field in reader.fields.items() if key[:5] != "GGUF."}
    values.update(keys)
    writer = gguf.GGUFWriter(path, values.pop("general.architecture"), **writer_options)
    for key, value in values.items():
        if value is not None:
            kinds = gguf.GGUFValueType
            is_wide = isinstance(value, list) and any(type(x) is int and x >= 2**31 for x in value)
            writer.add_key_value(
                key, value, kinds.get_type(value), kinds.UINT64 if is_wide else None
            )
    arrays = {tensor.name: (tensor.data, tensor.tensor_type) for tensor in reader.tensors}
    for name, tensor in (arrays | dict(tensors)).items():
        if tensor is not None:
            data, kind = tensor if isinstance(tensor, tuple) else (tensor, None)
            writer.add_tensor(name, data, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def summary(values):
    """ember 0.1's three figures of an array, by its names."""
    figures = summarize(np.ascontiguousarray(values, np.float32))
    return dict(zip(("l2_norm", "abs_max", "fingerprint"), figures, strict=True))
