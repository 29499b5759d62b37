"""Items that make no sense, sent to the real service."""

import math

import grpc
import pytest

from draftwire.v1 import common_pb2, draft_pb2, draft_pb2_grpc

LOOP = {"token_ids": [1], "parents": [5], "chances": [0.5]}


def item(sequence_id, **fields):
    update = {"sequence_id": sequence_id, "token_ids": [1, 2], "sampling": {"top_p": 1}}
    return {"update": update, "node_budget": 2} | fields


def outcomes(draft, **request):
    with grpc.insecure_channel(draft.address) as channel:
        stub = draft_pb2_grpc.DraftServiceStub(channel)
        [response] = stub.Propose(iter([draft_pb2.ProposeRequest(**request)]))
    return response.outcomes


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"node_budget": 63}, "node_budget"),
        ({"ahead": {"outcomes": 65}}, "outcomes"),
        ({"ahead": {"outcomes": 1, "tree": LOOP}}, "parent"),
        ({"verified": {"length": 3}}, "root"),
        ({"verified": {"length": 2, "tree": LOOP}}, "parent"),
    ],
    ids=str,
)
def test_a_bad_item_names_its_cause_and_harms_no_other(self_draft, fields, cause):
    bad, good = outcomes(self_draft, items=[item(1, **fields), item(2)])
    assert (bad.status, good.status) == (common_pb2.ITEM_STATUS_INVALID, common_pb2.ITEM_STATUS_OK)
    assert cause in bad.detail


@pytest.mark.parametrize("price", [-1, math.nan, math.inf])
def test_a_price_is_finite_and_not_negative(self_draft, price):
    [outcome] = outcomes(self_draft, items=[item(1)], tokens_per_second=price)
    assert "tokens_per_second" in outcome.detail


def test_lookup_does_not_draft_ahead(services):
    [outcome] = outcomes(services.draft("ngram"), items=[item(1, ahead={"outcomes": 1})])
    assert outcome.detail == "ngram does not draft ahead"
