"""Rewrites graphs.npz from circuit-tracer. It does not import ember.

In an environment with circuit-tracer from github.com/decoderesearch/circuit-tracer:

    python tests/frozen/regenerate_graphs.py
"""

import sys
import tempfile
from importlib.metadata import version
from pathlib import Path

import numpy as np
import torch
import transformers
from circuit_tracer import attribute
from circuit_tracer.graph import compute_graph_scores, compute_node_influence, prune_graph
from circuit_tracer.replacement_model.replacement_model_transformerlens import (
    TransformerLensReplacementModel,
)
from circuit_tracer.transcoder.cross_layer_transcoder import load_clt
from circuit_tracer.transcoder.single_layer_transcoder import load_transcoder_set
from transformer_lens import HookedTransformerConfig
from transformer_lens.pretrained.weight_conversions import convert_llama_weights

sys.path.insert(0, str(Path(__file__).parents[1] / "support"))
import graph_cases as cases
import tiny
from transcoder_sets import HOOKS


class Tokenizer:
    """The first token counts as special, so that none is put before it."""

    all_special_ids, vocab_size, decode = cases.IDS[:1], tiny.VOCAB_SIZE, staticmethod(str)
    padding_side = "right"


def transcoders(name, folder):
    layers, options = cases.write_transcoders(name, folder), cases.SETS[name]
    hooks = options.get("hooks", HOOKS)
    if options.get("cross_layer"):
        return load_clt(str(folder), *hooks, scan=name, dtype=torch.float32)
    paths = {layer: str(folder / f"layer_{layer}.safetensors") for layer in range(cases.N_LAYERS)}
    kind = {"activation": "topk", "k": layers[0].k} if layers[0].k else {}
    return load_transcoder_set(paths, name, *hooks, **kind)


def replacement_model(coders):
    c = transformers.AutoConfig.for_model(**cases.CONFIG)
    plain = transformers.AutoModelForCausalLM.from_config(c)
    plain.load_state_dict({k: torch.from_numpy(x) for k, x in cases.weights().items()}, False)
    sizes = {"d_model": c.hidden_size, "d_head": c.head_dim, "d_mlp": c.intermediate_size}
    sizes |= {"n_heads": c.num_attention_heads, "n_key_value_heads": c.num_key_value_heads}
    sizes |= {"n_layers": c.num_hidden_layers, "d_vocab": c.vocab_size, "n_ctx": 64}
    kind = {"normalization_type": "RMS", "final_rms": True, "gated_mlp": True, "act_fn": "silu"}
    kind |= {"positional_embedding_type": "rotary", "rotary_base": c.rope_theta}
    config = HookedTransformerConfig(**sizes, **kind, eps=c.rms_norm_eps, device="cpu")
    model = TransformerLensReplacementModel(config)
    model.load_state_dict(convert_llama_weights(plain, config), strict=False)
    model._configure_replacement_model(coders)
    model.tokenizer, model.cfg.tokenizer_name = Tokenizer(), "tiny"
    return model


def freeze(name):
    with tempfile.TemporaryDirectory() as folder:
        graph = attribute(
            cases.IDS, replacement_model(transcoders(name, Path(folder))), batch_size=8
        )
    n_tokens = len(cases.IDS)
    names = [f"f{layer}.{index}@{at}" for layer, at, index in graph.active_features.tolist()]
    names += [f"error{layer}@{at}" for layer in range(cases.N_LAYERS) for at in range(n_tokens)]
    names += [f"embedding@{at}" for at in range(n_tokens)]
    names += [f"logit{token}" for token in graph.logit_token_ids.tolist()]
    weights = torch.zeros(len(names))
    weights[-len(graph.logit_targets) :] = graph.logit_probabilities
    kept_nodes, kept_edges, cumulative = prune_graph(graph, 0.8, 0.98)
    arrays = {
        "names": np.array(names, "S"),
        "edges": graph.adjacency_matrix,
        "influence": compute_node_influence(graph.adjacency_matrix, weights) + weights,
        "kept_nodes": kept_nodes,
        "kept_edges": kept_edges,
        "cumulative": cumulative,
        "scores": np.array(compute_graph_scores(graph)),
    }
    return {f"{name}/{key}": np.asarray(x) for key, x in arrays.items()}


if __name__ == "__main__":
    frozen = {key: x for name in cases.SETS for key, x in freeze(name).items()}
    made_with = f"circuit-tracer {version('circuit-tracer')}, torch {torch.__version__}"
    np.savez_compressed(tiny.FROZEN / "graphs.npz", made_with=np.array(made_with), **frozen)
