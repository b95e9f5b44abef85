"""Roles and slices: which positions they are, and that every call takes those."""

import gc
import pickle

import numpy as np
import pytest
import thinking
import tiny
from helpers import assert_same_bits

import ember
from ember import EmberError, Role, research
from ember.experiments import Add, Edits, Knockout, Patch, PerPrompt, Replace, Scale, Zero

SITE, IDS = "0:after_mlp", tiny.IDS[:10]
THOUGHT, ANSWER = "he in the", "on a 12"


def chat_of(*texts):
    return [{"role": ("user", "assistant")[i % 2], "content": x} for i, x in enumerate(texts)]


CHAT = chat_of("the one", "123 here", "in a 34")


@pytest.fixture(scope="module")
def thinkers(tiny_file, tmp_path_factory):
    return thinking.thinkers(tiny_file, tmp_path_factory.mktemp("thinkers"))


@pytest.fixture(scope="module")
def talker(thinkers):
    return thinkers["qwen3"]


def spelled(model, ids, positions):
    return "".join(model.tokenizer.labels(ids[at] for at in positions)).strip()


def zeroed(result):
    return np.flatnonzero(~result[SITE].any(axis=1)).tolist()


@pytest.mark.parametrize("family", thinking.FAMILIES)
def test_a_role_is_its_messages_text(thinkers, family):
    model = thinkers[family]
    expected = {
        Role("user"): "the onein a 34",
        Role("user", turn=0): "the one",
        Role("Human", turn=-1): "in a 34",
        Role("assistant"): "123 here",
        Role("assistant", -1, "answer"): "123 here",
    }
    ids = model.encode(CHAT)
    assert {x: spelled(model, ids, model.positions(CHAT, x)) for x in expected} == expected


@pytest.mark.parametrize("family", thinking.FAMILIES)
def test_a_reply_has_the_same_parts_when_generated_scored_and_read_again(thinkers, family):
    model, reply = thinkers[family], thinking.FAMILIES[family].reply.format(THOUGHT, ANSWER)
    for part, text in [("thought", THOUGHT), ("answer", ANSWER), (None, reply)]:
        role = Role("assistant", -1, part)
        edit = Zero(SITE, positions=role)
        say = thinking.saying(model, reply)
        done = model.complete(CHAT, 99, experiment=[edit, say], capture=[SITE])
        ids = done.prompt_tokens + done.tokens
        found = spelled(model, ids, zeroed(done))
        # Marks that are plain text are known only at their last token.
        assert found == text or (family == "olmo" and found.startswith(f"{text}</"))
        scored = model.score(CHAT, edit, continuation=[*done.tokens, 0], capture=[SITE])
        assert zeroed(scored) == zeroed(done)
        whole = [*CHAT, done.message]
        assert spelled(model, model.encode(whole), model.positions(whole, role)) == text


@pytest.mark.parametrize("family", thinking.FAMILIES)
def test_a_thought_in_its_own_field_or_unfinished(thinkers, family):
    model, thought = thinkers[family], Role("assistant", part="thought")
    for content in (ANSWER, ""):
        chat = [*CHAT, {"role": "assistant", "content": content, "reasoning_content": THOUGHT}]
        assert spelled(model, model.encode(chat), model.positions(chat, thought)) == THOUGHT
    edits = [Zero(SITE, positions=thought), thinking.saying(model, " on")]
    done = model.complete(chat, 9, experiment=edits, capture=[SITE])
    assert spelled(model, done.prompt_tokens + done.tokens, zeroed(done)) == f"{THOUGHT} on"


def test_generated_tokens_are_the_assistants_last_turn(talker):
    length, earlier = len(talker.encode(CHAT)), talker.positions(CHAT, Role("assistant"))
    new = [length, length + 1]
    expected = {None: earlier + new, 0: earlier, 1: new, -1: new, -2: earlier}
    for turn, positions in expected.items():
        edits = [Zero(SITE, positions=Role("assistant", turn)), thinking.saying(talker, [9] * 9)]
        assert zeroed(talker.complete(CHAT, 3, experiment=edits, capture=[SITE])) == positions


@pytest.mark.parametrize("seed", range(25))
def test_a_slice_is_pythons(model, seed):
    draw = np.random.RandomState(seed)
    start, stop = (draw.choice([None, *range(-12, 13)]) for _ in range(2))
    chosen = slice(start, stop, draw.choice([None, 1, 3]))
    expected = list(range(len(IDS)))[chosen]
    if not expected:
        with pytest.raises(EmberError, match="is empty"):
            model.run(IDS, experiment=Zero(SITE, positions=chosen))
        with pytest.raises(EmberError, match="is empty"):
            model.run_batch([IDS], [SITE], positions=chosen)
        return
    assert model.run_batch([IDS], [SITE], positions=chosen)[0].captured_positions == expected
    edit = Zero(SITE, positions=chosen)
    prompts = [ids for ids in (tiny.IDS[:14], IDS) if ids[chosen]]
    for run in model.run_batch(prompts, [SITE], experiment=edit):
        assert zeroed(run) == list(range(len(run.tokens)))[chosen]
    is_from_the_end = min(start or 0, stop or 0) < 0
    done = model.complete(IDS, 4, experiment=edit, capture=[SITE])
    assert zeroed(done) == (expected if is_from_the_end else list(range(13))[chosen])


