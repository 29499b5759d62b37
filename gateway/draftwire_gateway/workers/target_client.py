"""Writes one Verify stream's requests, and keeps what the target says of itself."""

import asyncio
import itertools
from collections.abc import AsyncIterator, Iterable, Sequence
from contextlib import suppress

import grpc

from draftwire.rpc import NUMERICS_HEADER
from draftwire.v1 import common_pb2, target_pb2
from draftwire.worker.sequence_table import MAX_BATCH_ENTRIES
from draftwire_gateway.batch import Proposal, Rpc, SchedulerOutput, StepResult
from draftwire_gateway.observability.spans import RoundTrace
from draftwire_gateway.workers.replica import TargetReplica
from draftwire_gateway.workers.stream import BatchStream, Received
from draftwire_gateway.workers.wire import parse_verify_response

VerifyRpc = Rpc[target_pb2.VerifyResponse]


class TargetClient:
    def __init__(self, replica: TargetReplica) -> None:
        assert replica.info
        self.replica, self.info = replica, replica.info
        headers = ((NUMERICS_HEADER, self.info.numerics_id),)
        self.stream = BatchStream(
            replica.channel, "/draftwire.v1.TargetService/Verify", self._parse, headers
        )
        self.graphs = self.info.graphs
        # Both times are measured on the latest pass.
        self.pass_seconds = 0.0
        self.seconds_per_row = self._per_row(self.info.step_seconds, 1)
        self.hidden_state_spec: common_pb2.AuxSpec | None = None
        self.was_running_alone = False  # See VerifyRequest.isolated.
        self._sequence_ids: set[int] = set()
        self._foreign_at_send: int | None = None
        self._unsent_releases: list[int] = []
        self._is_stepping = False

    @property
    def load(self) -> common_pb2.WorkerLoad:
        return self.replica.load

    @property
    def foreign_sequences(self) -> int:
        """Counts other gateways' sequences. While a request is unanswered, `load` may or may not
        include its sequences, so the count from before it is used."""
        if self._foreign_at_send is not None:
            return self._foreign_at_send
        return max(self.load.sequences - len(self._sequence_ids), 0)

    @property
    def kv_reserve(self) -> int:
        """The KV to leave free for other gateways, which cannot ask for it."""
        is_shared = self.replica.info and self.replica.info.status.streams > 1
        return self.info.max_model_len if is_shared else 0

    @property
    def has_unsent_releases(self) -> bool:
        return bool(self._unsent_releases)

    def release(self, sequence_ids: Iterable[int]) -> None:
        """The releases ride on the next request."""
        self._unsent_releases += sequence_ids

    async def verify(
        self,
        batch: SchedulerOutput,
        proposals: Sequence[Proposal],
        max_steps: int,
        trace: RoundTrace,
    ) -> AsyncIterator[StepResult]:
        """Yields one step, or up to `max_steps` if the target can take them without the gateway."""
        if not proposals:
            return
        steps = min(max_steps, *(each.max_steps for each in proposals))
        request = target_pb2.VerifyRequest(aux_spec=self.hidden_state_spec)
        if batch.is_isolated:
            request.isolated.SetInParent()
        elif steps > 1:
            request.max_steps = steps
        self._foreign_at_send = self.foreign_sequences
        for proposal in proposals:
            self._add_item(request, proposal, trace)
        if request.lookups:
            nodes = sum(len(each.tree) for each in proposals)
            request.prefill_rows = max(batch.spare_rows - nodes, 0)
        replies, self._is_stepping = self._send(request), request.max_steps > 1
        for number in itertools.count():
            if (rpc := await replies.get()).response and rpc.response.begun:
                self.was_running_alone, rpc = True, await replies.get()
            if not (response := rpc.response) or len(response.results) != len(proposals):
                self.stream.close("it did not answer each item")
                yield StepResult(number, proposals, rpc, (), {})
                return
            self._is_stepping &= response.more
            self.was_running_alone = False
            hits = {
                outcome.sequence_id: outcome.num_computed_tokens for outcome in response.lookups[:]
            }
            yield StepResult(number, proposals, rpc, response.results[:], hits)
            if not response.more:
                return

    def interrupt(self) -> None:
        """Ends the steps of the request in flight after the current one."""
        if self._is_stepping:
            self._send(target_pb2.VerifyRequest(interrupt={}))

    async def recompute(self, gaps: dict[int, range]) -> dict[int, common_pb2.AuxHiddenStates]:
        """Has the target compute the hidden states of these sequences' positions again."""
        request = target_pb2.VerifyRequest(aux_spec=self.hidden_state_spec, recompute={})
        for sequence_id, gap in gaps.items():
            request.recompute.ranges.add(sequence_id=sequence_id, start=gap.start, end=gap.stop)
        response = (await self._send(request).get()).response
        return dict(zip(gaps, response.recomputed if response else (), strict=False))

    async def sync(self) -> None:
        """Sends the releases and brings `load` up to date."""
        await self._send(target_pb2.VerifyRequest(sync={})).get()

    async def capture_graphs(self) -> None:
        """Has the target capture the graphs that return the drafter's hidden states."""
        request = target_pb2.VerifyRequest(aux_spec=self.hidden_state_spec, capture_graphs={})
        await self._send(request).get()

    async def read_transfer(self, ticket: bytes) -> AsyncIterator[tuple[int, bytes]]:
        """Yields each piece's first position and its rows. After an error the rest is missing."""
        request = target_pb2.ReadAuxTransferRequest(ticket=ticket)
        with suppress(grpc.aio.AioRpcError):
            async for piece in self.replica.stub.ReadAuxTransfer(request):
                yield piece.start, piece.rows

    def _add_item(
        self, request: target_pb2.VerifyRequest, proposal: Proposal, trace: RoundTrace
    ) -> None:
        item, sequence = request.items.add(), proposal.sequence
        options, start, end = sequence.request, sequence.start, sequence.end
        sequence.write_update(item.update, start, end)
        self._sequence_ids.add(sequence.sequence_id)
        if sequence.needs_lookup:
            sequence.write_lookup(request.lookups.add(), start)
        if proposal.tree:
            proposal.tree.write_to(item.tree)
        elif sequence.samples:
            item.tree.SetInParent()
        if request.max_steps > 1:
            item.stop_token_ids.extend(options.stop_token_ids)
        if proposal.top_logits:
            item.top_logits = proposal.top_logits
        if proposal.wants_hidden_states and self.hidden_state_spec:  # The drafter may have changed.
            item.return_aux_hidden_states = True
        if proposal.masks:
            item.masks.extend(proposal.masks)
        if sequence.scores_prompt:
            item.logprobs = max(options.logprobs or 0, options.prompt_logprobs or 0)
            item.scored_token_ids.extend(options.prompt[start + 1 : end + 1])
        elif options.logprobs is not None:
            item.logprobs = options.logprobs
        if options.processed_logprobs:
            item.processed_logprobs = True
        if options.span:
            item.update.traceparent = trace.verify_parent(sequence)

    def _send(self, request: target_pb2.VerifyRequest) -> asyncio.Queue[VerifyRpc]:
        released, self._is_stepping = self._unsent_releases[:MAX_BATCH_ENTRIES], False
        del self._unsent_releases[:MAX_BATCH_ENTRIES]
        request.released_sequence_ids.extend(released)
        replies = asyncio.Queue[VerifyRpc]()

        def on_reply(rpc: VerifyRpc) -> None:
            if rpc.response and not rpc.response.begun:
                self._sequence_ids.difference_update(released)
                self._foreign_at_send = None
                self._note_state(rpc.response)
            replies.put_nowait(rpc)

        self.stream.send(request, on_reply)
        return replies

    def _parse(self, raw: bytes) -> list[Received[target_pb2.VerifyResponse]]:
        if self.hidden_state_spec:
            first, hidden_states = parse_verify_response(raw)
        else:
            first, hidden_states = target_pb2.VerifyResponse.FromString(raw), []
        later = (Received(each, (), not each.more) for each in first.later[:])
        return [Received(first, hidden_states, not (first.more or first.begun)), *later]

    def _note_state(self, response: target_pb2.VerifyResponse) -> None:
        self.replica.load = response.load
        if response.HasField("graphs"):
            self.graphs = response.graphs
        if response.rows:
            self.pass_seconds = response.timings.compute_seconds
            self.seconds_per_row = self._per_row(self.pass_seconds, response.rows)

    def _per_row(self, seconds: float, rows: int) -> float:
        """A small pass could have run more rows in the same time."""
        return seconds / max(rows, self.info.cheap_rows)
