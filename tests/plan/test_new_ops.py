"""A definition can bring its own op and its own site, and nothing else needs to know of them."""

import numpy as np
import pytest
from helpers import assert_same_bits

import ember
from ember import models, research
from ember.experiments import Zero
from ember.models.blocks import unembed
from ember.plan.ops.op import Kernel, Op
from ember.plan.values import like


class Triple(Op):
    def reference(self, rows, *inputs):
        return 3 * inputs[0]

    def kernel(self):
        return Kernel("scale", constant=3.0)


def define(model, config):
    """The stream goes two ways, and only one of them passes the site."""
    model.ignore(*(name.removesuffix(".weight") for name in model.file.tensors))
    b = model.in_layer(0)
    x = b.site("before_layer", model.embed_tokens("token_embd", config.hidden_size))
    branch = b.site("branch", x)
    x = b.site("after_layer", b.add(x, b.record(Triple((branch,), like(x)))))
    return model.site("after_logits", unembed(model, x))


@pytest.fixture(params=["native", "reference"])
def own(tiny_file, monkeypatch, request):
    monkeypatch.setattr("ember.models.llama.define", define)
    monkeypatch.setattr(models, "refuse_unread_keys", lambda *_: None)
    return ember.load(tiny_file("llama", "f32"), backend=request.param)


def test_it_runs_and_is_traced(own):
    trace = ember.Trace()
    run = own.run([5, 7], ["0:after_layer"], trace=trace)
    embedded = own.weights.rows("token_embd.weight", [5, 7])
    np.testing.assert_allclose(run["0:after_layer"], 4 * embedded, rtol=1e-6)
    assert "triple" in str(trace.events)


def test_an_edit_at_its_site_is_not_seen_by_what_reads_the_earlier_value(own):
    run = own.run([5, 7], ["0:after_layer"], experiment=Zero("0:branch"))
    assert_same_bits(run["0:after_layer"], own.weights.rows("token_embd.weight", [5, 7]))


def test_without_a_backward_rule_its_gradient_is_refused(own):
    metric = research.logit_difference(1, 2)
    assert own.gradients([5], metric, ["0:after_layer"])["0:after_layer"].any()
    with pytest.raises(ember.EmberError, match="has no gradient"):
        own.gradients([5], metric, ["0:branch"])
