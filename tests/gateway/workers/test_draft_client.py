"""The draft client, over real gRPC to a drafter whose answers the test scripts."""

import asyncio
from contextlib import asynccontextmanager
from types import SimpleNamespace

import grpc
import pytest

from draftwire.tracing import Tracing
from draftwire.v1 import common_pb2, draft_pb2, draft_pb2_grpc, target_pb2
from draftwire.worker.version import PROTOCOL_VERSION
from draftwire_gateway.observability.spans import RoundTrace
from draftwire_gateway.options import GatewayOptions
from draftwire_gateway.workers.draft_client import DraftClient
from draftwire_gateway.workers.replica import DraftReplica
from tests.support.sequences import sequence

CHAIN = {"token_ids": [1, 2, 3], "parents": [0, 1, 2], "probs": [1, 1, 1]}


class Scripted(draft_pb2_grpc.DraftServiceServicer):
    def __init__(self):
        self.requests, self.gate = [], asyncio.Event()
        self.gate.set()
        self.hit, self.outcome, self.proposal = 0, {}, {}

    async def Propose(self, requests, context):
        async for request in requests:
            self.requests.append(request)
            await self.gate.wait()
            timings = {"compute_seconds": float("nan")}
            response = draft_pb2.ProposeResponse(batch_id=request.batch_id, timings=timings)
            for lookup in request.lookups:
                response.lookups.add(sequence_id=lookup.sequence_id, num_computed_tokens=self.hit)
            for update in (item.update for item in request.items):
                own, end = (
                    {"sequence_id": update.sequence_id},
                    update.num_computed_tokens + len(update.token_ids),
                )
                ran = {"status": common_pb2.ITEM_STATUS_OK, "num_computed_tokens": end}
                response.outcomes.add(**own | ran | self.outcome)
                response.proposals.add(**own | {"length": end, "tree": CHAIN} | self.proposal)
            yield response


@asynccontextmanager
async def connected(timeout=30):
    server, drafter = grpc.aio.server(), Scripted()
    draft_pb2_grpc.add_DraftServiceServicer_to_server(drafter, server)
    address = f"127.0.0.1:{server.add_insecure_port('127.0.0.1:0')}"
    await server.start()
    info = target_pb2.TargetServiceInfoResponse(vocab_size=50, max_pass_rows=64)
    target = SimpleNamespace(info=info, seconds_per_row=0)
    client = DraftClient(target, GatewayOptions(target_addresses=[], draft_timeout=timeout))
    async with grpc.aio.insecure_channel(address) as channel:
        replica = DraftReplica(address, channel)
        replica.info = draft_pb2.DraftServiceInfoResponse(protocol_version=PROTOCOL_VERSION)
        client.connect(replica)
        yield client, drafter
        client.disconnect()
    await server.stop(None)


def decoding(length=10):
    each = sequence(range(length - 1))
    each.tokens.append(length - 1)
    each.num_computed_tokens = length - 1
    return each.scheduled(length - 1, length)


async def propose(client, scheduled, nodes=3):
    """The tree's tokens, or the reason that there is none."""
    await client.wait_for_lookups([scheduled], 512)
    trace, request = RoundTrace(Tracing("test")), draft_pb2.ProposeRequest()
    trees, refusals, rpc = await client.propose([(scheduled, nodes)], request, trace)
    assert not rpc or rpc.seconds_by_part()[1] == 0
    tree = trees.get(scheduled.sequence_id)
    return refusals.get(scheduled.sequence_id) or (tree and list(tree.token_ids))


def sent(drafter):
    return list(drafter.requests[-1].items[0].update.token_ids)


def test_it_sends_only_what_the_drafter_lacks_and_again_what_it_lost():
    async def check():
        async with connected() as (client, drafter):
            scheduled, drafter.hit = decoding(), 6
            drafter.outcome = {"status": common_pb2.ITEM_STATUS_RESEND, "num_computed_tokens": 2}
            assert (await propose(client, scheduled), sent(drafter)) == (
                "draft_behind",
                [6, 7, 8, 9],
            )
            drafter.outcome = {}
            assert (await propose(client, scheduled), sent(drafter)[0]) == ([1, 2, 3], 2)
            assert (await propose(client, scheduled), sent(drafter)) == ([1, 2, 3], [9])

    asyncio.run(check())


@pytest.mark.parametrize(
    ("proposal", "expected"),
    [
        ({}, [1, 2]),
        ({"tree": CHAIN | {"token_ids": [1, 50, 3]}}, [1]),
        ({"tree": CHAIN | {"draws": [{"token_ids": [9], "logits": [0]}]}}, [1, 2]),
        ({"tree": CHAIN | {"parents": [0, 2, 1]}}, "draft_error"),
        ({"length": 9}, None),
        ({"sequence_id": 1 << 40}, None),
    ],
    ids=["too large", "unknown token", "draws", "loop", "stale", "not asked for"],
)
def test_it_trusts_no_tree(proposal, expected):
    async def check():
        async with connected() as (client, drafter):
            drafter.proposal, drafter.hit = proposal, 1 << 30
            return await propose(client, decoding(), nodes=2)

    assert asyncio.run(check()) == expected


def test_a_release_goes_with_the_next_request_or_else_alone():
    async def check():
        async with connected() as (client, drafter):
            first, second = decoding(), decoding()
            for each in (first, second):
                await propose(client, each)
            drafter.requests.clear()
            client.release([first.sequence_id])
            await propose(client, second)
            client.release([second.sequence_id])
            while len(drafter.requests) < 2:
                await asyncio.sleep(0.01)
            assert [(len(each.items), each.released_sequence_ids) for each in drafter.requests] == [
                (1, [first.sequence_id]),
                (0, [second.sequence_id]),
            ]

    asyncio.run(check())


def test_a_late_drafter_is_not_asked_again_until_it_has_answered():
    async def check():
        async with connected(timeout=0.05) as (client, drafter):
            drafter.gate.clear()
            assert await propose(client, scheduled := decoding()) == "draft_late"
            await asyncio.sleep(0.15)  # Past the backoff.
            assert client.unavailable == "draft_late"
            drafter.gate.set()
            while client.unavailable:
                await asyncio.sleep(0.01)
            assert not any(each.items for each in drafter.requests)
            assert client.num_computed_tokens(scheduled) == 0

    asyncio.run(check())


def test_a_sequence_that_fails_twice_in_a_row_is_no_longer_drafted_for():
    async def check():
        async with connected() as (client, drafter):
            scheduled, refusals = decoding(), []
            for fails in (True, False, True, True):
                drafter.outcome = {"status": common_pb2.ITEM_STATUS_FAILED} if fails else {}
                await propose(client, scheduled)
                refusals.append(client.refusal(scheduled))
            return refusals

    assert asyncio.run(check()) == [None, None, None, "draft_error"]
