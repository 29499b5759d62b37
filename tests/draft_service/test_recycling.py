"""Drafting from the target's logits of earlier rounds."""

import math
from dataclasses import replace

import pytest

from draftwire.tree import TokenTree
from draftwire.v1.common_pb2 import TopLogits
from draftwire_draft.drafters import load_drafter
from draftwire_draft.drafters.interface import Verified
from draftwire_engine.options import EngineOptions
from tests.draft_service.test_drafters import job, propose


def taught(logits=(2.0, 0.0), **sharing):
    """After [1, 2] the target rejected node 7, whose own best tokens were 8 and 9."""
    drafter = load_drafter("ngram", EngineOptions(), **sharing)
    top_logits = [TopLogits(token_ids=[3], logits=[0]), TopLogits(token_ids=[8, 9], logits=logits)]
    verified = Verified(2, TokenTree.chain([7], [0.5]), top_logits)
    propose(drafter, replace(job([1, 2, 3], 0), verified=verified))
    return drafter


def test_a_rejected_nodes_logits_draft_for_its_token_later():
    [tree] = propose(taught(), job([7], 2, start=3))
    assert (tree.token_ids, tree.parents) == ((8, 9), (0, 0))
    assert tree.probs[0] / tree.probs[1] == pytest.approx(math.exp(2))


@pytest.mark.parametrize(("shares", "expected"), [(False, ()), (True, (8, 9))])
def test_one_request_teaches_another_only_if_the_operator_says_so(shares, expected):
    drafter = taught(share_recycled_tokens=shares)
    assert propose(drafter, job([7], 2, sequence=2))[0].token_ids == expected


@pytest.mark.parametrize("logits", [(math.nan, 0), (math.inf, 0), ()])
def test_logits_that_make_no_sense_teach_nothing(logits):
    assert not propose(taught(logits), job([7], 2, start=3))[0]
