import pytest

import ember
from ember.backends.lowering import lower
from ember.backends.schedule import Extent, Request
from ember.plan.ops.embed import Embed
from ember.plan.ops.linear import Linear, Quantize


def tasks(model, sites=(), logits=True, keep_cache=True):
    lowered = lower(model._parts.backend.plan, Request(logits, keep_cache, frozenset(sites)))
    return [task for wave in lowered.schedule.waves for task in wave]


def matmuls(*arguments, **options):
    return {
        op.weight.name.removesuffix(".weight"): rows
        for op, rows in tasks(*arguments, **options)
        if isinstance(op, Linear)
    }


def test_past_the_last_cache_write_only_rows_with_logits_are_computed(model):
    pruned = {name for name, rows in matmuls(model).items() if rows is Extent.CHOSEN}
    last = {f"blk.1.{name}" for name in ("attn_q", "attn_output", "ffn_gate", "ffn_up", "ffn_down")}
    assert pruned == {*last, "token_embd"}


def test_an_active_site_needs_every_row(model):
    rows = matmuls(model, ["1:neurons"])
    assert (rows["blk.1.ffn_up"], rows["blk.1.ffn_down"]) == (Extent.ALL, Extent.CHOSEN)


def test_nothing_past_the_last_wanted_site_runs(model):
    names = matmuls(model, ["0:heads"], logits=False, keep_cache=False)
    assert set(names) == {"blk.0.attn_q", "blk.0.attn_k", "blk.0.attn_v"}


def test_gemma4_prefill_skips_its_shared_layers(tiny_file):
    model = ember.load(tiny_file("gemma4"))
    layers = {name: rows for name, rows in matmuls(model).items() if name.startswith("blk.")}
    assert {rows for name, rows in layers.items() if name >= "blk.3"} == {Extent.CHOSEN}
    assert {rows for name, rows in layers.items() if name < "blk.2"} == {Extent.ALL}
    assert max(name for name in matmuls(model, logits=False) if name in layers) == "blk.2.attn_v"


@pytest.mark.parametrize(
    ("sites", "stored"), [([], 0), (["1:heads"], 0), (["1:pattern"], 1), (["1:scores"], 2)]
)
def test_a_pattern_is_stored_only_when_asked_for(model, sites, stored):
    assert sum(op.out.by_key for op, _ in tasks(model, sites)) == stored


def test_projections_of_one_value_share_its_quantization(model):
    first_layer = tasks(model, ["0:after_layer"], logits=False, keep_cache=False)
    assert sum(isinstance(op, Quantize) for op, _ in first_layer) == 4  # for 7 matmuls


def test_buffers_are_reused_from_layer_to_layer(tiny_file):
    model = ember.load(tiny_file("gemma3"))
    counts = [
        len(lower(model._parts.backend.plan, Request(False, False, frozenset([site]))).buffers)
        for site in ("2:after_layer", "4:after_layer")
    ]
    assert counts[0] == counts[1]


def test_weights_are_read_in_place(tiny_file):
    model = ember.load(tiny_file("gemma4"))
    tensors = [op.table for op, _ in tasks(model) if isinstance(op, Embed)]
    tensors += [op.weight for op, _ in tasks(model) if isinstance(op, Linear)]
    assert "per_layer_token_embd.weight" in {tensor.name for tensor in tensors}
    assert not any(tensor.data.flags.owndata or tensor.data.flags.writeable for tensor in tensors)
