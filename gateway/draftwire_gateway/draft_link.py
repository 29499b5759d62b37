"""The gateway's side of the draft service. Nothing that comes from it is trusted."""

import asyncio
import time
from collections.abc import Sequence

from draftwire.tree import TokenTree
from draftwire.v1 import common_pb2, draft_pb2, draft_pb2_grpc, target_pb2
from draftwire_gateway.fallback import Fallback
from draftwire_gateway.generation import Generation
from draftwire_gateway.link import Mismatch, WorkerLink
from draftwire_gateway.options import GatewayOptions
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
        self, address: str, target: target_pb2.TargetServiceInfoResponse, options: GatewayOptions
    ) -> None:
        super().__init__(address)
        self._stub = draft_pb2_grpc.DraftServiceStub(self._channel)
        self._target = target
        self._timeout = options.draft_timeout
        self._by_rejection = options.accept == "rejection"
        self.load = common_pb2.WorkerLoad()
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
        self.info, self.load = info, info.load
        self._held.clear()
        self._rest_seconds = self._rest_until = 0.0
        return BatchStream(self._stub.Propose)

    async def propose(
        self, turns: Sequence[Turn], seconds_per_row: float, trace: RoundTrace
    ) -> None:
        """Gives each turn that has a budget a tree or a fallback.

        The drafter gets as long as the target would take for the same rows, plus the timeout.
        """
        if self.stream is None:
            _fall_back(turns, Fallback.DRAFT_DOWN)
            return
        if (self._overdue and not self._overdue.done()) or time.monotonic() < self._rest_until:
            _fall_back(turns, Fallback.DRAFT_LATE)
            return
        turns = self._within_context(turns)
        if not await self._place(turns):
            return
        request = draft_pb2.ProposeRequest()
        if asked := self._write_items(request, turns, trace):
            rows = sum(len(item.update.token_ids) + item.node_budget for item in request.items)
            trace.propose_hop = await self._ask(request, turns, rows * seconds_per_row)
            if response := trace.propose_hop.response:
                self._rest_seconds = 0.0
                self._take(asked, response)

    def release(self, generations: Sequence[Generation]) -> None:
        known = [each.sequence_id for each in generations if each.sequence_id in self._held]
        for sequence_id in known:
            del self._held[sequence_id]
        if known and self.stream:
            self._send(self.stream, draft_pb2.ProposeRequest(released_sequence_ids=known))

    def _within_context(self, turns: Sequence[Turn]) -> Sequence[Turn]:
        limit = self.info.max_model_len
        if past := [turn for turn in turns if 0 < limit < len(turn.generation.tokens)]:
            _fall_back(past, Fallback.DRAFT_CONTEXT)
            self.release([turn.generation for turn in past])
            return [turn for turn in turns if len(turn.generation.tokens) <= limit]
        return turns

    async def _place(self, turns: Sequence[Turn]) -> bool:
        """Starts the sequences that are new to the drafter from its prefix cache."""
        new = [turn.generation for turn in turns if turn.generation.sequence_id not in self._held]
        if not new:
            return True
        prefixes = {each.sequence_id: each.tokens[:-1] for each in new}
        self._held |= dict.fromkeys(prefixes, 0)
        lookups = [{"sequence_id": key, "token_ids": ids} for key, ids in prefixes.items()]
        response = (await self._ask(draft_pb2.ProposeRequest(lookups=lookups), turns, 0)).response
        for outcome in response.lookups if response else ():
            if (prefix := prefixes.get(outcome.sequence_id)) is not None:
                self._held[outcome.sequence_id] = min(outcome.held, len(prefix))
        return response is not None

    async def _ask(
        self, request: draft_pb2.ProposeRequest, turns: Sequence[Turn], work_seconds: float
    ) -> Hop[draft_pb2.ProposeResponse]:
        """Without an answer in time, the turns fall back."""
        sent_ns, patience = time.time_ns(), self._timeout + work_seconds
        assert self._stream
        reply = self._send(self._stream, request)
        await asyncio.wait([reply], timeout=patience)
        if not reply.done():
            # A frozen drafter costs one wait, and a slow one ever rarer ones.
            self._overdue = reply
            self._rest_seconds = min(2 * (self._rest_seconds or patience), _MAX_REST_SECONDS)
            self._rest_until = time.monotonic() + self._rest_seconds
            _fall_back(turns, Fallback.DRAFT_LATE)
            return Hop(None, sent_ns, time.time_ns())
        if not reply.result().response:
            _fall_back(turns, Fallback.DRAFT_DOWN)
        return reply.result()

    def _send(
        self, stream: BatchStream[draft_pb2.ProposeResponse], request: draft_pb2.ProposeRequest
    ) -> asyncio.Future[Hop[draft_pb2.ProposeResponse]]:
        reply = stream.send(request)
        reply.add_done_callback(self._note_load)
        return reply

    def _note_load(self, reply: asyncio.Future[Hop[draft_pb2.ProposeResponse]]) -> None:
        response = reply.result().response
        self.load = response.load if response else common_pb2.WorkerLoad()

    def _write_items(
        self, request: draft_pb2.ProposeRequest, turns: Sequence[Turn], trace: RoundTrace
    ) -> dict[int, Turn]:
        asked = {}
        spare_rows = self._target.max_pass_rows  # A drafter catches up in chunks, too.
        for turn in turns:
            generation = turn.generation
            held = self._held.get(generation.sequence_id, 0)
            end = min(turn.end, held + 1 + turn.node_budget + spare_rows)
            spare_rows -= max(0, end - held - 1 - turn.node_budget)
            if end < turn.end or held >= end:
                _fall_back([turn], Fallback.DRAFT_BEHIND)
            if held < end:
                self._held[generation.sequence_id] = end
                item = request.items.add(node_budget=turn.node_budget)
                generation.write_update(item.update, held, end)
                item.update.traceparent = trace.propose_parent(turn)
                if self._target.simulated_acceptance:
                    item.chain = True
                elif self._draws_for(turn):
                    item.draw, item.vocab_size = True, self._target.vocab_size
                asked[generation.sequence_id] = turn
        return asked

    def _draws_for(self, turn: Turn) -> bool:
        """At temperature zero the two rules are one."""
        return self._by_rejection and turn.generation.request.sampling.temperature > 0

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
                    if not self._draws_for(turn):
                        proposal.tree.ClearField("draws")  # They would change the text.
                    tree = TokenTree.from_proto(proposal.tree).prefix(turn.node_budget)
                    turn.tree = tree.within_vocabulary(self._target.vocab_size)
                except ValueError:
                    _fall_back([turn], Fallback.DRAFT_ERROR)


def _fall_back(turns: Sequence[Turn], reason: Fallback) -> None:
    for turn in turns:
        if turn.node_budget:
            turn.node_budget, turn.tree, turn.fallback = 0, TokenTree(), reason
