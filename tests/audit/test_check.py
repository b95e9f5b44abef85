from pathlib import Path

import numpy as np
import pytest
from helpers import rewrite

from ember.backends import lowering
from ember.backends.cpu.memory import Workspace
from ember.plan.ops.rope import Rope
from ember.runtime import call


def failed(cli, path):
    code, out, _ = cli("check", path, prefix=())
    rows = out.splitlines()[1:]
    assert len(rows) >= 12
    names = [row[6:38].strip() for row in rows if not row.startswith("pass")]
    assert code == bool(names)
    return names


@pytest.mark.parametrize("name", ["gpt2", "llama", "qwen3", "gemma4", "qwen3moe"])
def test_sound_models_pass(cli, tiny_file, name):
    assert failed(cli, tiny_file(name)) == []


def test_a_file_that_computes_nan_fails(cli, model):
    tensors = {"output_norm.weight": np.full(96, np.nan, np.float32)}
    assert "values are finite" in failed(cli, rewrite(model.path, Path("m.gguf"), tensors=tensors))


def test_backends_that_disagree_fail(cli, model, monkeypatch):
    monkeypatch.setattr(Rope, "reference", lambda op, rows, x, angles: x)
    assert failed(cli, model.path) == ["native follows the reference"]


def test_bits_that_depend_on_the_batch_fail(cli, model, monkeypatch):
    forward = call.forward

    def skewed(session, plan, request, rows, listeners):
        logits = forward(session, plan, request, rows, listeners)
        return np.nextafter(logits, np.inf) if rows.rows.sequences.any() else logits

    monkeypatch.setattr(call, "forward", skewed)
    assert failed(cli, model.path) == ["same bits in a batch"]


def cut_in_two(steps, traced, cut=lowering._cut):
    first, *others = cut(steps, traced)
    early = lowering.Segment(first.waves[:1], (), None)
    return [early, first._replace(waves=first.waves[1:]), *others]


def test_a_pass_in_many_calls_or_with_fresh_buffers_fails(cli, model, monkeypatch):
    reserve = Workspace.reserve
    monkeypatch.setattr(lowering, "_cut", cut_in_two)
    monkeypatch.setattr(Workspace, "reserve", lambda self, n: (self.__init__(), reserve(self, n)))
    assert failed(cli, model.path) == ["no hook op when off", "no allocation in the layers"]
