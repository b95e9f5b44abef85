import pytest

import ember
from ember.plan import ops
from ember.backends.lowering import Quantize, Request, Rows, lower


def steps(model, sites=(), logits=True, keep_cache=True):
    lowered = lower(model._backend.plan, Request(frozenset(sites), logits, keep_cache))
    return [step for stages, *_ in lowered.segments for stage in stages for step in stage]


def matmuls(*arguments, **options):
    return {
        op.weight.name.removesuffix(".weight"): rows
        for op, rows in steps(*arguments, **options)
        if isinstance(op, ops.Linear)
    }


def test_past_the_last_cache_write_only_rows_with_logits_are_computed(model):
    pruned = {name for name, rows in matmuls(model).items() if rows is Rows.WITH_LOGITS}
    last = {f"blk.1.{name}" for name in ("attn_q", "attn_output", "ffn_gate", "ffn_up", "ffn_down")}
    assert pruned == {*last, "token_embd"}


def test_an_active_site_needs_every_row(model):
    rows = matmuls(model, ["1:neurons"])
    assert (rows["blk.1.ffn_up"], rows["blk.1.ffn_down"]) == (Rows.ALL, Rows.WITH_LOGITS)


def test_nothing_past_the_last_wanted_site_runs(model):
    names = matmuls(model, ["0:heads"], logits=False, keep_cache=False)
    assert set(names) == {"blk.0.attn_q", "blk.0.attn_k", "blk.0.attn_v"}


def test_gemma4_prefill_skips_its_shared_layers(tiny_file):
    model = ember.load(tiny_file("gemma4"))
    layers = {name: rows for name, rows in matmuls(model).items() if name.startswith("blk.")}
    assert {rows for name, rows in layers.items() if name >= "blk.3"} == {Rows.WITH_LOGITS}
    assert {rows for name, rows in layers.items() if name < "blk.2"} == {Rows.ALL}
    assert max(name for name in matmuls(model, logits=False) if name in layers) == "blk.2.attn_v"


@pytest.mark.parametrize(("sites", "stored"), [([], 0), (["1:heads"], 0), (["1:pattern"], 1)])
def test_a_pattern_is_stored_only_when_asked_for(model, sites, stored):
    assert sum(type(op) is ops.Pattern for op, _ in steps(model, sites)) == stored


def test_projections_of_one_value_share_its_quantization(model):
    first_layer = steps(model, ["0:after_layer"], logits=False, keep_cache=False)
    assert sum(isinstance(op, Quantize) for op, _ in first_layer) == 4  # for 7 matmuls


def test_buffers_are_reused_from_layer_to_layer(tiny_file):
    model = ember.load(tiny_file("gemma3"))
    counts = [
        len(lower(model._backend.plan, Request(frozenset([site]), False, False)).buffers)
        for site in ("2:after_layer", "4:after_layer")
    ]
    assert counts[0] == counts[1]


def test_weights_are_read_in_place(tiny_file):
    model = ember.load(tiny_file("gemma4"))
    tensors = [op.table for op, _ in steps(model) if isinstance(op, ops.Embed)]
    tensors += [op.weight for op, _ in steps(model) if isinstance(op, ops.Linear)]
    assert "per_layer_token_embd.weight" in {tensor.name for tensor in tensors}
    assert not any(tensor.data.flags.owndata or tensor.data.flags.writeable for tensor in tensors)
