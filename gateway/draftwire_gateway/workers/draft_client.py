"""Brings a drafter up to date in chunks and asks it for trees. No reply of its is trusted."""

import asyncio
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from draftwire.tree import TokenTree
from draftwire.v1 import common_pb2, draft_pb2
from draftwire_gateway.batch import ScheduledSequence, defer
from draftwire_gateway.fallback import Fallback
from draftwire_gateway.observability.spans import RoundTrace
from draftwire_gateway.options import GatewayOptions
from draftwire_gateway.workers.compatibility import check_drafter
from draftwire_gateway.workers.draft_connection import DraftConnection, ProposeRpc
from draftwire_gateway.workers.draft_progress import DraftProgress
from draftwire_gateway.workers.hidden_states import HiddenStateBuffer
from draftwire_gateway.workers.replica import DraftReplica
from draftwire_gateway.workers.target_client import TargetClient

Refusals = dict[int, Fallback]  # The keys are sequence ids.

_LEAST_WINDOW_ROWS = 128  # Every drafter's window group keeps room for a chunk this long.
# A sequence gets a second try, since its first failure may have been another sequence's doing.
_MAX_FAILURES = 2
_FALLBACK_BY_STATUS = {
    common_pb2.ITEM_STATUS_RESEND: Fallback.DRAFT_BEHIND,
    common_pb2.ITEM_STATUS_NO_ROOM: Fallback.DRAFT_NO_ROOM,
}


class _Chunk(NamedTuple):
    """Sends the sequence's `tokens[start:end]`, and asks for a tree of up to `nodes`."""

    sequence: ScheduledSequence
    start: int
    end: int
    nodes: int = 0


