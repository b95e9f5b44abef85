"""ember's sites, in ember's layout, on a model of transformers. It does not import ember."""

import sys
from contextlib import ExitStack, contextmanager
from unittest import mock

import torch

_INTERLEAVED = ("llama", "ministral3", "mixtral", "smollm3")


def _layers(model):
    return model.transformer.h if model.config.model_type == "gpt2" else model.base_model.layers


def _mlp(layer):
    return layer.feed_forward if hasattr(layer, "feed_forward") else layer.mlp


def _modules(config, layer):
    """The modules whose input is a site, and those whose output is one."""
    if config.model_type.startswith("lfm"):
        return _modules_of_lfm(layer)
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
        if kind.startswith("qwen4"):
            norms = layer.attn_hyper_connection, layer.mlp_hyper_connection
        else:
            second = getattr(layer, "pre_feedforward_layernorm", layer.post_attention_layernorm)
            norms = layer.input_layernorm, second
        attention = getattr(layer, "linear_attn", None) or layer.self_attn
        up, down = getattr(mlp, "gate_proj", None), getattr(mlp, "down_proj", None)
    inputs = {"before_layer": layer, "mid_layer": norms[1], "neurons": down}
    outputs = {"attention_input": norms[0], "after_attention": attention, "mlp_input": norms[1]}
    outputs |= {"pre_activation": up, "after_mlp": mlp, "after_layer": layer}
    if hasattr(layer, "post_feedforward_layernorm"):
        outputs["after_attention"] = layer.post_attention_layernorm
        outputs["after_mlp"] = layer.post_feedforward_layernorm
    if kind == "phi3":  # The gate is half of a fused matrix's output.
        del outputs["pre_activation"]
        inputs["pre_activation"] = mlp.activation_fn
    if getattr(config, "use_parallel_residual", False):
        del inputs["mid_layer"]
    if hasattr(mlp, "shared_expert"):
        inputs["neurons"] = mlp.shared_expert.down_proj
        outputs["pre_activation"] = mlp.shared_expert.gate_proj
    elif hasattr(mlp, "experts"):
        del inputs["neurons"], outputs["pre_activation"]
    if getattr(layer, "ple", None):
        outputs["ngrams"] = layer.ple.ple_embedding
    if hasattr(layer, "experts"):
        del outputs["mlp_input"]
    return inputs, outputs


