"""Qwen4's indexer: small heads of its own choose the blocks of positions that attention sees."""

import numpy as np

from ember.models.config import BLOCK_SIZES, Config
from ember.models.delta_net import convolve
from ember.plan.builder import Builder
from ember.plan.ops.attention_blocks import MOST_INDEX_HEADS
from ember.plan.ops.key_blocks import MOST_BLOCKS, Blocks
from ember.plan.ops.recurrences import MOST_TAPS
from ember.plan.values import Value


def chosen_blocks(
    b: Builder, c: Config, layer: int, x: Value, angles: Value
) -> tuple[Value, Blocks] | None:
    """Each position caches the key of a block that would end there, so no pass's end matters."""
    keys = [f"attention.indexer.{name}" for name in ("head_count", "key_length", "top_k")]
    n_heads, width, top_k = map(c.keys.integer, keys)
    if not (size := c.keys.integer(BLOCK_SIZES, 0, minimum=0, layer=layer)):
        b.ignore("indexer.q_proj", "indexer.k_proj", "indexer.q_norm", "indexer.k_norm")
        return None
    if not 2 <= size <= MOST_TAPS:
        raise c.keys.error(BLOCK_SIZES, f"has {size}, but a block must have 2 to {MOST_TAPS} keys")
    if n_heads > MOST_INDEX_HEADS:
        raise c.keys.error(keys[0], f"is {n_heads}, and the limit is {MOST_INDEX_HEADS}")
    if width < angles.width:
        raise c.keys.error(keys[1], f"is {width}, but RoPE turns {angles.width} values")
    if top_k % size:
        raise c.keys.error(keys[2], f"is {top_k}, which is no multiple of a block's {size} keys")
    if (n_blocks := -(-c.info.context_length // size)) > MOST_BLOCKS:
        raise c.keys.error("context_length", f"has more than {MOST_BLOCKS} of the indexer's blocks")

    q = b.linear("indexer.q_proj", x, n_heads * width)
    q = b.rope(b.rms_norm("indexer.q_norm", q, c.rms_eps, width), angles, "halves", width)
    k = b.linear("indexer.k_proj", x, width)
    k = convolve(b, k, np.full((width, size), 1 / size, np.float32))
    oldest = np.eye(1, size, dtype=np.float32).repeat(angles.width, axis=0)
    at_start = convolve(b, angles, oldest)
    k = b.rope(b.rms_norm("indexer.k_norm", k, c.rms_eps), at_start, "halves", width)
    return b.choose_blocks(q, k, min(top_k // size, n_blocks), size)