class DraftClient:
    """It is connected to one drafter at a time, or to none."""

    def __init__(self, target: TargetClient, options: GatewayOptions) -> None:
        self._target, self._timeout = target, options.draft_timeout
        self._by_rejection = options.accept == "rejection"
        self._connection: DraftConnection | None = None
        self.info = draft_pb2.DraftServiceInfoResponse()
        self.hidden_states = HiddenStateBuffer()
        self._progress = DraftProgress()
        self._failures: Counter[int] = Counter()
        self._unsent_releases: list[int] = []
        self._lookups: asyncio.Future[ProposeRpc] | None = None

    def connect(self, replica: DraftReplica) -> None:
        assert replica.info
        self._connection, self.info = DraftConnection(replica), replica.info
        self._progress, self._unsent_releases, self._lookups = DraftProgress(), [], None
        self.hidden_states.cancel_transfers()
        self.hidden_states = HiddenStateBuffer(check_drafter(self._target.info, self.info))
        is_head = self.hidden_states.row_bytes
        self._target.hidden_state_spec = self.info.aux_spec if is_head else None
        # Another session may choose a drafter before the next poll counts this stream.
        replica.info.status.streams += 1

    def disconnect(self) -> None:
        self.hidden_states.cancel_transfers()
        if self._connection:
            self._connection.close()

    @property
    def replica(self) -> DraftReplica | None:
        """The drafter, while the stream to it is open."""
        connection = self._connection
        return connection.replica if connection and connection.stream.is_open else None

    @property
    def unavailable(self) -> Fallback | None:
        """Why the drafter cannot be asked now."""
        if not (self._connection and self.replica):
            return Fallback.DRAFT_DOWN
        return Fallback.DRAFT_LATE if self._connection.is_late else None

    @property
    def chunk_rows(self) -> int:
        """The most tokens that one chunk of draft prefill carries."""
        return min(self._pass_rows, self.hidden_states.rows_in_a_message)

    @property
    def _pass_rows(self) -> int:
        """A drafter's window group is not sized for the target's passes, and may be smaller."""
        rows = self._target.info.max_pass_rows
        if self._connection and (load := self._connection.replica.load).total_window_tokens:
            return min(rows, max(load.free_window_tokens, _LEAST_WINDOW_ROWS))
        return rows

    def num_computed_tokens(self, sequence: ScheduledSequence) -> int:
        return self._progress.num_computed_tokens(sequence)

    def refusal(self, sequence: ScheduledSequence) -> Fallback | None:
        """Why this drafter will never draft for the sequence."""
        if 0 < self.info.max_model_len < sequence.length:
            self._forget(sequence.sequence_id)
            return Fallback.DRAFT_CONTEXT
        has_failed = self._failures.get(sequence.sequence_id, 0) >= _MAX_FAILURES
        return Fallback.DRAFT_ERROR if has_failed else None

    def look_up(self, sequences: Iterable[ScheduledSequence], prompt_tokens: int) -> None:
        """Starts new sequences from the drafter's prefix cache, without waiting for it."""
        request = draft_pb2.ProposeRequest(prompt_tokens=min(prompt_tokens, 2**32 - 1))
        note_hits = self._progress.add_lookups(request, sequences)
        if request.lookups and self._connection:
            self._lookups = self._connection.send(self._with_releases(request), (), note_hits)

    async def wait_for_lookups(
        self, sequences: Sequence[ScheduledSequence], prompt_tokens: int
    ) -> None:
        """This seldom waits, since most lookups are answered during the target's prefill."""
        if new := [each for each in sequences if each.sequence_id not in self._progress]:
            self.look_up(new, prompt_tokens)
        if self._connection and self._lookups and not self._lookups.done():
            await self._connection.wait(self._lookups, self._timeout)

    async def prefill(
        self, sequences: Sequence[ScheduledSequence], spare_rows: int, trace: RoundTrace
    ) -> tuple[Refusals, ProposeRpc | None]:
        """Sends one chunk of the tokens that the drafter lacks."""
        chunks = []
        for each in sequences:
            # A decode's last token is left for the item that asks for its tree.
            start = self.num_computed_tokens(each)
            end = min(each.end - each.is_decode, start + spare_rows)
            if (rows := self.hidden_states.readable(each.sequence_id, start, max(start, end))) > 0:
                chunks.append(_Chunk(each, start, start + rows))
                spare_rows -= rows
        return await self._exchange(draft_pb2.ProposeRequest(), chunks, trace)

    async def propose(
        self,
        budgets: Sequence[tuple[ScheduledSequence, int]],
        request: draft_pb2.ProposeRequest,
        trace: RoundTrace,
    ) -> tuple[dict[int, TokenTree], Refusals, ProposeRpc | None]:
        """Asks for each sequence's tree, within its budget. `request` has the thresholds."""
        chunks, behind, states = [], {}, self.hidden_states
        spare_rows, message_rows = self._pass_rows, states.rows_in_a_message
        for each, nodes in budgets:
            start = min(self.num_computed_tokens(each), each.end - 1)  # An update is never empty.
            most = min(each.end - start, 1 + nodes + spare_rows, message_rows)
            rows = states.readable(each.sequence_id, start, start + most)
            spare_rows, message_rows = spare_rows - max(rows - 1 - nodes, 0), message_rows - rows
            if start + rows < each.end:
                behind[each.sequence_id], nodes = Fallback.DRAFT_BEHIND, 0
            if rows:
                chunks.append(_Chunk(each, start, start + rows, nodes))
        refusals, rpc = await self._exchange(request, chunks, trace)
        asked = {each.sequence.sequence_id: each for each in chunks if each.nodes}
        trees = {}
        for proposal in rpc.response.proposals[:] if rpc and rpc.response else ():
            chunk = asked.get(sequence_id := proposal.sequence_id)
            if chunk and proposal.length == chunk.end and sequence_id not in refusals:
                try:
                    trees[sequence_id] = self._read_tree(chunk, proposal.tree)
                except ValueError:
                    refusals[sequence_id] = Fallback.DRAFT_ERROR
        return trees, refusals | behind, rpc

    def release(self, sequence_ids: Iterable[int]) -> None:
        """The releases ride on the round's next request, or else go in one of their own."""
        for sequence_id in sequence_ids:
            self._failures.pop(sequence_id, None)
            self._forget(sequence_id)

    def _forget(self, sequence_id: int) -> None:
        self.hidden_states.release(sequence_id)
        if self._progress.release(sequence_id):
            if not self._unsent_releases:
                defer(self._send_releases)
            self._unsent_releases.append(sequence_id)

    def _send_releases(self) -> None:
        if self._unsent_releases and self._connection:
            self._connection.send(self._with_releases(draft_pb2.ProposeRequest()))

    def _with_releases(self, request: draft_pb2.ProposeRequest) -> draft_pb2.ProposeRequest:
        request.released_sequence_ids.extend(self._unsent_releases)
        self._unsent_releases.clear()
        return request

    async def _exchange(
        self, request: draft_pb2.ProposeRequest, chunks: Sequence[_Chunk], trace: RoundTrace
    ) -> tuple[Refusals, ProposeRpc | None]:
        ends = {each.sequence.sequence_id: each.end for each in chunks}
        if reason := self.unavailable:
            return dict.fromkeys(ends, reason), None
        if not (chunks and (connection := self._connection)):
            return {}, None
        states, hidden_states = self.hidden_states, []
        for each in chunks:
            self._add_item(request, each, trace)
            if states.row_bytes:
                hidden_states.append(
                    states.rows_for(each.sequence.sequence_id, each.start, each.end)
                )
        # The drafter gets as long as the target would take for the same rows, plus the timeout.
        rows = sum(each.end - each.start + each.nodes for each in chunks)
        reply = connection.send(self._with_releases(request), hidden_states)
        rpc = await connection.wait(reply, self._timeout + rows * self._target.seconds_per_row)
        if not rpc.response:
            self._failures.update(ends.keys() if connection.stream.has_crashed else ())
            return dict.fromkeys(ends, self.unavailable or Fallback.DRAFT_DOWN), rpc
        connection.reset_backoff()
        refusals = {}
        for outcome in rpc.response.outcomes[:]:
            if (sequence_id := outcome.sequence_id) not in ends:
                continue
            if (status := outcome.status) == common_pb2.ITEM_STATUS_OK:
                self._failures.pop(sequence_id, None)
                states.note_read(sequence_id, outcome.num_computed_tokens)
            else:
                self._failures[sequence_id] += status == common_pb2.ITEM_STATUS_FAILED
                self._progress.note_run(
                    sequence_id, min(outcome.num_computed_tokens, ends[sequence_id])
                )
                refusals[sequence_id] = _FALLBACK_BY_STATUS.get(status, Fallback.DRAFT_ERROR)
        return refusals, rpc

    def _add_item(
        self, request: draft_pb2.ProposeRequest, chunk: _Chunk, trace: RoundTrace
    ) -> None:
        item, sequence = request.items.add(node_budget=chunk.nodes), chunk.sequence
        self._progress.note_run(sequence.sequence_id, chunk.end)
        sequence.write_update(item.update, chunk.start, chunk.end)
        if self.hidden_states.row_bytes:
            item.aux_hidden_states.start = max(chunk.start - 1, 0)
        if self._target.info.simulated_acceptance:
            item.chain = True
        elif self._draws_for(sequence):
            item.draw, item.vocab_size = True, self._target.info.vocab_size
        if sequence.request.span:
            item.update.traceparent = trace.propose_parent(sequence, chunk.nodes)

    def _draws_for(self, sequence: ScheduledSequence) -> bool:
        """At temperature zero, rejection sampling is the same as the default rule."""
        return self._by_rejection and sequence.request.sampling.temperature > 0

    def _read_tree(self, chunk: _Chunk, message: common_pb2.TokenTree) -> TokenTree:
        if message.draws and not self._draws_for(chunk.sequence):
            message.ClearField("draws")  # Draws that were not asked for would change the text.
        tree = TokenTree.from_proto(message).prefix(chunk.nodes)
        return tree.within_vocabulary(self._target.info.vocab_size)
