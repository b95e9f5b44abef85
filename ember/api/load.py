"""`ember.load`."""

import os
from typing import Literal

from ember.api.loading import BackendOptions, GpuLayers, open_model
from ember.api.model import Model
from ember.backends.cpu.numa import NumaMode
from ember.backends.protocol import Precision
from ember.convert.sources import find_model, find_projector
from ember.errors import as_path, flag


def load(
    source: str | os.PathLike[str],
    threads: int | None = None,
    precision: Precision = "high",
    backend: Literal["native", "reference"] = "native",
    *,
    type: Literal["f32", "f16", "bf16", "q8_0"] | None = None,
    tokenizer: str | os.PathLike[str] | None = None,
    numa: NumaMode | None = None,
    mmproj: str | os.PathLike[str] | None = None,
    packed: bool = False,
    n_gpu_layers: GpuLayers | None = None,
    device: str | int | None = None,
    long_rope: bool = False,
) -> Model:
    """Open a GGUF path, a hub GGUF (`owner/repo:file.gguf`, `owner/repo:Q4_K_M`) or a hub id.

    The last is converted to `type`, by default Q8_0, once and cached. `@revision` may follow a
    repository's name, and a huggingface.co URL works too.

    `precision="fast"` rounds activations to 8 bits and the cache to 16, as llama.cpp does.
    `tokenizer` is a tokenizer.json to use in place of the file's own vocabulary.
    `numa` places threads on a machine with several nodes.
    `mmproj` is the projector for images or audio, which a converted hub model brings along.
    `packed` keeps a second copy of quantized matrices in memory, which speeds up short passes.
    `long_rope` gives a LongRoPE model, such as Phi-4-mini, its long factors and its whole context.

    `n_gpu_layers` runs that many of the last layers on a GPU, with the same bits: -1 is all, and
    "auto" as many as fit. `device` is part of a name that `ember info` lists, or its number there.
    """
    packed, long_rope = flag("packed", packed), flag("long_rope", long_rope)
    options = BackendOptions(
        threads, precision, backend, numa, packed, n_gpu_layers, device, long_rope
    )
    backends = options.backends()  # Before any download, since it checks the other arguments.
    path = find_model(source, type)
    loaded = open_model(path, find_projector(mmproj, source, path), options, backends)
    if tokenizer is not None:
        loaded.reader.use_tokenizer_json(as_path(tokenizer))
    return Model(loaded)
