"""A draft model of another tokenizer, or with a shorter context, than its target's."""

import random

import pytest
import torch
from transformers import AutoTokenizer, PreTrainedTokenizerFast

from draftwire.tree import TokenTree
from draftwire.worker.sequence_table import SequenceKey, Update
from draftwire_draft.drafters.prompts import shorten
from draftwire_draft.interface import NO_THRESHOLDS, DraftJob
from draftwire_draft.translation.translator import Translator
from draftwire_draft.translation.trees import TranslatingBestFirst
from draftwire_engine.batch import Sampling
from tests.support.checkpoints import CHAT_TEMPLATE, SMOL, train_tokenizer
from tests.support.engines import CPU, GREEDY, load

TEXTS = [
    "the quick brown foxes jumped over 1234 lazy dogs",
    "def f(x):\n        return x  # the end\n\n",
    "Съешь же ещё этих булок. 日本語の文章です。 مرحبا 🙂👍🏽",
]


@pytest.fixture(scope="module")
def target():
    return PreTrainedTokenizerFast(
        tokenizer_object=train_tokenizer(), eos_token="<eos>", chat_template=CHAT_TEMPLATE
    )


@pytest.fixture(scope="module")
def draft():
    return AutoTokenizer.from_pretrained(SMOL)


@pytest.fixture(scope="module")
def translator(target, draft):
    return Translator(target, draft, len(draft) + 8)


@pytest.mark.parametrize("text", TEXTS)
def test_text_that_arrives_in_pieces_is_cut_as_the_drafts_tokenizer_cuts_it(
    translator, target, draft, text
):
    rng, left, draft_ids = random.Random(0), target.encode(text), []
    while left:
        before, count = draft_ids[:], rng.randint(1, 3)
        unchanged = translator.append(draft_ids, left[:count])
        assert draft_ids[:unchanged] == before[:unchanged]
        del left[:count]
    assert draft_ids == draft.encode(text) == translator.prompt(target.encode(text))


@pytest.mark.parametrize("roles", [["user"], ["system", "user", "assistant", "user"]])
def test_a_chat_reaches_the_draft_under_its_own_template(translator, target, draft, roles):
    chat = [{"role": role, "content": f"Words {i}."} for i, role in enumerate(roles)]
    theirs, ours = (
        each.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]
        for each in (target, draft)
    )
    assert translator.prompt(theirs) == ours


@pytest.mark.parametrize("text", [" jumps over photosynthesis", " булок 日本"])
def test_a_chain_becomes_the_targets_own_tokens(translator, target, draft, text):
    draft_ids, [root] = draft.encode(text), target.encode(" fox")
    tree = translator.tree(TokenTree.chain(draft_ids, [0.8] * len(draft_ids)), None, root)
    assert (list(tree.token_ids), tree.parents) == (target.encode(text), tuple(range(len(tree))))
    assert tree.probs[0] == pytest.approx(0.8)


def test_branches_that_start_alike_in_the_targets_tokens_add_up(translator, target, draft):
    [[their], [them], [end]] = map(draft.encode, (" their", " them", "<|im_end|>"))
    tree = TokenTree((their, them, end), (0, 0, 0), (0.4, 0.3, 0.2))
    tree = translator.tree(tree, None, target.encode(" fox")[0])
    assert tree.child_tokens(0) == tuple(target.encode(" the"))
    assert tree.probs[0] == pytest.approx(0.7)


def test_a_healed_token_gives_only_the_text_that_is_new(translator, target, draft):
    [[the], [their], [then]] = map(draft.encode, (" the", " their", " then"))
    [root] = target.encode(" the")
    assert {the, their, then} <= set(translator.completions(the).tolist())
    assert translator.branch([their], the, root) == target.encode("ir")
    assert translator.branch([the], the, root) == []
    assert translator.branch([then], the, root) is None  # The target has a token for it.


def test_children_that_the_target_would_not_write_leave_their_probability_to_the_others(
    translator, target, draft, tiny
):
    [[the], [n], [end], [dog]] = map(draft.encode, (" the", "n", "<|im_end|>", " dog"))
    [root] = target.encode(" the")
    job = DraftJob(Update(SequenceKey(0, 1), 0, [0], GREEDY), 4, target_root=root, healed_token=the)
    logits = torch.zeros(1, len(draft) + 8)
    logits[0, [n, end, dog]] = 20
    builder = TranslatingBestFirst(load(tiny), 4, NO_THRESHOLDS, translator)
    [shares] = builder.children(logits, Sampling.greedy(1, CPU), [(job, (the,))])
    assert shares.keys().isdisjoint([n, end])
    assert 0.95 < shares[dog] < 1


def test_a_blank_line_is_cut_as_it_is_before_a_word(draft):
    [line_end] = draft.encode("\n")
    assert draft.encode("\n\nSo")[:2] == [line_end] * 2 != draft.encode("\n\n")
    assert Translator(draft, draft, len(draft)).branch([line_end], None, line_end) == [line_end]


def test_a_shared_token_gets_the_noise_of_the_targets_id(translator, target, draft):
    moved = translator.by_target_id.tolist()
    assert [moved[target.encode(" quick")[0]]] == draft.encode(" quick")
    assert set(moved) >= set(range(len(draft)))


def shortened(length, context=8192, most=512, cached=()):
    def cached_length(tokens):
        pairs = zip(tokens, cached, strict=False)
        return sum(ours == theirs for ours, theirs in pairs)

    return shorten(range(length), list, cached_length, context, most)


def test_a_prompt_is_read_whole_if_that_is_cheap_or_cached():
    assert shortened(500) == [*range(500)]
    assert shortened(6400, most=10**9) == shortened(6400, cached=range(6000)) == [*range(6400)]


def test_a_long_prompts_next_turn_finds_the_same_cut():
    first = shortened(6400)
    assert first == [*range(64), *range(5888, 6400)]
    assert shortened(6800, cached=first) == [*first, *range(6400, 6800)]


@pytest.mark.parametrize("context", [1, 7, 64, 2048])
@pytest.mark.parametrize("length", [1, 63, 64, 65, 3000, 100_000])
def test_it_always_fits_and_ends_with_the_prompt(length, context):
    tokens = shortened(length, context, most=10**9)
    assert len(tokens) <= context
    assert tokens[-1] == length - 1
