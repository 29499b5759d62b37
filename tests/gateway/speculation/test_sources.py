"""Drafting without a model, and merging that with a drafter's tree."""

import math
import random

import pytest
from llguidance import LLTokenizer

from draftwire.tree import NO_TREE, TokenTree
from draftwire.v1.common_pb2 import TopLogits
from draftwire_gateway.speculation.sources import corpus, recycling
from draftwire_gateway.speculation.sources.acceptance import AcceptanceModel
from draftwire_gateway.speculation.sources.proposer import Proposer, SharedSources
from tests.support.checkpoints import train_tokenizer
from tests.support.sequences import sequence


@pytest.fixture
def memory():
    return SharedSources(corpus.Corpus(), recycling.RecycledLogits(), AcceptanceModel())


def proposer(memory, prompt, answer=(), scope=b"", **options):
    made = Proposer(sequence(prompt, **options).request, memory, scope)
    made.advance([*prompt, *answer])
    return made


def words(seed, count):
    return random.Random(seed).sample(range(1000 * seed, 1000 * seed + 1000), count)


def rounds_for(made, prompt, answer, min_prob=0.3):
    """Plays a target that gives this answer."""
    done = rounds = 0
    while done < len(answer):
        made.advance(prompt + answer[:done])
        tree, node = made.grow(62, min_prob), 0
        children = {p: n for n, p in enumerate(zip(tree.parents, tree.token_ids, strict=True), 1)}
        while done < len(answer) and (node := children.get((node, answer[done]))):
            done += 1
        done, rounds = done + 1, rounds + 1
    return rounds


@pytest.mark.parametrize(
    ("tokens", "expected"),
    [
        ([1, 2, 3], ()),
        ([1, 2, 3, 4, 9, 2, 5, 1, 2], (3, 4, 9)),  # The longest match, though not the latest.
        ([1, 7, 1, 8, 6, 5, 1], (8, 7, 6)),  # The latest first, and then the other.
        ([1, 2, 1], (2, 1, 2)),  # Past the end, the repetition goes on.
    ],
)
def test_lookup_copies_what_followed(memory, tokens, expected):
    assert proposer(memory, tokens).grow(3, 0).token_ids == expected


@pytest.mark.parametrize("predicts", [False, True])
def test_after_an_edit_a_copy_goes_on_from_where_it_left_off(memory, predicts):
    before, after, comma = words(1, 30), words(2, 30), 5
    text = [*before, 6, comma, *after, comma, *words(3, 60), comma, 9, 9]
    prompt, options = ([7], {"prediction": tuple(text)}) if predicts else (text, {})
    made = proposer(memory, prompt, **options)
    answer = [*before, 8, 8, comma]
    rounds_for(made, prompt, answer)
    made.advance(prompt + answer)
    assert made.grow(1, 0).token_ids == (after[0],)


def test_a_prediction_is_followed_from_the_first_token_and_through_edits(memory):
    prompt, text = words(1, 20), words(2, 150)
    made = proposer(memory, prompt, prediction=tuple(text))
    tree = made.grow(62, 0.5)
    assert tree.token_ids == tuple(text[: len(tree)])
    assert made.predicted(tree) == tuple(range(1, len(tree) + 1))
    assert rounds_for(made, prompt, text) <= 4
    edited = [*text[:40], 3, 4, 5, *text[41:90], *text[120:]]
    made = proposer(memory, prompt, scope=b"other", prediction=tuple(text))
    assert rounds_for(made, prompt, edited) <= 16


@pytest.mark.parametrize("splits", [True, False])
def test_a_prediction_holds_though_the_model_writes_it_in_other_tokens(memory, splits):
    tokenizer = train_tokenizer()
    whole, pieces = (
        [token for piece in each for token in tokenizer.encode(piece).ids]
        for each in ([" quick"], [" ", "quick"])
    )

    def numbered(word):
        lines = (tokenizer.encode(f"{n}{n * 7919}{n * 104729}").ids for n in range(11, 21))
        return [token for line in lines for token in line + word]

    predicted, answer = map(numbered, (whole, pieces) if splits else (pieces, whole))
    request = sequence(prompt := [*range(200, 260)], prediction=tuple(predicted)).request
    made = Proposer(request, memory, b"", LLTokenizer(tokenizer.to_str()))
    assert rounds_for(made, prompt, answer) <= 5  # Not one for each of the ten lines.


def test_an_answer_drafts_for_later_ones_in_its_scope_alone(memory):
    prompt, answer = words(1, 20), words(2, 40)
    proposer(memory, prompt, answer, b"ours").recycle(
        NO_TREE, [TopLogits(token_ids=[4], logits=[0])]
    )
    assert proposer(memory, prompt, answer[:1], b"ours").grow(9, 0.1).token_ids == (*answer[1:10],)
    assert proposer(memory, [answer[-1]], scope=b"ours").grow(9, 0.1).token_ids == (4,)
    assert not proposer(memory, prompt, answer[:1], b"theirs").grow(9, 0)
    assert not proposer(memory, [answer[-1]], scope=b"theirs").grow(9, 0)


