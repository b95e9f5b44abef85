"""Whatever is done to a recurrent state, a sequence has the bits of one fresh run of its tokens."""

import numpy as np
import pytest
import safetensors.numpy
from helpers import assert_same_bits
from tiny import IDS

import ember
from ember import research
from ember.backends import capacity, snapshots
from ember.backends.cpu.backend import NativeSession
from ember.experiments import Scale, Zero
from ember.runtime import forks, passes

# Layers 0 and 2 are recurrent.
EDITED = [
    "0:key",
    "0:decay",
    "0:after_layer",
    "1:pattern",
    "1:value",
    "2:beta",
    "2:attention_input",
]


@pytest.fixture(scope="module")
def model(tiny_file):
    return ember.load(tiny_file("qwen35"))


@pytest.fixture
def n_rows(monkeypatch):
    """The rows of each pass from here on."""
    counts, begin = [], NativeSession.begin

    def counted(self, plan, request, rows):
        counts.append(len(rows.tokens))
        return begin(self, plan, request, rows)

    monkeypatch.setattr(NativeSession, "begin", counted)
    return counts


class Mirror:
    """A context, and for each of its positions the token or row, and the site that was edited."""

    def __init__(self, model, rng, path):
        self.model, self.rng, self.path = model, rng, path
        self.context, self.held, self.latest = model.context(), {}, None

    def any_sequence(self):
        """Mostly the latest to be touched, so that actions build on each other."""
        if self.latest not in self.held or self.rng.random() < 0.2:
            self.latest = int(self.rng.choice(list(self.held)))
        return self.latest

    def unused(self):
        return min(set(range(len(self.held) + 1)) - self.held.keys())

    def new_rows(self):
        """For a few sequences. They start alike, so that new ones share a prefix."""
        rng, numbers = self.rng, [*self.held, self.unused(), max(self.held, default=0) + 1]
        items = rng.integers(0, 300, rng.choice([1, 1, 2, 5, 19, 40])).tolist()
        if rng.random() < 0.2:
            items[0] = rng.standard_normal(self.model.info.hidden_size, "f4")
        chosen = set(rng.choice(numbers[-4:], rng.integers(3)).tolist())
        chosen.add(self.any_sequence() if self.held else 0)
        return {number: items + [number] * rng.integers(2) for number in chosen}

    def decode(self, rows, experiment):
        tokens = [item for items in rows.values() for item in items]
        sequences = [number for number, items in rows.items() for _ in items]
        return self.context.decode(ember.Batch(tokens, None, sequences), experiment=experiment)

    def fresh(self, held):
        edits = [
            Scale(site, 0.5, positions=[i for i, (_, own) in enumerate(held) if own == site])
            for site in {site for _, site in held} - {None}
        ]
        batch = ember.Batch([item for item, _ in held])
        return self.model.context().decode(batch, experiment=edits)[0]

    def append(self):
        rows = self.new_rows()
        sites = [site for site in EDITED if site in self.model.sites]
        site = str(self.rng.choice(sites)) if self.rng.random() < 0.5 else None
        found = self.decode(rows, site and Scale(site, 0.5))
        for (number, items), logits in zip(rows.items(), found, strict=True):
            self.held[number] = self.held.get(number, []) + [(item, site) for item in items]
            assert_same_bits(logits, self.fresh(self.held[number]))

    def fail(self):
        """After some passes have ended, or in the middle of one."""
        rows, passes_left = self.new_rows(), iter(range(self.rng.integers(3)))
        begin = (session := self.context._session).begin

        def interrupted(*arguments):
            if next(passes_left, None) is None:
                raise KeyboardInterrupt
            return begin(*arguments)

        def stop(event, values):
            raise KeyboardInterrupt

        with pytest.MonkeyPatch.context() as patch, pytest.raises(KeyboardInterrupt):
            if self.rng.random() < 0.5:
                self.decode(rows, [Zero("0:value"), ember.hook("2:heads", stop)])
            patch.setattr(session, "begin", interrupted)
            self.decode({number: items + IDS for number, items in rows.items()}, None)

    def fork(self):
        source = self.any_sequence()
        self.latest = self.context.fork(source, self.unused())
        self.held[self.latest] = self.held[source]

    def truncate(self):
        number = self.any_sequence()
        length = max(0, len(self.held[number]) - int(self.rng.choice([1, 1, 2, 3, 7, 30])))
        self.context.truncate(length, number)
        self.held[number] = self.held[number][:length]
        self.held = {number: held for number, held in self.held.items() if held}

    def save_and_load(self):
        source, target = self.any_sequence(), self.unused()
        self.context.save(self.path, source)
        self.context.load(self.path, target)
        self.held[target], self.latest = self.held[source], target


@pytest.mark.parametrize(
    ("name", "seed"), [*(("qwen35", seed) for seed in range(4)), ("lfm2", 0), ("lfm3", 1)]
)
def test_random_histories(tiny_file, tmp_path, monkeypatch, name, seed):
    model = ember.load(tiny_file(name))
    monkeypatch.setattr(passes, "PASS_ROWS", 32)
    monkeypatch.setattr(snapshots, "_LEAST_GAP", 8)
    mirror = Mirror(model, rng := np.random.default_rng(seed), tmp_path / "cache")
    actions = 3 * ["append", "truncate"] + ["append", "fail", "fork", "save_and_load"]
    for _ in range(60):
        getattr(mirror, rng.choice(actions) if mirror.held else "append")()
        lengths = {number: len(ids) for number, ids in mirror.context.sequences.items()}
        assert lengths == {number: len(held) for number, held in mirror.held.items()}


