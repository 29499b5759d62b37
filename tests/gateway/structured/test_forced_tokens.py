"""The tokens that a grammar forces, as draft nodes."""

import pytest

from draftwire.tree import NO_TREE, Draw, TokenTree
from draftwire_gateway.structured.constraint import Constraint
from tests.support.chats import matcher_of, served

MODEL = served()
ROOM = {"max_nodes": 62, "max_depth": 99}
FOX = "the quick brown fox"


def constraint(grammar):
    return Constraint(matcher_of(MODEL, grammar=grammar), MODEL)


def test_the_forced_tokens_are_llguidances_with_the_masks_of_plain_steps():
    grammar = f'start: "{FOX}" /[0-9]+/'
    tree, masks, _ = constraint(grammar).mask([], NO_TREE, **ROOM)
    forced = matcher_of(MODEL, grammar=grammar).compute_ff_tokens()
    assert tree == TokenTree.chain(forced, [1] * 4)
    plain = constraint(grammar)
    assert masks == [plain.mask(new, NO_TREE).masks[0] for new in ([], *([t] for t in forced))]


@pytest.mark.parametrize(
    ("limit", "nodes"), [({"max_nodes": 0}, 0), ({"max_nodes": 2}, 2), ({"max_depth": 3}, 3)]
)
def test_they_stay_within_the_limits(limit, nodes):
    assert len(constraint(f'start: "{FOX}"').mask([], NO_TREE, **ROOM | limit).tree) == nodes


def test_likely_nodes_are_extended_and_their_children_reused():
    one, two, three, the = (MODEL.codec.encode(text)[0] for text in ("1", "2", "3", "the"))
    rest = MODEL.codec.encode(FOX)[1:]
    drafted = TokenTree((one, two, three, the, one), (0, 0, 0, 2, 2), (0.25, 0.5, 0.01, 0.05, 0.1))
    tree, masks, predicted = constraint(f'start: /[0-9]/ "{FOX}"').mask([], drafted, (4, 5), **ROOM)
    assert tree.token_ids == (one, two, three, the, *rest, the, *rest)
    assert tree.parents == (0, 0, 0, 2, 4, 5, 6, 1, 8, 9, 10)
    assert tree.probs == (0.25, 0.5, 0.01, *[0.5] * 4, *[0.25] * 4)
    assert (len(masks), predicted) == (12, (4,))


def test_a_tree_of_draws_is_left_alone():
    the = MODEL.codec.encode("the")[0]
    drawn = TokenTree((the,), (0,), (1,), (Draw(0, (the,), (0,)),))
    assert constraint(f'start: "{FOX}"').mask([], drawn, **ROOM).tree == drawn


def test_a_grammar_that_cannot_roll_back_goes_on_without_them():
    grammar = f'start: "{FOX}" rest\nrest[max_tokens=3]: /[0-9]+/'
    assert constraint(grammar).mask([], NO_TREE, **ROOM) == constraint(grammar).mask([], NO_TREE)
