"""A grammar as a source of draft tokens, and as a filter on the other sources."""

import pytest

from draftwire.tree import TokenTree
from draftwire_gateway.speculation.sources import grammar
from draftwire_gateway.speculation.sources.acceptance import AcceptanceModel
from draftwire_gateway.speculation.sources.corpus import Corpus
from draftwire_gateway.speculation.sources.proposer import Proposer, SharedSources
from draftwire_gateway.speculation.sources.recycling import RecycledLogits
from tests.support.chats import matcher_of, served
from tests.support.sequences import sequence

MODEL = served()
FOX = "the quick brown fox"
encode = MODEL.codec.encode


def proposer(source, prompt="?"):
    request = sequence(encode(prompt), grammar=matcher_of(MODEL, grammar=source)).request
    return Proposer(request, SharedSources(Corpus(), RecycledLogits(), AcceptanceModel()), b"")


@pytest.mark.parametrize("nodes", [2, 62])
def test_the_forced_tokens_are_llguidances(nodes):
    source = f'start: "{FOX}" /[0-9]{{1,9}}/'
    forced = matcher_of(MODEL, grammar=source).compute_ff_tokens()[:nodes]
    assert forced == encode(FOX)[:nodes]
    assert proposer(source).grow(nodes, 0.5) == TokenTree.chain(forced, [1] * len(forced))


def test_it_moves_on_with_the_answer_from_wherever_the_last_tree_left_it():
    made = proposer(f'start: "{FOX}"')
    made.grow(62, 0)
    made.advance(encode("?") + encode(FOX)[:1])
    assert list(made.grow(62, 0).token_ids) == encode(FOX)[1:]


def test_lookup_goes_on_after_them():
    tree = proposer(f'start: "{FOX}" /[0-9]{{1,9}}/', prompt=f"{FOX}123.").grow(62, 0.1)
    assert MODEL.codec.decode(tree.token_ids) == f"{FOX}123"


def test_a_forbidden_nodes_probability_goes_to_its_siblings():
    [one], [two], [letter] = map(encode, "12x")
    drafted = TokenTree((letter, one, two), (0, 0, 0), (0.8, 0.15, 0.02))
    tree = proposer(f'start: /[0-9]/ "{FOX}"').grow(62, 0.5, drafted)
    assert list(tree.token_ids) == [one, *encode(FOX)]
    assert tree.probs == pytest.approx([0.75] * 5)


def test_a_grammar_that_cannot_roll_back_stops_steering():
    made = proposer(f'start: "{FOX}" rest\nrest[max_tokens=3]: /[0-9]+/')
    made.grow(62, 0)
    made.advance(encode("?") + encode(FOX)[:1])
    assert not made.grow(62, 0)


def test_a_slow_grammar_stops_steering(monkeypatch):
    monkeypatch.setattr(grammar, "_MAX_SECONDS", -1)
    assert len(proposer(f'start: "{FOX}"').grow(62, 0)) == 1
