"""ember's sites, in ember's layout, on a model of transformers. It does not import ember."""

import sys
from contextlib import ExitStack, contextmanager
from unittest import mock

import torch

_INTERLEAVED = ("llama", "ministral3", "smollm3")


def _layers(model):
    return model.transformer.h if model.config.model_type == "gpt2" else model.base_model.layers


def _modules(config, layer):
    """The modules whose input is a site, and those whose output is one."""
    mlp, kind = layer.mlp, config.model_type
    if kind == "gpt2":
        norms, attention = (layer.ln_1, layer.ln_2), layer.attn
        up, down = mlp.c_fc, mlp.c_proj
    elif kind == "gpt_neox":
        norms, attention = (layer.input_layernorm, layer.post_attention_layernorm), layer.attention
        up, down = mlp.dense_h_to_4h, mlp.dense_4h_to_h
    else:
        if kind.startswith("olmo"):
            _add_identity_norms(layer)
        second = getattr(layer, "pre_feedforward_layernorm", layer.post_attention_layernorm)
        norms, attention = (layer.input_layernorm, second), layer.self_attn
        up, down = getattr(mlp, "gate_proj", None), mlp.down_proj
    inputs = {"before_layer": layer, "mid_layer": norms[1], "neurons": down}
    outputs = {"attention_input": norms[0], "after_attention": attention, "mlp_input": norms[1]}
    outputs |= {"pre_activation": up, "after_mlp": mlp, "after_layer": layer}
    if kind.startswith(("gemma", "olmo")):
        outputs["after_attention"] = layer.post_attention_layernorm
        outputs["after_mlp"] = layer.post_feedforward_layernorm
    if kind == "phi3":  # The gate is half of a fused matrix's output.
        del outputs["pre_activation"]
        inputs["pre_activation"] = mlp.activation_fn
    if getattr(config, "use_parallel_residual", False):
        del inputs["mid_layer"]
    return inputs, outputs


def _add_identity_norms(layer):
    """OLMo has no norm before a branch, so it gets modules there that do nothing but take hooks."""
    if hasattr(layer, "input_layernorm"):
        return
    layer.input_layernorm, layer.pre_feedforward_layernorm = (
        torch.nn.Identity(),
        torch.nn.Identity(),
    )

    def before_attention(_, args, kwargs):
        return args, kwargs | {"hidden_states": layer.input_layernorm(kwargs["hidden_states"])}

    layer.self_attn.register_forward_pre_hook(before_attention, with_kwargs=True)
    layer.mlp.register_forward_pre_hook(lambda _, args: layer.pre_feedforward_layernorm(*args))


class Taps:
    """One run of `ids`. `values` has every site of docs/hooks.md, after any edit.

    `edits` maps a site to a function from its value to the new one. A zero from `zeros` is then
    added to each site, so that the gradient of that zero is the site's.
    """

    def __init__(self, model, ids, edits=None):
        self.values, self.zeros = {}, {}
        self._config, self._edits, self._caches = model.config, edits or {}, {}
        with self._attached(model):
            logits = model(torch.tensor([ids]), use_cache=False).logits
        self.logits = self._tap("after_logits", logits)[0]
        assert self._edits.keys() <= self.values.keys()

    def _tap(self, site, batch):
        value = self._edits[site](batch[0]) if site in self._edits else batch[0]
        self.values[site] = value.detach().numpy().copy()
        self.zeros[site] = torch.zeros(value.shape, requires_grad=True)
        return (value + self.zeros[site])[None]

    def _before(self, module, site):
        def hook(_, inputs):
            tapped = self._tap(site, inputs[0])
            if site.endswith("mid_layer"):  # The residual that passes by the norm is this tensor.
                tapped = inputs[0].copy_(tapped)
            return tapped, *inputs[1:]

        return module.register_forward_pre_hook(hook)

    def _after(self, module, site):
        def hook(_, inputs, output):
            if isinstance(output, tuple):
                return self._tap(site, output[0]), *output[1:]
            return self._tap(site, output)

        return module.register_forward_hook(hook)

    @contextmanager
    def _attached(self, model):
        source = sys.modules[type(model).__module__]
        spy = self._spy_on(source.eager_attention_forward)
        with ExitStack() as stack:
            for i, layer in enumerate(_layers(model)):
                inputs, outputs = _modules(self._config, layer)
                for stage, module in inputs.items():
                    stack.enter_context(self._before(module, f"{i}:{stage}"))
                for stage, module in outputs.items():
                    stack.enter_context(self._after(module, f"{i}:{stage}"))
            stack.enter_context(self._before(model.lm_head, "before_logits"))
            stack.enter_context(mock.patch.object(source, "eager_attention_forward", spy))
            yield

    def _by_head(self, module, stage, tensor):
        """Taps a tensor of [1, heads, rows, last axis]."""
        site, kind = f"{module.layer_idx}:{stage}", self._config.model_type
        rows = tensor.transpose(1, 2)
        if kind in _INTERLEAVED and stage in ("query", "key"):  # GGUF interleaves the two halves.
            rows = self._tap(site, torch.stack(rows.chunk(2, dim=-1), dim=-1).flatten(-2))
            rows = torch.cat([rows[..., 0::2], rows[..., 1::2]], dim=-1)
        elif kind == "gemma3_text" and stage == "query":  # GGUF folds the scale into the norm.
            scale = (module.head_dim / self._config.query_pre_attn_scalar) ** 0.5
            rows = self._tap(site, rows * scale) / scale
        else:
            rows = self._tap(site, rows)
        return rows.transpose(1, 2)

    def _spy_on(self, attend):
        """transformers' own attention, with taps around it and around its softmax."""
        softmax = torch.nn.functional.softmax

        def spy(module, query, key, value, *args, **kwargs):
            def tapped_softmax(scores, **options):
                unseen = scores < -1e30
                scores = self._by_head(module, "scores", scores.masked_fill(unseen, -torch.inf))
                pattern = softmax(scores.masked_fill(unseen, -torch.inf), **options)
                return self._by_head(module, "pattern", pattern).masked_fill(unseen, 0)

            query = self._by_head(module, "query", query)
            # Tensors hash by identity. A layer that shares a cache is given its owner's tensors.
            if not getattr(module, "is_kv_shared_layer", False):
                tapped = self._by_head(module, "key", key), self._by_head(module, "value", value)
                self._caches[key] = tapped
            with mock.patch.object(torch.nn.functional, "softmax", tapped_softmax):
                heads, pattern = attend(module, query, *self._caches[key], *args, **kwargs)
            return self._tap(f"{module.layer_idx}:heads", heads), pattern

        return spy
