import pytest

import ember

STAGES = ["before_layer", "attention_input", "query", "key", "value", "scores", "pattern", "heads"]
STAGES += ["after_attention", "mid_layer", "mlp_input", "pre_activation", "neurons", "after_mlp"]
STAGES += ["after_layer"]


@pytest.mark.parametrize("name", ["gpt2", "llama", "qwen2", "qwen3", "gemma3", "gemma4_k_is_v"])
def test_every_family_has_the_same_sites_in_the_same_order(tiny_file, name):
    model = ember.load(tiny_file(name))
    expected = [f"{layer}:{stage}" for layer in range(model.info.n_layers) for stage in STAGES]
    assert list(model.sites) == [*expected, "before_logits", "after_logits"]


def test_a_site_knows_its_parts():
    assert (ember.Site("12:heads").layer, ember.Site("12:heads").stage) == (12, "heads")
    assert (ember.Site("after_logits").layer, ember.Site("after_logits").stage) == (
        None,
        "after_logits",
    )


def test_wildcards_repeats_and_loose_typing(model):
    run = model.run([1], capture=["1:heads", "*:heads", " 00 : After_MLP"])
    assert list(run.captures) == ["0:heads", "0:after_mlp", "1:heads"]
    assert run[" 00 : After_MLP"] is run["0:after_mlp"]
    assert list(model.run([1], capture="1:key").captures) == ["1:key"]


@pytest.mark.parametrize(
    ("site", "cause"),
    [
        ("2:heads", "0 to 1"),
        ("-3:heads", "-1 to -2"),
        ("0-2:heads", "0 to 1"),
        ("1-0:heads", "runs backwards"),
        ("0..1:heads", "0 to 1"),
        ("0;1:heads", "a range such as 2-5"),
        ("heads", "0 to 1"),
        ("0:head", "stage among before_layer"),
        ("0:after_logits", "takes no layer"),
        (4, "a site is a string"),
    ],
)
def test_bad_sites(model, site, cause):
    with pytest.raises(ember.EmberError, match=cause):
        model.run([1], capture=[site])


def test_layers_that_share_a_cache_have_no_key_site(tiny_file):
    model = ember.load(tiny_file("gemma4"))
    assert list(model.run([1], capture=["*:key"]).captures) == ["0:key", "1:key", "2:key"]
    with pytest.raises(ember.EmberError, match="earlier layer's keys"):
        model.run([1], capture=["4:value"])