def _modules_of_lfm(layer):
    mlp, mixer = layer.feed_forward, layer.self_attn if layer.is_attention_layer else layer.conv
    inputs = {"before_layer": layer, "mid_layer": layer.ffn_norm}
    outputs = {"attention_input": layer.operator_norm, "mlp_input": layer.ffn_norm}
    outputs["after_attention"] = getattr(layer, "post_operator_norm", mixer)
    outputs |= {"after_mlp": getattr(layer, "post_ffn_norm", mlp), "after_layer": layer}
    if not hasattr(mlp, "experts"):
        inputs["neurons"], outputs["pre_activation"] = mlp.w2, mlp.w1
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
    added to each site, so that the gradient of that zero is the site's. `tensors` has those sums.
    At a stage in `held`, the model goes on with a constant in place of the value. So the zero still
    gets its gradient, and only a gradient of the site's own tensor goes further back.
    """

    def __init__(self, model, ids, edits=None, held=()):
        self.values, self.zeros, self.tensors, self._held = {}, {}, {}, held
        self._config, self._edits, self._caches = model.config, edits or {}, {}
        self.indexed = set()
        self._has_gates = model.config.model_type.startswith(("qwen3_5", "qwen4"))
        with self._attached(model):
            logits = model(torch.tensor([ids]), use_cache=False).logits
        self.logits = self._tap("after_logits", logits)[0]
        assert self._edits.keys() <= self.values.keys()

    def _tap(self, site, batch):
        if batch.ndim == 2:  # A shared expert gets rows without the axis of the batch.
            return self._tap(site, batch[None])[0]
        if site.endswith("_layer") and batch.shape[2:] > (self._config.hidden_size,):
            return self._tap(site, batch.unflatten(2, (-1, self._config.hidden_size))).flatten(2)
        value = self._edits[site](batch[0]) if site in self._edits else batch[0]
        self.values[site] = value.detach().numpy().copy()
        self.zeros[site] = torch.zeros(value.shape, requires_grad=True)
        self.tensors[site] = value + self.zeros[site]
        if site.rpartition(":")[2] in self._held:
            value = value.detach()
        return (value + self.zeros[site])[None]

    def _before(self, module, site, argument=0):
        def hook(_, inputs):
            tapped = self._tap(site, inputs[argument])
            # The residual that passes by a norm is this tensor. A hyper-connection returns its own.
            if site.endswith("mid_layer") and not hasattr(module, "hc_norm"):
                tapped = inputs[0].copy_(tapped)
            return *inputs[:argument], tapped, *inputs[argument + 1 :]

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
                if getattr(layer, "hidden_size_per_layer_input", 0):
                    stack.enter_context(self._before(layer, f"{i}:per_layer_input", argument=1))
                for tap in (*self._at_experts(i, layer), *self._in_lfm(i, layer)):
                    stack.enter_context(tap)
            if self._has_gates:
                for tap in self._in_qwen35(model, source):
                    stack.enter_context(tap)
            stack.enter_context(self._before(model.lm_head, "before_logits"))
            stack.enter_context(mock.patch.object(source, "eager_attention_forward", spy))
            yield

    def _in_qwen35(self, model, source):
        """Taps the inputs of transformers' own delta rule, and the heads after their gates."""
        rule, config, recurrent = source.torch_chunk_gated_delta_rule, self._config, []

        def spy(query, key, value, g, beta, **options):
            i = recurrent.pop(0)
            query = self._tap(f"{i}:query", source.l2norm(query))
            key = self._tap(f"{i}:key", source.l2norm(key))
            value = self._tap(f"{i}:value", value)
            beta = self._tap(f"{i}:beta", beta[..., None])[..., 0]
            decay = self._tap(f"{i}:decay", g.exp()[..., None])[..., 0]
            g = g + (decay.log() - g.exp().log())  # Without an edit, g keeps its bits.
            return rule(query, key, value, g, beta, **options | {"use_qk_l2norm_in_kernel": False})

        def at_heads(i, size):
            return lambda _, x: self._tap(f"{i}:heads", x[0].unflatten(-1, (-1, size))).flatten(-2)

        for i, layer in enumerate(_layers(model)):
            if hasattr(layer, "linear_attn"):
                recurrent.append(i)
                projection, size = layer.linear_attn.out_proj, config.linear_value_head_dim
            else:
                projection, size = layer.self_attn.o_proj, config.head_dim
            yield projection.register_forward_pre_hook(at_heads(i, size))
        yield mock.patch.object(source, "torch_chunk_gated_delta_rule", spy)

    def _in_lfm(self, i, layer):
        """A convolution is one head, with the key B, the query C and the value x.

        The heads of both kinds of layer are tapped after any gate.
        """

        def tapped(stage, x, size):
            return self._tap(f"{i}:{stage}", x.unflatten(-1, (-1, size))).flatten(-2)

        def at_inputs(_, inputs, output):
            thirds = zip(("key", "query", "value"), output.chunk(3, -1), strict=True)
            return torch.cat([tapped(stage, x, size) for stage, x in thirds], -1)

        if hasattr(layer, "conv"):
            projection, size = layer.conv.out_proj, self._config.hidden_size
            yield layer.conv.in_proj.register_forward_hook(at_inputs)
        elif self._config.model_type == "lfm3":
            projection, size = layer.self_attn.o_proj, self._config.head_dim
        else:
            return
        yield projection.register_forward_pre_hook(lambda _, x: tapped("heads", x[0], size))

    def _at_experts(self, i, layer):
        """Every expert runs, with the weight 0 if it was not chosen, so that it has a gradient."""
        block = layer if hasattr(layer, "experts") else _mlp(layer)
        if not hasattr(block, "experts"):
            return
        router = block.router if hasattr(block, "router") else block.gate
        linear, route = torch.nn.functional.linear, router.forward

        def logits(*arguments):
            return self._tap(f"{i}:router", linear(*arguments)[None])[0]

        def spread(experts, inputs):
            x, chosen, weights = inputs
            weights = torch.zeros(len(x), experts.num_experts).scatter(1, chosen, weights)
            every = torch.arange(experts.num_experts).expand(weights.shape)
            return x, every, self._tap(f"{i}:expert_weights", weights[None])[0]

        spy = mock.patch.object(torch.nn.functional, "linear", logits)
        yield mock.patch.object(router, "forward", spy(route))
        yield block.experts.register_forward_pre_hook(spread)
        if block is layer:
            yield from self._at_shared_norm(f"{i}:mlp_input", layer)

    def _at_shared_norm(self, site, layer):
        """Gemma 4 divides the stream by its size in three norms. They all get the first result."""
        divide, results = layer.pre_feedforward_layernorm._norm, []

        def divided(x):
            if not results:
                results.append(self._tap(site, divide(x)))
            return results[0].reshape(x.shape)

        norms = layer.pre_feedforward_layernorm, layer.pre_feedforward_layernorm_2
        return [mock.patch.object(norm, "_norm", divided) for norm in (*norms, layer.router.norm)]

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
        softmax, cat = torch.nn.functional.softmax, torch.cat

        def spy(module, query, key, value, *args, **kwargs):
            def tapped_softmax(scores, **options):
                sinks = scores[..., :0]
                if joined:  # gpt-oss has since subtracted the largest, which the site must not.
                    scores, sinks = joined
                unseen, n_keys = scores < -1e30, scores.shape[-1]
                scores = self._by_head(module, "scores", scores.masked_fill(unseen, -torch.inf))
                if hasattr(module, "indexer"):  # An edit may bring back a key that it dropped.
                    self.indexed.add(str(module.layer_idx))
                    unseen = torch.ones_like(unseen).triu(1)
                every = softmax(cat([scores.masked_fill(unseen, -torch.inf), sinks], -1), **options)
                pattern = self._by_head(module, "pattern", every[..., :n_keys])
                return cat([pattern.masked_fill(unseen, 0), every[..., n_keys:]], -1)

            def joining(tensors, dim):
                joined.extend(tensors)
                return cat(tensors, dim)

            joined = []

            query = self._by_head(module, "query", query)
            # Tensors hash by identity. A layer that shares a cache is given its owner's tensors.
            if not getattr(module, "is_kv_shared_layer", False):
                tapped = self._by_head(module, "key", key), self._by_head(module, "value", value)
                self._caches[key] = tapped
            with (
                mock.patch.object(torch.nn.functional, "softmax", tapped_softmax),
                mock.patch.object(torch, "cat", joining),
            ):
                heads, pattern = attend(module, query, *self._caches[key], *args, **kwargs)
            if self._has_gates or self._config.model_type == "lfm3":
                return heads, pattern
            return self._tap(f"{module.layer_idx}:heads", heads), pattern

        return spy
