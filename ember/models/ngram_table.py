"""Qwen4's table of hashed n-grams, whose rows one layer adds to the streams."""

import math

import numpy as np
from numpy.typing import NDArray

from ember.models import streams
from ember.models.config import Config
from ember.models.delta_net import convolve
from ember.plan.builder import Builder
from ember.plan.ops.ngrams import SIGNED_ROOT, EmbedNgrams, Root
from ember.plan.ops.recurrences import MOST_TAPS
from ember.plan.values import Recurrence, Value, flat, like

_MOST_IDS = 1 << 24  # The state holds ids as float32.


def layer_with_table(c: Config) -> int | None:
    if not (layers := c.keys.array("ple.layers", int) if "ple.layers" in c.keys else []):
        return None
    if len(layers) > 1 or not 0 <= layers[0] < c.n_layers:
        raise c.keys.error("ple.layers", f"is {layers}, but must name one of {c.n_layers} layers")
    return layers[0]


def _hashing(c: Config, order: int, n_heads: int, n_rows: int) -> NDArray[np.int64]:
    keys, n_ids = c.keys, c.info.vocab_size
    eos = keys.integer("ple.eos_token_id", minimum=0)
    keys.get("ple.image_token_id")  # It stands for an image's rows, which are refused.
    if not eos < n_ids <= _MOST_IDS:
        raise keys.error("ple.eos_token_id", f"is {eos}, in a vocabulary of {n_ids}")
    multipliers = keys.array("ple.layer_multipliers", int, order)
    if not all(0 < each * n_ids < 2**63 for each in multipliers):
        raise keys.error("ple.layer_multipliers", "must be positive, and give hashes below 2^63")
    sizes, firsts = (keys.array(f"ple.head_{x}", int, n_heads) for x in ("vocab_sizes", "offsets"))
    if not all(0 <= at < at + n <= min(n_rows, 2**31) for at, n in zip(firsts, sizes, strict=True)):
        problem = f"and head_vocab_sizes must give each head some of the table's {n_rows} rows"
        raise keys.error("ple.head_offsets", problem)
    return np.array([eos, *multipliers, *sizes, *firsts], np.int64)


def _look_up(model: Builder, b: Builder, c: Config, order: int) -> Value:
    n_heads = (order - 1) * c.keys.integer("ple.heads_per_ngram")
    size = c.keys.integer("embedding_length_per_layer_input")
    table = model.table("per_layer_token_embd", size)
    hashing, state = _hashing(c, order, n_heads, table.shape[0]), Recurrence(1, 1, order - 1)
    return b.record(EmbedNgrams((), flat(n_heads * size), table, hashing, carries=state))


def with_ngrams(model: Builder, b: Builder, c: Config, x: Value) -> Value:
    """Each stream takes as much of the n-grams' value as it agrees with their key."""
    order, n_taps = c.keys.integer("ple.ngram_size", minimum=2), c.keys.integer("ple.conv_kernel")
    if not 1 < (reach := (n_taps - 1) * order + 1) <= MOST_TAPS:
        problem = f"is {n_taps}, so it spans {reach} positions, but must span 2 to {MOST_TAPS}"
        raise c.keys.error("ple.conv_kernel", problem)
    found, width = b.site("ngrams", _look_up(model, b, c, order)), c.hidden_size
    key, value = b.linear("ple_key", found, x.width), b.linear("ple_value", found, width)
    key = streams.norm(b, "ple_norm_key", key, c.rms_eps)
    products = b.gated(key, streams.norm(b, "ple_norm_query", x, c.rms_eps))
    scores = streams.dots(b, products, streams.constant(b, [1 / math.sqrt(width)] * width))
    gates = b.sigmoid(b.record(Root((scores,), like(scores), SIGNED_ROOT)))
    taken = streams.outer(b, value, gates)
    taps = np.zeros((x.width, reach), np.float32)
    taps[:, ::order] = b.array("ple_conv1d", (x.width, n_taps))
    nearby = b.silu(convolve(b, streams.norm(b, "ple_norm_conv", taken, c.rms_eps), taps))
    return b.add(x, b.add(taken, nearby))
