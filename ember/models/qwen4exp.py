"""Qwen4: Qwen3.5's layers between several residual streams, and a table of hashed n-grams.

A hyper-connection stands in place of each norm and residual sum. Attention sees only the blocks of
positions that an indexer chooses.
"""

from ember.models import qwen35, qwen35moe, streams
from ember.models.blocks import swiglu, unembed
from ember.models.config import Config
from ember.models.delta_net import delta_net, projections
from ember.models.indexer import chosen_blocks
from ember.models.ngram_table import layer_with_table, with_ngrams
from ember.plan.builder import Builder
from ember.plan.sites import EMBEDDING
from ember.plan.values import Value

_MOST_STREAMS = 1 << 8
_NO_ROWS = "this model's n-gram table reads token ids, so no embedding row can stand for a token"


def _mix(b: Builder, name: str, z: Value, low: Value, n: int) -> Value:
    """The mean of the normed streams z, each value by a gate that is computed from `low`."""
    gates = b.sigmoid(b.linear(f"{name}_up", b.silu(b.scale(low, 1 / n)), z.width))
    return streams.weighted_sum(b, b.gated(z, gates), streams.constant(b, [1 / n] * n))


def connect(b: Builder, c: Config, name: str, x: Value) -> tuple[Value, Value]:
    """A branch's input, and how much of its output each stream will take."""
    z, n = streams.norm(b, f"{name}_norm", x, c.rms_eps), x.n_streams
    widths = {f"{name}_down": c.keys.integer("hyper_connection.low_rank"), f"{name}_inject": n}
    apart = {matrix: {matrix: width} for matrix, width in widths.items()}
    low, shares = projections(b, z, f"{name}_down_inject", apart)
    shares = b.scale(b.sigmoid(b.scale(shares, 1 / n)), 2)
    return _mix(b, name, z, low, n), shares


def head_input(model: Builder, c: Config, x: Value) -> Value:
    z = streams.norm(model, "output_hc_norm", x, c.rms_eps)
    low = model.linear("output_hc_down", z, c.keys.integer("hyper_connection.low_rank"))
    return _mix(model, "output_hc", z, low, x.n_streams)


def define(model: Builder, c: Config) -> Value:
    model.ignore_layers(range(c.n_layers, c.keys.integer("block_count")))  # These draft tokens.
    if (n := c.keys.integer("hyper_connection.count", minimum=2)) > _MOST_STREAMS:
        raise c.keys.error("hyper_connection.count", f"is {n}, and the limit is {_MOST_STREAMS}")
    if (gate := c.keys.text("ssm.output_gate", "sigmoid")) not in ("sigmoid", "silu"):
        raise c.keys.error("ssm.output_gate", f"is {gate!r}, but must be sigmoid or silu")
    mlp, with_table = qwen35moe.mlp if c.keys.get("expert_count") else swiglu, layer_with_table(c)

    x = model.embed_tokens("token_embd", c.hidden_size)
    if with_table is None:
        x = model.or_given_rows(x)
    else:
        model.no_site(EMBEDDING, _NO_ROWS)
    x = streams.outer(model, x, streams.constant(model, [1] * n))
    angles = c.rope_angles(model, c.rope_width())
    for layer, is_recurrent in enumerate(qwen35.recurrent_layers(c)):
        b = model.in_layer(layer)
        x = b.streams("before_layer", x)
        if layer == with_table:
            x = with_ngrams(model, b, c, x)

        read, shares = connect(b, c, "hc_attn", x)
        read = b.site("attention_input", read)
        if is_recurrent:
            mixed = delta_net(b, c, read, gate)
        else:
            mixed = qwen35.attention(b, c, layer, read, angles, chosen_blocks)
        mixed = b.site("after_attention", mixed)
        x = b.streams("mid_layer", b.add(x, streams.outer(b, mixed, shares)))

        read, shares = connect(b, c, "hc_ffn", x)
        computed = b.site("after_mlp", mlp(b, c, layer, b.site("mlp_input", read)))
        x = b.streams("after_layer", b.add(x, streams.outer(b, computed, shares)))
    x = model.site("before_logits", head_input(model, c, x))
    return model.site("after_logits", unembed(model, x))
