"""Inkling-2-Mini: each branch reads a mix of residual streams, and the middle layers run in a loop.

A site's layer counts visits, so the second visit to block 6 is layer 18.
"""

import math

from ember.models import streams
from ember.models.config import Config
from ember.models.experts import experts, route_by_sigmoid
from ember.models.inkling2_attention import attention, short_convolution
from ember.plan.builder import Builder
from ember.plan.ops.bounds import capped, capped_silu
from ember.plan.values import Floats, Value

_EPS = 1e-6  # of the norms without weights on the streams, which no key sets
_INPUTS = {"q": "query_input", "k": "key_input", "v": "value_input"}
_CONTROLS = "down", "forget", "gain"
_NO_INPUT = "queries, keys and values have inputs of their own: use " + ", ".join(_INPUTS.values())


def mix(b: Builder, normed: Value, query: Floats) -> Value:
    """Attention over depth: the streams, weighted by how well each fits a learned query."""
    scores = streams.dots(b, normed, streams.constant(b, query))
    weights = streams.softmax(b, b.scale(scores, 1 / math.sqrt(len(query))))
    return streams.weighted_sum(b, normed, weights)


def read(b: Builder, xs: Value, name: str, count: int = 1) -> list[Value]:
    """A mix of the streams for each of the queries in the tensor `name`."""
    width = b.info.hidden_size
    shape = (count, width) if count > 1 or len(b.shape(name)) > 1 else (width,)
    normed = b.rms_norm(None, xs, _EPS, width)
    return [mix(b, normed, query) for query in b.array(name, shape).reshape(count, width)]


def with_message(b: Builder, c: Config, u: Value, last_pass: Value | None, part: str) -> Value:
    """In a later pass, a branch's input forgets some of itself, and gains some of a message."""
    if last_pass is None:
        return u
    queries = b.array("loop_msg_query", (4, u.width))
    message = mix(b, last_pass, queries[[*_INPUTS, "ffn"].index(part)])
    both = b.rms_norm(None, b.join(u, message), c.rms_eps, u.width)
    z = b.linear(f"loop_{part}_ctrl_down", both, c.keys.integer("loop.gate_rank"))
    gates = [b.linear(f"loop_{part}_ctrl_{name}", z, u.width) for name in ("forget", "gain")]
    forget, gain = (b.softcap(gate, 1) for gate in gates)
    return b.add(b.add(u, b.scale(b.gated(u, forget), -1)), b.gated(message, gain))


def attention_inputs(
    b: Builder, c: Config, block: int, xs: Value, last_pass: Value | None
) -> list[Value]:
    """The inputs of q, k and v. In a sliding layer they differ only by their messages."""
    sliding = c.is_sliding(block)
    count = 1 if sliding else 3
    mixed = read(b, xs, "attn_res_query", count) if block else [b.pick_heads(xs, [0], xs.width)]
    if sliding and last_pass is None:
        normed = [b.rms_norm("attn_norm", mixed[0], c.rms_eps)] * 3
    else:
        normed = []
        for u, part in zip(mixed * 3, _INPUTS, strict=False):
            norm = "attn_norm" if sliding else f"attn_{part}_inp_norm"
            normed.append(b.rms_norm(norm, with_message(b, c, u, last_pass, part), c.rms_eps))
    b.no_site("attention_input", _NO_INPUT)
    return [b.site(stage, u) for stage, u in zip(_INPUTS.values(), normed, strict=True)]


def mlp(b: Builder, c: Config, block: int, x: Value) -> Value:
    gate = capped_silu(c.keys.number("activation.situ_beta"))
    up = capped(c.keys.number("activation.situ_linear_beta"))
    weights = route_by_sigmoid(b, c, x, eps=1e-20)
    mixed = experts(b, c, x, weights, c.expert_size(block), gate, up)
    return short_convolution(b, c, "ffn_post_conv", mixed)


def add_to_last(b: Builder, xs: Value, branch: Value) -> Value:
    n_shelved = xs.width // branch.width - 1
    return b.add(xs, b.pick_heads(branch, [-1] * n_shelved + [0], branch.width))


def layer(b: Builder, c: Config, block: int, xs: Value, last_pass: Value | None) -> Value:
    xs = b.streams("before_layer", xs)
    attended = attention(b, c, block, *attention_inputs(b, c, block, xs, last_pass))
    attended = b.site("after_attention", attended)
    starts_a_stream = block % c.keys.integer("attn_res.block_size") == 0
    xs = b.join(xs, attended) if starts_a_stream else add_to_last(b, xs, attended)
    xs = b.streams("mid_layer", xs)
    [u] = read(b, xs, "ffn_res_query")
    u = with_message(b, c, u, last_pass, "ffn")
    normed = b.site("mlp_input", b.rms_norm("ffn_norm", u, c.rms_eps))
    computed = b.site("after_mlp", mlp(b, c, block, normed))
    return b.streams("after_layer", add_to_last(b, xs, computed))


def check_loop(model: Builder, c: Config) -> range:
    """The blocks of the loop, which must begin and end where a stream does."""
    start, end = c.keys.integer("loop.start"), c.keys.integer("loop.end")
    if start % (size := c.keys.integer("attn_res.block_size")) or end % size:
        problem = f"and loop.end are {start} and {end}, not multiples of {size}"
        raise c.keys.error("loop.start", problem)
    c.keys.flag("loop.varying", False)  # It says that the model was trained for any count.
    if c.keys.integer("loop.count") == 1:  # No message is ever sent.
        c.keys.integer("loop.gate_rank")
        parts = [f"{part}_ctrl_{name}" for part in (*_INPUTS, "ffn") for name in _CONTROLS]
        for block in range(start, end):
            model.in_layer(block).ignore(*(f"loop_{name}" for name in ("msg_query", *parts)))
    return range(start, end)


def define(model: Builder, c: Config) -> Value:
    loop, width, n_tokens = check_loop(model, c), c.hidden_size, c.info.vocab_size
    padding = model.shape("token_embd")[0] - n_tokens
    x = model.embed_tokens("token_embd", width, padding)
    xs = before_loop = model.or_given_rows(model.rms_norm("token_embd_norm", x, c.rms_eps))
    last_pass = None
    for visit, block in enumerate(c.visits):
        b = model.in_layer(visit, block)
        if visit == loop.start:
            before_loop = xs
        elif block == loop.start:  # Start again, and hear the streams that the last pass made.
            made = b.pick_heads(xs, range(before_loop.width // width, xs.width // width), width)
            xs, last_pass = before_loop, b.rms_norm(None, made, _EPS, width)
        xs = layer(b, c, block, xs, last_pass if block in loop else None)
    [x] = read(model, xs, "output_res_query")
    x = model.site("before_logits", model.rms_norm("output_norm", x, c.rms_eps))
    logits = model.fused_linear("output", x, {"output": n_tokens, "padding": padding}, "output")
    cap = c.keys.number("final_logit_softcapping", 0, zero=True)
    return model.site("after_logits", model.softcap(logits, cap) if cap else logits)
