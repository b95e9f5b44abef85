"""What a notebook shows of the objects that are not results."""

import numpy as np
import pytest
import tiny
from helpers import Probe
from sae_cases import random_tensors, write_sae

import ember
from ember import experiments
from ember.experiments import Add, Edits, Job, Noise, Patch, PerPrompt, Scale, Zero
from ember.research import SAE

IDS = tiny.IDS[:20]


@pytest.mark.parametrize(
    ("thing", "shown"),
    [
        (Zero("9:heads", heads=[6], positions=-1), "Zero('9:heads', heads=[6], positions=[-1])"),
        (Scale("4:after_mlp", 0.5, phase="decode"), "Scale('4:after_mlp', 0.5, phase='decode')"),
        (Noise("0:before_layer", 2, seed=7), "Noise('0:before_layer', 2.0, seed=7)"),
        (Add("1:heads", np.ones((4, 64))), "Add('1:heads', <array (4, 64)>)"),
        (Edits([Zero("0:heads")]), "Edits([Zero('0:heads')])"),
        (PerPrompt([np.ones(768), [1, 2]]), "PerPrompt([<array (768,)>, [1, 2]])"),
        (experiments.ZeroLayerOutput("4:mlp"), "ZeroLayerOutput(4, 'mlp')"),
        (Probe([]), "<Probe 'probe', which observes>"),
        (ember.Batch([5, 6], sequences=[0, 1]), "Batch(tokens=[5, 6], sequences=[0, 1])"),
        (ember.Sampler(), "<ember.Sampler, greedy>"),
        (ember.Image(np.zeros((3, 5), np.uint8)), ", 5 x 3>"),
        (ember.Audio(np.zeros(24_000), 16_000), ", 1.5 s>"),
        (ember.Manifest({}), "<ember.Manifest, incomplete>"),
    ],
    ids=lambda each: type(each).__name__,
)
def test_the_arguments_are_shown(thing, shown):
    assert repr(thing).endswith(shown)


def test_a_chain_is_shown_as_the_code_that_makes_it():
    chain = ember.SamplerChain(3).temperature(0.8).top_k(5)
    assert repr(chain) == "SamplerChain(seed=3).temperature(value=0.8).top_k(k=5)"
    assert repr(chain) in repr(chain.sampler())


def test_the_state_is_shown(model):
    context, stream = model.context(30), model.stream(IDS, 2)
    context.decode(IDS)
    context.fork()
    assert repr(context) == "<ember.Context, 40 token(s) in 2 sequence(s), n_ctx=30>"
    assert repr(stream) == "<ember.Stream, unfinished>"
    list(stream)
    assert repr(stream) == "<ember.Stream, ended by max_tokens after 2 token(s)>"
    with model.stream(IDS, 2) as stream:
        pass
    assert repr(stream) == "<ember.Stream, closed>"

    probe, trace = Probe(["0:heads"]), ember.Trace()
    manifest = model.complete(IDS[:3], 2, experiment=probe, trace=trace, record=True).manifest
    assert repr(manifest).endswith(f"llama {model.sha256[:12]}, 3 token(s) read and 2 generated>")
    assert f" {len(trace.events)} event(s)" in repr(trace)
    assert repr(probe.seen[0][0]) == (
        "<ember.Event prefill at 0:heads, 3 row(s): positions [0, 1, 2] of sequences [0]>"
    )


def test_nothing_is_long_or_shows_an_address(model, tmp_path):
    width, many = model.info.hidden_size, list(range(3000))
    rows = np.ones((3000, width), np.float32)
    run = model.run(IDS, ["0:after_mlp"], experiment=(stats := experiments.ActivationStats()))
    job = Job(model, [Zero("0:neurons", neurons=many), Probe([])])
    things = [
        stats,
        job,
        job.part(many),
        Edits([Zero("0:heads", positions=many)] * 3000),
        Zero("0:heads", positions=PerPrompt([many] * 30)),
        Patch("0:after_mlp", run),
        experiments.Replace("0:after_mlp", rows),
        experiments.ProjectOut("0:after_mlp", rows, subspace=True),
        ember.hook(["0:heads"] * 3000, lambda event, values: None),
        ember.Batch(rows, many, many, [True] * 3000),
        ember.Event(ember.Site("0:heads"), "prefill", *[np.array(many)] * 3),
        ember.SamplerChain().logit_bias(dict.fromkeys(many, 1.0)).sampler(),
        SAE.load(write_sae(tmp_path / "sae", random_tensors(width))),
        model.info,
        model.tokenizer,
        model.weights,
        model.piece("0:mlp_input", "0:after_mlp"),
        model.direct_path("0:after_mlp", "after_logits"),
    ]
    for text in map(repr, things):
        assert len(text) < 800 and " at 0x" not in text and "\n" not in text, text