def test_scopes_stay_apart_when_every_hash_collides(monkeypatch):
    monkeypatch.setattr(corpus, "_SLOTS", 1)
    answers = corpus.Corpus()
    answers.extend(answers.open(b"ours", "ab"), "c")
    assert answers.matches(b"ours", "ab", own_id=0)
    assert not answers.matches(b"theirs", "ab", own_id=0)
    assert not answers.matches(b"ours", "xy", own_id=0)


def test_a_running_sibling_drafts_for_one_that_is_behind(memory):
    prompt, answer = words(1, 20), words(2, 40)
    ahead, behind = proposer(memory, prompt, answer[:10]), proposer(memory, prompt, answer[:4])
    assert behind.grow(62, 0.1).token_ids == tuple(answer[4:10])
    ahead.advance(prompt + answer[:20])
    behind.advance(prompt + answer[:11])
    assert behind.grow(62, 0.1).token_ids == tuple(answer[11:20])


def test_the_oldest_answers_give_way(monkeypatch, memory):
    monkeypatch.setattr(corpus, "MAX_TOKENS", 1000)
    for seed in range(1, 12):
        proposer(memory, [seed], words(seed, 100))
    assert not proposer(memory, words(1, 100)[:20]).grow(9, 0)
    assert proposer(memory, words(11, 100)[:20]).grow(9, 0)


@pytest.mark.parametrize(
    ("logits", "expected"),
    [((2.0, 0.0), (8, 9)), ((math.nan, 0), ()), ((math.inf, 0), ()), ((), ())],
)
def test_a_rejected_nodes_logits_draft_for_its_token_later(memory, logits, expected):
    made = proposer(memory, [1, 2])
    tops = [TopLogits(token_ids=[3], logits=[0]), TopLogits(token_ids=[8, 9], logits=logits)]
    made.recycle(TokenTree.chain([7], [0.5]), tops)
    made.advance([1, 2, 3, 7])
    assert made.grow(2, 0).token_ids == expected


def test_with_nothing_to_add_the_drafters_tree_is_kept_as_it_is(memory):
    draft = TokenTree((7, 8, 9), (0, 1, 0), (0.6, 0.3, 0.2))
    merged = proposer(memory, [1, 2]).grow(62, 0, draft)
    assert (merged.token_ids, merged.parents) == (draft.token_ids, draft.parents)
    assert merged.probs == pytest.approx(draft.probs)


def test_a_copy_joins_the_drafters_tree_and_goes_on_below_it(memory):
    text = words(1, 40)
    draft = TokenTree((7, text[20]), (0, 0), (0.5, 0.4))
    merged = proposer(memory, text + text[:20]).grow(62, 0.01, draft)
    assert merged.child_tokens(0) == (text[20], 7)
    assert [each for each in merged.token_ids if each != 7][:8] == text[20:28]


def test_an_earlier_answer_outweighs_a_drafter_that_has_not_read_it(memory):
    answer = words(2, 10)
    proposer(memory, words(1, 20), answer)
    draft = TokenTree((7, answer[4]), (0, 0), (0.5, 0.1))
    assert proposer(memory, words(3, 20), answer[:4]).grow(1, 0, draft).token_ids == (answer[4],)


def test_a_source_that_keeps_being_wrong_loses_its_rows(memory):
    def first_prob(seed):
        made = proposer(memory, prompt := words(seed, 20), prediction=(1, 2, 3))
        prob = made.grow(1, 0).probs[0]
        made.advance([*prompt, 9])
        return prob

    probs = [first_prob(seed) for seed in range(1, 120)]
    assert probs[0] > 0.9 > 0.2 > probs[-1]


@pytest.mark.parametrize("seed", range(5))
def test_any_drafters_tree_merges_into_a_sound_one(memory, seed):
    rng = random.Random(seed)
    tokens = rng.choices(range(4), k=30)
    made = proposer(memory, tokens, prediction=tuple(rng.choices(range(4), k=30)))
    for _ in range(40):
        count, nodes = rng.randint(0, 62), rng.randint(1, 62)
        draft = TokenTree(
            tuple(rng.choices(range(5), k=count)),
            tuple(rng.randint(0, node) for node in range(count)),
            tuple(rng.choice([rng.random(), math.nan, math.inf, -1, 7]) for _ in range(count)),
        )
        tree = made.grow(nodes, 0, draft)
        assert len(set(zip(tree.parents, tree.token_ids, strict=True))) == len(tree) <= nodes
        assert list(tree.probs) == sorted(tree.probs, reverse=True)
        assert all(0 < prob < 1 for prob in tree.probs)
        made.advance(tokens := tokens + rng.choices(range(4), k=rng.randint(1, 5)))
