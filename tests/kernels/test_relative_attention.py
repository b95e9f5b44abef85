"""Attention with a bias by distance and a sink for each query, against its definition."""

from typing import NamedTuple

import numpy as np
import pytest
from helpers import LEVELS, assert_same_bits
from kernel_bench import against_a_guard_page, feed, output_of, run

from ember.backends.cpu.backend import NativeBackend
from ember.backends.cpu.kernels import load_kernels
from ember.backends.cpu.program import CpuSettings
from ember.backends.schedule import OUTPUT, Request
from ember.plan.ops.attention import Mix, Scores, Softmax, Store
from ember.plan.ops.attention_gradients import RelativeGradient
from ember.plan.ops.attention_positions import Distances, LogScale
from ember.plan.ops.site import AtSite
from ember.plan.plan import Plan
from ember.plan.sites import Site
from ember.plan.values import KEYS, Axis, Cache, Rows, Value, contents_of, flat, like

HEADS, KV_HEADS, SIZE, TERMS = 6, 2, 5, 3
CACHE = Cache(KV_HEADS, SIZE)
# Rows, the window, and the distances that have a bias.
SHAPES = [(70, 0, 19), (37, 7, 7), (3, 0, 40), (20, 18, 1)]


class Case(NamedTuple):
    q: np.ndarray
    k: np.ndarray
    v: np.ndarray
    sinks: np.ndarray
    terms: np.ndarray
    by_distance: np.ndarray
    window: int

    @property
    def distances(self):
        table, sizes = Distances.of(self.by_distance)
        return Distances(against_a_guard_page(table), sizes)

    def ops(self, sites=()):
        """The last three that are no sites make the scores, the pattern and the heads."""
        n, stored = len(self.q), contents_of(CACHE)
        q, k, v = (feed(x.reshape(n, -1)) for x in self[:3])
        row = feed(np.hstack([self.sinks, self.terms.reshape(n, -1)]))
        ops = [k, v, Store((k.out, v.out, contents_of(CACHE)), stored), row, q]
        for name, kind, scale in (("scores", Scores, 0.4), ("pattern", Softmax, 1)):
            inputs, out = (ops[-1].out, row.out, stored), Value((Axis("head", HEADS), KEYS))
            ops.append(kind(inputs, out, self.window, scale, distances=self.distances))
            if name in sites:
                ops.append(AtSite((out,), like(out), Site(name)))
        return [*ops, Mix((ops[-1].out, stored), flat(HEADS * SIZE), self.window)]

    def table(self):
        """[queries, keys, terms]: the table's row for each distance, or zeros."""
        distance = np.subtract.outer(range(len(self.q)), range(len(self.q)))
        has_one = (distance >= 0) & (distance < len(self.by_distance))
        return self.by_distance[np.where(has_one, distance, 0)] * has_one[..., None].astype("f8")

    def scores(self):
        distance = np.subtract.outer(range(len(self.q)), range(len(self.q)))[:, None]
        keys = self.k.repeat(HEADS // KV_HEADS, axis=1).astype("f8")
        scores = 0.4 * np.einsum("phd,khd->phk", self.q, keys)
        scores += np.einsum("pht,pkt->phk", self.terms, self.table())
        is_seen = (distance >= 0) & (distance < (self.window or len(self.q)))
        return np.where(is_seen, scores, -np.inf)

    def pattern(self):
        weights = np.exp(self.scores())
        return weights / (weights.sum(axis=2) + np.exp(self.sinks.astype("f8")))[..., None]


def random_case(n, window, n_distances):
    shapes = [(n, HEADS, SIZE), *[(n, KV_HEADS, SIZE)] * 2, (n, HEADS), (n, HEADS, TERMS)]
    rng = np.random.default_rng(n)
    case = Case(*(rng.standard_normal(s, "f4") for s in [*shapes, (n_distances, TERMS)]), window)
    case.sinks[-1, 0] = 95  # Its exponential would overflow.
    return case


@pytest.mark.parametrize("shape", SHAPES)
def test_each_part_against_the_definition_and_with_the_bits_of_the_fused_op(shape):
    case = random_case(*shape)
    ops, tokens = case.ops(), range(len(case.q))
    np.testing.assert_allclose(run(ops[:-2], tokens), case.scores(), atol=1e-5)
    np.testing.assert_allclose(run(ops[:-1], tokens), case.pattern(), atol=1e-6)
    heads = np.einsum("phk,khd->phd", case.pattern(), case.v.repeat(HEADS // KV_HEADS, axis=1))
    np.testing.assert_allclose(fused := run(ops, tokens), heads.reshape(len(heads), -1), atol=1e-5)
    for sites in (["scores"], ["pattern"]):
        assert_same_bits(run(case.ops(sites), tokens), fused)


@pytest.mark.parametrize("level", LEVELS)
def test_a_decode_step_that_many_threads_share_has_the_bits_of_prefill(level):
    ops, at = random_case(530, 0, 100).ops(), np.arange(530, dtype=np.int32)
    plan, rows = Plan(None, tuple(ops), ops[-1].out), Rows(at, at, 0 * at, at == 529)
    backend = NativeBackend(plan, CpuSettings(load_kernels(level), 8))
    session = backend.session()
    for part in (slice(-1), slice(-1, None)):
        own = Rows(*(each[part] for each in rows[:4]))
        current = session.begin(plan, Request(keep_state=True), own)
        current.run(0, len(current.schedule.waves))
    one = NativeBackend(plan, CpuSettings(load_kernels(level), 1))
    whole = output_of(one, rows._replace(chosen=at > 500))
    assert_same_bits(current.read((current.schedule.output,))[OUTPUT], whole[-1:])


@pytest.mark.cpu_only
@pytest.mark.parametrize("shape", SHAPES)
def test_the_gradients_of_terms_and_sinks(shape):
    """A pattern stands in for the scores' gradient, since it too is 0 for unseen keys."""
    case = random_case(*shape)
    ops, n, gradient = case.ops()[:-1], len(case.q), case.pattern()
    of_terms = np.einsum("phk,pkt->pht", gradient, case.table()).reshape(n, -1)
    for distances, expected in (
        (case.distances, [0 * case.sinks, of_terms]),
        (None, [-gradient.sum(axis=2), 0 * of_terms]),
    ):
        out = flat(HEADS * (1 + TERMS))
        op = RelativeGradient((ops[-1].out,), out, CACHE, case.window, distances=distances)
        np.testing.assert_allclose(run([*ops, op], range(n)), np.hstack(expected), atol=1e-5)


@pytest.mark.cpu_only
def test_the_scale_grows_with_the_logarithm_of_the_position_past_its_floor():
    positions = np.array([0, 10, 11, 12, 22, 23, 100, 1000])
    expected = 1 + 0.25 * np.log(np.maximum(1, (positions + 1) / 12))
    found = run([LogScale((), flat(3), 0.25, 12)], [0] * len(positions), positions)
    assert_same_bits(found, expected.astype("f4")[:, None].repeat(3, axis=1))
