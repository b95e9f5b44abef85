"""`ember.load`."""

import os
from typing import Literal

from ember.api.loading import BackendOptions, GpuLayers, open_model
from ember.api.model import Model
from ember.backends.cpu.numa import NumaMode
from ember.backends.protocol import Precision
from ember.convert.sources import find_model, find_projector, from_ollama
from ember.errors import as_path, flag, optional_flag
from ember.text.tokenizer import Tokenizer, with_bos_rule


def load(
    source: str | os.PathLike[str],
    threads: int | None = None,
    precision: Precision = "high",
    backend: Literal["native", "reference"] = "native",
    *,
    type: Literal["auto", "f32", "f16", "bf16", "q8_0"] | None = None,
    bos: bool | None = None,
    tokenizer: str | os.PathLike[str] | None = None,
    numa: NumaMode | None = None,
    mmproj: str | os.PathLike[str] | None = None,
    packed: bool = False,
    n_gpu_layers: GpuLayers | None = None,
    device: str | int | None = None,
    long_rope: bool = False,
) -> Model:
    """Open a model. Its file is mapped into memory, and not copied.

    Args:
        source: The path of a GGUF file. Or a GGUF on the Hugging Face hub, as
            `owner/repo:file.gguf` or `owner/repo:Q4_K_M`. Or a checkpoint on the hub, as
            `owner/repo`, or in a folder, which is converted once and cached. `@revision` may follow
            the repository's name, and a huggingface.co URL works too. Or a model that Ollama has
            pulled, as `qwen3:0.6b` or `ollama://user/model:tag`.
        threads: How many threads compute, which changes no result. By default, `OMP_NUM_THREADS`,
            or else one for each physical core that the process may use, less a Mac's efficiency
            cores.
        precision: "high" keeps activations and the cache in float32. "fast" rounds activations to 8
            bits and the cache to 16, as llama.cpp does.
        backend: "native", or "reference" for a slow float64 NumPy version to check against.
        type: The weight type that a checkpoint is converted to. By default, the type that it was
            published in.
        bos: Whether every text and chat that this model reads begins with the BOS token. By
            default the file decides. Token ids are always read as they are.
        tokenizer: A tokenizer.json to use in place of the file's own vocabulary.
        numa: How to place threads on a machine with several NUMA nodes: "distribute", "isolate"
            or "numactl".
        mmproj: The projector file for images or audio. A converted checkpoint brings its own.
        packed: Whether to keep a second copy of quantized matrices in memory, which can speed up
            short passes a little.
        n_gpu_layers: How many of the last layers run on a GPU, with the same bits. -1 is all of
            them, and "auto" is as many as fit.
        device: Which GPU: part of a name that `ember info` lists, or its number there.
        long_rope: Whether a LongRoPE model, such as Phi-4-mini, gets its long factors, and with
            them its whole context.
    """
    packed, long_rope = flag("packed", packed), flag("long_rope", long_rope)
    bos = optional_flag("bos", bos)
    options = BackendOptions(
        threads=threads,
        precision=precision,
        backend=backend,
        numa=numa,
        packed=packed,
        n_gpu_layers=n_gpu_layers,
        device=device,
        long_rope=long_rope,
    )
    backends = options.backends()  # This checks the options, so it precedes any download.
    path, pulled = find_model(source, type), from_ollama(source)
    projector = find_projector(mmproj, source, path)
    loaded = open_model(path, projector, options, backends, pulled.chats if pulled else None)
    for adapter in pulled.adapters if pulled else ():
        from ember.api.adapters import read_adapter

        loaded = loaded.with_adapter(read_adapter(adapter, 1.0, loaded.backend.plan))
    if tokenizer is not None:
        from ember.formats.tokenizer_json import read_tokenizer_json

        parsed = read_tokenizer_json(as_path(tokenizer), loaded.backend.plan.info.vocab_size)
        loaded.reader.use(Tokenizer(loaded.file, parsed))
    if bos is not None:
        loaded.reader.use(with_bos_rule(loaded.reader.tokenizer, bos))
    return Model(loaded)
