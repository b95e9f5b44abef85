"""ember's sites on transformers' Inkling-2-Mini, whose layers are counted by visit."""

import sys
from contextlib import ExitStack, contextmanager
from unittest import mock

import torch
from taps import Taps


def _joined(shelved, current):
    return torch.cat([shelved, current.unsqueeze(-2)], dim=-2)


class InklingTaps(Taps):
    """transformers keeps the shelved streams in a local variable, where no hook can change them.

    So the tapped streams are kept here, and each reader gets them in place of its own. Without
    edits, they must equal its own, which checks this file's idea of the loop.
    """

    def _instead(self, own, streams):
        assert self._edits or torch.equal(_joined(*own), streams)
        return streams[:, :, :-1], streams[:, :, -1]

    @contextmanager
    def _attached(self, model):
        source, text = sys.modules[type(model).__module__], model.model
        self._has_gates, self._visit, self._streams = True, -1, None
        attend = source.eager_attention_forward
        spy = self._spy_on(attend)

        def spy_on_layers(module, *arguments, **options):
            if not module.is_causal:  # It mixes streams.
                return attend(module, *arguments, **options)
            with mock.patch.object(module, "layer_idx", self._visit):
                return spy(module, *arguments, **options)

        def to_messages(_, inputs):
            return *self._instead(inputs[:2], self._last_pass()), inputs[2]

        def to_the_head(_, inputs):
            return self._instead(inputs, self._streams)

        with ExitStack() as stack:
            for block, layer in enumerate(text.layers):
                for hook in self._in_layer(block, layer):
                    stack.enter_context(hook)
            stack.enter_context(text.message_input.register_forward_pre_hook(to_messages))
            stack.enter_context(text.final_input.register_forward_pre_hook(to_the_head))
            stack.enter_context(self._before(model.lm_head, "before_logits"))
            stack.enter_context(mock.patch.object(source, "eager_attention_forward", spy_on_layers))
            yield

    def _last_pass(self):
        return self._end_of_pass[:, :, self._before_loop.shape[2] :]

    def _at(self, stage, values):
        return self._tap(f"{self._visit}:{stage}", values)

    def _in_layer(self, block, layer):
        start, end = self._config.loop_layer_index_start, self._config.loop_layer_index_end

        def before(_, inputs):
            current, shelved, *messages = inputs
            self._visit += 1
            if block == 0:
                self._streams = _joined(shelved, current)
            elif block == start:
                self._streams = self._before_loop
            self._instead((shelved, current), self._streams)
            streams = self._at("before_layer", self._streams)
            return streams[:, :, -1], streams[:, :, :-1], *messages

        def in_the_middle(_, inputs):
            self._streams = self._at("mid_layer", _joined(*inputs))
            inputs[1].copy_(self._streams[:, :, -1])  # The residual is this tensor.
            return self._streams[:, :, :-1], inputs[1]

        def after(_, inputs, output):
            self._streams = self._at("after_layer", _joined(self._streams[:, :, :-1], output))
            if block == start - 1:
                self._before_loop = self._streams
            elif block == end - 1:
                self._end_of_pass = self._streams
            return self._streams[:, :, -1]

        def to_attention(_, args, kwargs):
            shared, names = kwargs["hidden_states"], {"query": "", "key": "key_", "value": "value_"}
            for stage, prefix in names.items():
                given = kwargs.get(key := f"{prefix}hidden_states", shared)
                kwargs[key] = self._at(f"{stage}_input", given)
            return args, kwargs

        def at_heads(_, inputs):
            heads = inputs[0].unflatten(-1, (-1, layer.self_attn.head_dim))
            return self._at("heads", heads).flatten(-2)

        def after_module(module, stage):
            return module.register_forward_hook(lambda _, x, output: self._at(stage, output))

        yield layer.register_forward_pre_hook(before)
        yield layer.self_attn.register_forward_pre_hook(to_attention, with_kwargs=True)
        yield layer.self_attn.o_proj.linear.register_forward_pre_hook(at_heads)
        yield after_module(layer.post_attention_convolution, "after_attention")
        yield layer.mlp_input.register_forward_pre_hook(in_the_middle)
        yield after_module(layer.post_attention_layernorm, "mlp_input")
        yield from self._at_experts(_Visit(self), layer)
        yield after_module(layer.post_mlp_convolution, "after_mlp")
        yield layer.register_forward_hook(after)


class _Visit:
    """Stands for a layer's number in a site's name, and reads as the visit that is under way."""

    def __init__(self, taps):
        self._taps = taps

    def __str__(self):
        return str(self._taps._visit)


def taps_of(model, *arguments, **options):
    is_inkling = model.config.model_type.startswith("inkling")
    return (InklingTaps if is_inkling else Taps)(model, *arguments, **options)
