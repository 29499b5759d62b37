"""The gateway's side of the draft service. Nothing that comes from it is trusted."""

import asyncio
import time
from collections.abc import Sequence

from draftwire.tree import TokenTree
from draftwire.v1 import common_pb2, draft_pb2, draft_pb2_grpc, target_pb2
from draftwire_gateway.fallback import Fallback
from draftwire_gateway.generation import Generation
from draftwire_gateway.link import Mismatch, WorkerLink
from draftwire_gateway.scheduler import Turn
from draftwire_gateway.spans import RoundTrace
from draftwire_gateway.stream import BatchStream, Hop

_MAX_REST_SECONDS = 30.0
_FALLBACK_BY_STATUS = {
    common_pb2.ITEM_STATUS_RESEND: Fallback.DRAFT_BEHIND,
    common_pb2.ITEM_STATUS_NO_ROOM: Fallback.DRAFT_NO_ROOM,
}


class DraftLink(WorkerLink[draft_pb2.ProposeResponse]):
    role = "drafter"

    def __init__(
        self, address: str, target: target_pb2.TargetServiceInfoResponse, timeout: float
    ) -> None:
        super().__init__(address)
        self._stub = draft_pb2_grpc.DraftServiceStub(self._channel)
        self._target = target
        self._timeout = timeout
        self.info = draft_pb2.DraftServiceInfoResponse()
        # What the drafter will hold once it has read all that was sent. It says so if it doesn't.
        self._held: dict[int, int] = {}
        self._overdue: asyncio.Future[Hop[draft_pb2.ProposeResponse]] | None = None
        self._rest_seconds = 0.0
        self._rest_until = 0.0

    async def _connect(self) -> BatchStream[draft_pb2.ProposeResponse]:
        info = await self._stub.Info(draft_pb2.DraftServiceInfoRequest(), wait_for_ready=True)
        ours, theirs = self._target.tokenizer_fingerprint, info.tokenizer_fingerprint
        if ours and theirs and ours != theirs:
            raise Mismatch(f"{info.drafter} has a different tokenizer from {self._target.model}")
        self.info = info
        self._held.clear()
        self._rest_seconds = self._rest_until = 0.0
        return BatchStream(self._stub.Propose)

    async def propose(
        self, turns: Sequence[Turn], seconds_per_row: float, trace: RoundTrace
    ) -> None:
        """Gives each turn that has a budget a tree or a fallback, in at most one round trip.

        The drafter gets as long as the target would take for the same rows, plus the timeout.
        """
        if self.stream is None:
            _fall_back(turns, Fallback.DRAFT_DOWN)
            return
        if (self._overdue and not self._overdue.done()) or time.monotonic() < self._rest_until:
            _fall_back(turns, Fallback.DRAFT_LATE)
            return
        asked = self._form_items(turns, trace)
        if not asked:
            return

        request = draft_pb2.ProposeRequest(items=[item for _, item in asked])
        rows = sum(len(item.update.token_ids) + item.node_budget for item in request.items)
        patience = self._timeout + rows * seconds_per_row
        sent_ns, reply = time.time_ns(), self.stream.send(request)
        await asyncio.wait([reply], timeout=patience)
        trace.propose_hop = reply.result() if reply.done() else Hop(None, sent_ns, time.time_ns())
        if response := trace.propose_hop.response:
            self._rest_seconds = 0.0
            self._take({turn.generation.sequence_id: turn for turn, _ in asked}, response)
        elif reply.done():
            _fall_back(turns, Fallback.DRAFT_DOWN)
        else:
            # A frozen drafter costs one wait, and a slow one ever rarer ones.
            self._overdue = reply
            self._rest_seconds = min(2 * (self._rest_seconds or patience), _MAX_REST_SECONDS)
            self._rest_until = time.monotonic() + self._rest_seconds
            _fall_back(turns, Fallback.DRAFT_LATE)

    def release(self, generations: Sequence[Generation]) -> None:
        known = [each.sequence_id for each in generations if each.sequence_id in self._held]
        for sequence_id in known:
            del self._held[sequence_id]
        if known and self.stream:
            self.stream.send(draft_pb2.ProposeRequest(released_sequence_ids=known))

    def _form_items(
        self, turns: Sequence[Turn], trace: RoundTrace
    ) -> list[tuple[Turn, draft_pb2.ProposeItem]]:
        asked = []
        spare_rows = self._target.max_pass_rows  # A drafter catches up in chunks, too.
        for turn in turns:
            generation = turn.generation
            if 0 < self.info.max_model_len < len(generation.tokens):
                _fall_back([turn], Fallback.DRAFT_CONTEXT)
                self.release([generation])
                continue
            held = self._held.get(generation.sequence_id, 0)
            end = min(turn.end, held + 1 + turn.node_budget + spare_rows)
            spare_rows -= max(0, end - held - 1 - turn.node_budget)
            if end < turn.end or held >= end:
                _fall_back([turn], Fallback.DRAFT_BEHIND)
            if held < end:
                self._held[generation.sequence_id] = end
                update = generation.update(held, end, trace.propose_parent(turn))
                item = draft_pb2.ProposeItem(
                    update=update,
                    node_budget=turn.node_budget,
                    chain=self._target.simulated_acceptance > 0,
                )
                asked.append((turn, item))
        return asked

    def _take(self, turns: dict[int, Turn], response: draft_pb2.ProposeResponse) -> None:
        for each in turns.values():
            each.draft_seconds = response.timings.compute_seconds
        for outcome in response.outcomes:
            turn = turns.get(outcome.sequence_id)
            if turn and outcome.status != common_pb2.ITEM_STATUS_OK:
                self._held[outcome.sequence_id] = min(outcome.held, turn.end)
                _fall_back([turn], _FALLBACK_BY_STATUS.get(outcome.status, Fallback.DRAFT_ERROR))
        for proposal in response.proposals:
            turn = turns.get(proposal.sequence_id)
            if turn and proposal.length == turn.end:
                try:
                    tree = TokenTree.from_proto(proposal.tree)
                except ValueError:
                    _fall_back([turn], Fallback.DRAFT_ERROR)
                else:
                    turn.tree = tree.prefix(turn.node_budget).within_vocabulary(
                        self._target.vocab_size
                    )


def _fall_back(turns: Sequence[Turn], reason: Fallback) -> None:
    for turn in turns:
        if turn.node_budget:
            turn.node_budget, turn.tree, turn.fallback = 0, TokenTree(), reason