def test_arrays_have_a_row_for_each_chosen_position_or_for_all(talker):
    whole = np.random.RandomState(0).randn(len(talker.encode(CHAT)), talker.info.hidden_size)
    for region in (Role("user"), slice(3, None), slice(-4, -1), slice(2, 9, 2)):
        listed = talker.positions(CHAT, region)
        for array in (whole, whole[listed]):
            run = talker.run(CHAT, [SITE], experiment=Replace(SITE, array, positions=region))
            assert_same_bits(run[SITE][listed], whole[listed].astype(np.float32))
    with pytest.raises(EmberError, match="two readings"):
        talker.run(IDS[:3], experiment=Add(SITE, whole[:3], positions=slice(1, 4)))
    with pytest.raises(EmberError, match="its array has"):
        talker.run(CHAT, experiment=Add(SITE, whole[1:], positions=Role("user")))


def test_a_patch_follows_the_role_into_its_run(talker, tmp_path):
    other, role = chat_of("the one in a on", "321 here", "in"), Role("assistant")
    other[1] = CHAT[1]
    source = talker.run(other, [SITE])
    [run] = runs = talker.run_batch([CHAT], [SITE], experiment=Patch(SITE, source, positions=role))
    theirs, ours = talker.positions(other, role), talker.positions(CHAT, role)
    assert theirs != ours
    assert_same_bits(run[SITE][ours], source[SITE][theirs])
    runs.save(tmp_path / "runs.json")
    assert research.replay(tmp_path / "runs.json").ok
    tail = talker.run(CHAT, [SITE], experiment=Patch(SITE, source, positions=slice(-2, None)))
    assert_same_bits(tail[SITE][-2:], source[SITE][-2:])
    with pytest.raises(EmberError, match="in the run"):
        talker.run(CHAT, experiment=Patch(SITE, source, positions=Role("user")))


def test_chats_that_start_alike_keep_their_own_roles(talker):
    """In a batch they share rows, and in a context one reuses the other's."""
    first = chat_of("the one " * 9, "123 here")
    chats = [first, [*first, *chat_of("on")], first[:1]]
    edit = [Scale(SITE, 2, positions=Role("user", -1)), Knockout(0, None, Role("user", -1))]
    context = talker.context()
    batch = talker.complete_batch(chats, 2, logprobs=0, experiment=edit)
    for chat, done in zip(chats, batch, strict=True):
        listed = talker.positions(chat, Role("user", -1))
        by_hand = [Scale(SITE, 2, positions=listed), Knockout(0, None, listed)]
        expected = talker.complete(chat, 2, logprobs=0, experiment=by_hand).logprobs
        list(stream := talker.stream(chat, 2, logprobs=0, experiment=edit, context=context))
        np.testing.assert_array_equal(done.logprobs, expected)
        np.testing.assert_array_equal(stream.completion.logprobs, expected)


def test_a_knockout_hides_a_generated_thought_from_the_answer(talker):
    reply = thinking.FAMILIES["qwen3"].reply.format(THOUGHT, ANSWER)
    edit = Knockout("*", Role("assistant", part="answer"), Role("assistant", part="thought"))
    edits = [edit, thinking.saying(talker, reply)]
    done = talker.complete(CHAT[:1], 99, experiment=edits, capture=["1:pattern"])
    queries, keys = np.nonzero(np.tril(done["1:pattern"][:, 0] == 0))
    ids = done.prompt_tokens + done.tokens
    assert [spelled(talker, ids, np.unique(x)) for x in (queries, keys)] == [ANSWER, THOUGHT]


def test_files_replay_from_their_ids(thinkers, tmp_path):
    model, path = thinkers["qwen35"], tmp_path / "result.json"
    edit = [
        Scale(SITE, 3, positions=Role("assistant", part="thought")),
        Zero("1:heads", positions=PerPrompt([Role("user", -1)])),
        Scale("0:heads", 2, positions=slice(-3, None)),
    ]
    hook = ember.hook("0:neurons", lambda event, values: values * 2)
    results = [
        model.complete_batch([CHAT], 4, ember.SamplerChain(1), experiment=edit, samples=3),
        model.score(CHAT, edit, continuation=[5, 6, 7]),
        model.score_batch([CHAT], edit, continuations=[[5, 6, 7]]),
        model.run_batch([CHAT], [SITE], experiment=edit[1:], positions=Role("assistant")),
        research.sweep(model, [CHAT], edit, research.log_probability([[5, 6, 7]])),
    ]
    for result in results:
        result.save(path)
        assert research.replay(path).ok
        assert research.replay(pickle.loads(pickle.dumps(result))).ok
    model.run_batch([CHAT], experiment=[*edit[1:], hook]).save(path)
    assert research.replay(path, experiment=[*edit[1:], hook]).ok
    model.chat(CHAT, 4, ember.SamplerChain(1), experiment=edit, record=True).manifest.save(path)
    assert research.replay(path).ok


