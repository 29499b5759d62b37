"""Items that make no sense, sent to the real service."""

import math

import grpc
import pytest

from draftwire.v1 import common_pb2, draft_pb2, draft_pb2_grpc
from tests.support.heads import FIXTURES, TARGET


@pytest.fixture(scope="module")
def head(lasting_services):
    return lasting_services.draft(str(FIXTURES / "eagle1"), target_model=TARGET)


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
        ({"aux_hidden_states": {"rows": b"\0\0"}}, "reads no hidden states"),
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


def test_a_request_with_too_many_items_gets_one_refusal(self_draft):
    [outcome] = outcomes(self_draft, items=[{}] * 8193)
    assert outcome.detail == "a request has at most 8192 items, not 8193"


def test_items_past_a_steps_rows_find_no_room(services):
    items = [item(number, node_budget=62) for number in range(513)]
    *taken, last = (each.status for each in outcomes(services.draft("ngram"), items=items))
    assert (set(taken), last) == ({common_pb2.ITEM_STATUS_OK}, common_pb2.ITEM_STATUS_NO_ROOM)


def test_a_drawn_chain_ends_where_every_token_is_banned(self_draft):
    ban = {"banned_token_ids": range(330), "banned_until": 3, "repetition_penalty": 1}
    banned = item(1, draw=True, vocab_size=330, node_budget=8)
    banned["update"]["sampling"] |= {"temperature": 1, "adjustment": ban}
    assert outcomes(self_draft, items=[banned])[0].status == common_pb2.ITEM_STATUS_OK


@pytest.mark.parametrize(
    ("aux_hidden_states", "cause"),
    [
        ({"rows": bytes(62)}, "1 rows of hidden states, of 64 bytes"),
        ({"rows": bytes(64), "start": 1}, "position before"),
        ({"rows": bytes(62) + b"\x80\xff"}, "finite"),
        ({"rows": b"\xc0\x7f" + bytes(62)}, "finite"),
    ],
    ids=["short", "misplaced", "infinite", "nan"],
)
def test_a_head_checks_its_hidden_states(head, aux_hidden_states, cause):
    largest = {"rows": b"\x7f\x7f" * 32}
    bad, good = outcomes(
        head,
        items=[item(1, aux_hidden_states=aux_hidden_states), item(2, aux_hidden_states=largest)],
    )
    assert (cause in bad.detail, good.status) == (True, common_pb2.ITEM_STATUS_OK)