@pytest.mark.cpu_only
def test_going_back_replays_little_and_keeps_few_states(model, monkeypatch, n_rows):
    monkeypatch.setattr(snapshots, "_LEAST_GAP", 4)
    context, ids = model.context(), 4 * IDS
    held = context._session.snapshots
    for length, token in enumerate(ids, 1):
        context.decode([token], logits="none")
        assert len(held._held[0]) * held.n_bytes <= held.most_bytes(length)
    assert len(held._held[0]) < 15
    for back in (1, 10, 100):
        context.truncate(len(ids) - back)
        n_rows.clear()
        logits = context.decode([5])
        assert sum(n_rows) <= (1 if back == 1 else back + 5)
        assert_same_bits(logits, model.run([*ids[:-back], 5]).logits)


@pytest.mark.cpu_only
def test_wrong_guesses_leave_no_trace(model, n_rows):
    prompt = 3 * [*IDS[:4], 7, *IDS[:4], 9]
    options = {"max_tokens": 60, "logprobs": 2}
    chain = ember.SamplerChain(0).logit_bias(dict.fromkeys([*IDS[:2], 7], 30)).temperature(1)
    plain = model.complete(prompt, sampler=chain, **options)
    n_rows.clear()
    guessed = model.complete(prompt, sampler=chain, speculate=True, **options)
    assert sum(n_rows) > len(prompt) + 60, "no guess was wrong"
    assert (guessed.tokens, guessed.top_logprobs) == (plain.tokens, plain.top_logprobs)


@pytest.mark.cpu_only
def test_a_shared_prefix_is_read_once(model, n_rows):
    prompts = [[*IDS, token, 3] for token in range(5)] + [IDS, IDS[:30]]
    runs = model.run_batch(prompts, ["2:heads"])
    assert (
        sum(n_rows) == 69 + 5 * 3 + 2
    )  # A row that gets logits is not shared with one that does not.
    for prompt, run, done in zip(prompts, runs, model.complete_batch(prompts, 3), strict=True):
        alone = model.run(prompt, ["2:heads"])
        assert_same_bits(run.logits, alone.logits)
        assert_same_bits(run["2:heads"], alone["2:heads"])
        assert done.tokens == model.complete(prompt, 3).tokens


@pytest.mark.parametrize("room", [0, 2, 64])
def test_a_sweep_starts_in_mid_prompt_as_memory_allows(model, monkeypatch, n_rows, room):
    monkeypatch.setattr(forks, "_MOST_REWOUND", room)
    prompts, background = [IDS[:30], [*IDS[:28], 1, 2]], Scale("0:value", 2.0, positions=[3, 27])
    edits = [Scale(site, 0.5, positions=at) for at in (20, 25, 29) for site in EDITED]
    found = research.sweep(model, prompts, edits, research.logit_difference(3, 7), background)
    assert room < 64 or sum(n_rows) < len(edits) * 30
    for prompt, values in zip(prompts, found.values, strict=True):
        runs = (model.run(prompt, experiment=[background, edit]).logits[0] for edit in edits)
        assert values.tolist() == [float(logits[3] - logits[7]) for logits in runs]


def test_a_saved_state_is_checked(model, tmp_path):
    context, path = model.context(), tmp_path / "cache"
    context.decode(IDS[:5], experiment=Zero("0:key", positions=[1, 3]))
    context.save(path)
    with safetensors.safe_open(path, "numpy") as file:
        metadata, tensors = file.metadata(), safetensors.numpy.load_file(path)
    assert (tensors["state.3"].shape, tensors["positions.0:key"].tolist()) == ((6, 16, 16), [1, 3])
    moved = {name.replace("0:key", "0:query"): values for name, values in tensors.items()}
    for damaged in (tensors | {"state.3": 2 * tensors["state.3"]}, moved):
        safetensors.numpy.save_file(damaged, path, metadata)
        with pytest.raises(ember.EmberError, match="is damaged"):
            model.context().load(path)


@pytest.mark.cpu_only
def test_states_count_in_the_memory_check(model, monkeypatch):
    """A page of the one cache takes 16 kB, and a sequence's states 28 kB."""
    monkeypatch.setattr(capacity, "_UNCHECKED_BYTES", 0)
    monkeypatch.setattr(capacity, "spare_memory", lambda: 100_000)
    with pytest.raises(ember.EmberError, match="caches and recurrent states of a context of 64"):
        model.context(64)
    monkeypatch.setattr(capacity, "spare_memory", lambda: 3_000_000)
    context, n = model.context(), 100
    with pytest.raises(ember.EmberError, match=f"not enough memory: .* of {n} token.* 4 MB"):
        context.decode(ember.Batch([1] * n, sequences=range(n), logits=[False] * n))
    assert not context.sequences