def test_a_chats_ids_know_its_roles_until_they_change(talker):
    chat, role = list(CHAT), Role("user", -1)
    expected, ids = talker.positions(chat, role), talker.tokenize_chat(chat)
    chat += chat_of("a", "b")
    assert talker.positions(ids, role) == expected
    ids.insert(0, 5)
    with pytest.raises(EmberError, match="needs a chat"):
        talker.positions(ids, role)


def test_a_stream_finds_its_roles_after_the_model_is_gone(talker):
    edits = Edits(Zero(SITE, positions=Role("user")))
    stream = ember.load(talker.path).stream(CHAT, 2, experiment=edits)
    gc.collect()
    list(stream)
    assert edits.firings == [1]


@pytest.mark.parametrize(
    ("prompt", "role", "message"),
    [
        ("the one", Role("user"), "needs a chat"),
        (IDS, Role("user"), "needs a chat"),
        (CHAT[:1], Role("assistant"), "is empty: the chat has only messages of user"),
        (CHAT, Role("system"), "is empty"),
        (CHAT, Role("user", 2), "has 2 turn"),
        (CHAT, Role("assistant", part="thought"), "has no thought"),
        (chat_of("a", "b", ""), Role("user", -1), "has no text"),
    ],
)
def test_an_empty_role_is_refused_everywhere(talker, prompt, role, message):
    calls = [
        lambda: talker.run(prompt, experiment=Zero(SITE, positions=role)),
        lambda: talker.run(prompt, experiment=Knockout(0, -1, role)),
        lambda: talker.run_batch([prompt], [SITE], positions=role),
        lambda: research.loss(role)(talker, prompt),
        lambda: research.logit_lens(talker, prompt, role),
        lambda: research.steering_vector(talker, [prompt], [prompt], positions=role),
    ]
    for call in calls:
        with pytest.raises(EmberError, match=message):
            call()


def test_other_refusals(talker, chat_model):
    with pytest.raises(EmberError, match="no marks for a thought"):
        chat_model.chat(CHAT, experiment=Zero(SITE, positions=Role("assistant", part="thought")))
    with pytest.raises(EmberError, match="only the assistant's"):
        Role("user", part="thought")
    with pytest.raises(EmberError, match=r"ember.Role\('user'\)"):
        Zero(SITE, positions="user")
    with pytest.raises(EmberError, match="only numbers"):
        talker.positions(CHAT, [Role("user"), slice(2)])
    with pytest.raises(EmberError, match="step must be at least 1"):
        Zero(SITE, positions=slice(None, None, -1))
    with pytest.raises(EmberError, match="leave out phase"):
        talker.chat(CHAT, experiment=Zero(SITE, positions=Role("user"), phase="decode"))
    with pytest.raises(EmberError, match="fed in pieces"):
        talker.context().decode(IDS, experiment=Zero(SITE, positions=Role("user")))
    edit = Zero(SITE, positions=Role("assistant", -1))
    with pytest.raises(EmberError, match="count from 0"):
        research.log_probability([[5, 6]])(talker, CHAT, edit)


def test_an_edit_that_would_act_only_in_part_or_not_at_all_is_refused(talker):
    reply, asked = Role("assistant"), CHAT[:1]
    short = talker.run(chat_of("the one", "he"), [SITE])
    length = len(talker.encode(asked))
    for positions in (reply, slice(length, None)):
        with pytest.raises(EmberError, match="use answers of one length"):
            talker.score(asked, Patch(SITE, short, positions=positions), continuation=IDS * 3)
        with pytest.raises(EmberError, match=r"never read.*positions=-1"):
            talker.complete(asked, 1, experiment=Zero(SITE, positions=positions))
    metric = research.log_probability(PerPrompt([[5], [5, 6]]))
    with pytest.raises(EmberError, match="an answer of one token"):
        research.ablation_sweep(talker, [asked, asked], metric=metric, positions=reply)


def test_an_empty_list_leaves_a_prompt_alone_however_it_is_passed(model):
    [_, second] = model.run_batch([IDS, IDS], experiment=Knockout(0, -1, PerPrompt([[1], []])))
    assert_same_bits(second.logits, model.run(IDS).logits)
