"""Writes one Propose stream's requests, and checks the replies, none of which is trusted."""

import asyncio
import logging
import time
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial

from draftwire.tree import TokenTree
from draftwire.v1 import common_pb2, draft_pb2
from draftwire_gateway.batch import Rpc, ScheduledSequence, defer
from draftwire_gateway.fallback import Fallback
from draftwire_gateway.observability.spans import RoundTrace
from draftwire_gateway.options import GatewayOptions
from draftwire_gateway.workers.compatibility import check_drafter
from draftwire_gateway.workers.hidden_states import HiddenStateBuffer
from draftwire_gateway.workers.replica import Drafter
from draftwire_gateway.workers.stream import BatchStream
from draftwire_gateway.workers.target_client import TargetClient
from draftwire_gateway.workers.wire import Parts, serialize_propose_request

logger = logging.getLogger(__name__)

ProposeRpc = Rpc[draft_pb2.ProposeResponse]
Refusals = dict[int, Fallback]  # By sequence.

_MAX_BACKOFF_SECONDS = 30.0
_LEAST_WINDOW_ROWS = 128  # Every drafter's window group keeps room for a chunk this long.
_MAX_FAILURES = 2  # In a row. The first may have been another sequence's doing.
_FALLBACK_BY_STATUS = {
    common_pb2.ITEM_STATUS_RESEND: Fallback.DRAFT_BEHIND,
    common_pb2.ITEM_STATUS_NO_ROOM: Fallback.DRAFT_NO_ROOM,
}


@dataclass(slots=True)
class _Held:
    """What the drafter will hold of a sequence once it has read all that was sent."""

    tokens: int = 0
    has_run: bool = False  # So far it has only been looked up.


class DraftClient:
    """It has one drafter at a time, or none."""

    def __init__(self, target: TargetClient, options: GatewayOptions) -> None:
        self._target, self._timeout = target, options.draft_timeout
        self._by_rejection = options.accept == "rejection"
        self._replica: Drafter | None = None
        self._stream: BatchStream[draft_pb2.ProposeResponse] | None = None
        self.info = draft_pb2.DraftServiceInfoResponse()
        self.hidden_states = HiddenStateBuffer()
        self._failures: Counter[int] = Counter()
        self._forget_drafter()

    def _forget_drafter(self) -> None:
        self._held: dict[int, _Held] = {}
        self._unsent_releases: list[int] = []
        self._lookups: asyncio.Future[ProposeRpc] | None = None
        self._overdue: asyncio.Future[ProposeRpc] | None = None
        self._backoff_seconds = self._backoff_until = 0.0

    def connect(self, replica: Drafter) -> None:
        assert replica.info
        self._forget_drafter()
        self._replica, self.info = replica, replica.info
        self._stream = BatchStream(replica.channel, "/draftwire.v1.DraftService/Propose", _parse)
        self._stream.on_close = partial(_note_loss, replica, self._stream)
        self.hidden_states = HiddenStateBuffer(check_drafter(self._target.info, self.info))
        is_head = self.hidden_states.row_bytes
        self._target.hidden_state_spec = self.info.features if is_head else None
        replica.info.status.streams += 1  # For the next session's choice, until it says so itself.

    def disconnect(self) -> None:
        if self._stream:
            self._stream.on_close = lambda: None
            self._stream.close("the gateway has left it")

    @property
    def replica(self) -> Drafter | None:
        """While the stream to it is open."""
        return self._replica if self._stream and self._stream.is_open else None

    @property
    def unavailable(self) -> Fallback | None:
        """Why the drafter cannot be asked now."""
        if not self.replica:
            return Fallback.DRAFT_DOWN
        if (self._overdue and not self._overdue.done()) or time.monotonic() < self._backoff_until:
            return Fallback.DRAFT_LATE
        return None

    @property
    def chunk_rows(self) -> int:
        """The most tokens that one chunk of draft prefill carries."""
        return min(self._pass_rows, self.hidden_states.rows_in_a_message)

    @property
    def _pass_rows(self) -> int:
        """A drafter's window group is not sized for the target's passes, and may be smaller."""
        rows = self._target.info.max_pass_rows
        if self._replica and (load := self._replica.load).total_window_tokens:
            return min(rows, max(load.free_window_tokens, _LEAST_WINDOW_ROWS))
        return rows

    def num_held(self, sequence: ScheduledSequence) -> int:
        held = self._held.get(sequence.sequence_id)
        return min(held.tokens, sequence.end) if held else 0

    def refusal(self, sequence: ScheduledSequence) -> Fallback | None:
        """Why this drafter will never draft for the sequence."""
        if 0 < self.info.max_model_len < sequence.length:
            self._forget(sequence.sequence_id)
            return Fallback.DRAFT_CONTEXT
        has_failed = self._failures.get(sequence.sequence_id, 0) >= _MAX_FAILURES
        return Fallback.DRAFT_ERROR if has_failed else None

    def look_up(self, sequences: Iterable[ScheduledSequence], prompt_tokens: int) -> None:
        """Starts new sequences from the drafter's prefix cache, without waiting for it."""
        request, asked = draft_pb2.ProposeRequest(prompt_tokens=min(prompt_tokens, 2**32 - 1)), {}
        for each in sequences:
            held = self._held.setdefault(each.sequence_id, _Held())
            if not held.has_run:
                each.write_lookup(request.lookups.add(), length := each.length - each.is_decode)
                asked[each.sequence_id] = held, length

        def note_hits(response: draft_pb2.ProposeResponse) -> None:
            for outcome in response.lookups:
                if outcome.sequence_id in asked:
                    held, length = asked[outcome.sequence_id]
                    held.tokens = min(outcome.held, length)

        if asked:
            self._lookups = self._send(request, on_response=note_hits)

    async def wait_for_lookups(
        self, sequences: Sequence[ScheduledSequence], prompt_tokens: int
    ) -> None:
        """Most were answered during the target's prefill."""
        if new := [each for each in sequences if each.sequence_id not in self._held]:
            self.look_up(new, prompt_tokens)
        if self._lookups and not self._lookups.done():
            await self._wait(self._lookups, rows=0)

    async def prefill(
        self, sequences: Sequence[ScheduledSequence], spare_rows: int, trace: RoundTrace
    ) -> tuple[Refusals, ProposeRpc | None]:
        """Sends one chunk of the tokens that the drafter lacks."""
        items = []
        for each in sequences:
            # A decode's last token is left for the item that asks for its tree.
            start = self.num_held(each)
            end = min(each.end - each.is_decode, start + spare_rows)
            if (rows := self.hidden_states.readable(each.sequence_id, start, max(start, end))) > 0:
                items.append((each, start, start + rows, 0))
                spare_rows -= rows
        return await self._exchange(draft_pb2.ProposeRequest(), items, trace)

    async def propose(
        self,
        budgets: Sequence[tuple[ScheduledSequence, int]],
        request: draft_pb2.ProposeRequest,
        trace: RoundTrace,
    ) -> tuple[dict[int, TokenTree], Refusals, ProposeRpc | None]:
        """Asks for each sequence's tree, within its budget. `request` has the thresholds."""
        items, behind, states = [], {}, self.hidden_states
        spare_rows, message_rows = self._pass_rows, states.rows_in_a_message
        for each, nodes in budgets:
            start = min(self.num_held(each), each.end - 1)  # An update is never empty.
            most = min(each.end - start, 1 + nodes + spare_rows, message_rows)
            rows = states.readable(each.sequence_id, start, start + most)
            spare_rows, message_rows = spare_rows - max(rows - 1 - nodes, 0), message_rows - rows
            if start + rows < each.end:
                behind[each.sequence_id], nodes = Fallback.DRAFT_BEHIND, 0
            if rows:
                items.append((each, start, start + rows, nodes))
        refusals, rpc = await self._exchange(request, items, trace)
        asked, trees = {each.sequence_id: (each, nodes) for each, _, _, nodes in items if nodes}, {}
        for proposal in rpc.response.proposals[:] if rpc and rpc.response else ():
            sequence, nodes = asked.get(sequence_id := proposal.sequence_id, (None, 0))
            if sequence and proposal.length == sequence.end and sequence_id not in refusals:
                try:
                    trees[sequence_id] = self._read_tree(sequence, proposal.tree, nodes)
                except ValueError:
                    refusals[sequence_id] = Fallback.DRAFT_ERROR
        return trees, refusals | behind, rpc

    def release(self, sequence_ids: Iterable[int]) -> None:
        """They go with the round's next request, if it has one."""
        for sequence_id in sequence_ids:
            self._failures.pop(sequence_id, None)
            self._forget(sequence_id)

    def _forget(self, sequence_id: int) -> None:
        self.hidden_states.release(sequence_id)
        if self._held.pop(sequence_id, None):
            if not self._unsent_releases:
                defer(self._send_releases)
            self._unsent_releases.append(sequence_id)

    def _send_releases(self) -> None:
        if self._unsent_releases:
            self._send(draft_pb2.ProposeRequest())

    async def _exchange(
        self,
        request: draft_pb2.ProposeRequest,
        items: Sequence[tuple[ScheduledSequence, int, int, int]],
        trace: RoundTrace,
    ) -> tuple[Refusals, ProposeRpc | None]:
        """Each item is a sequence, the start and end of its tokens to send, and its node budget."""
        if not items or (reason := self.unavailable):
            return {each.sequence_id: reason for each, *_ in items if reason}, None
        stream, states, ends, hidden_states = self._stream, self.hidden_states, {}, []
        for sequence, start, end, nodes in items:
            self._add_item(request, sequence, start, end, nodes, trace)
            ends[sequence.sequence_id] = end
            if states.row_bytes:
                hidden_states.append(states.rows_for(sequence.sequence_id, start, end))
        rows = sum(end - start + nodes for _, start, end, nodes in items)
        rpc = await self._wait(self._send(request, hidden_states), rows)
        if not rpc.response:
            self._failures.update(ends.keys() if stream and stream.has_crashed else ())
            return dict.fromkeys(ends, self.unavailable or Fallback.DRAFT_DOWN), rpc
        self._backoff_seconds, refusals = 0.0, {}
        for outcome in rpc.response.outcomes[:]:
            if (sequence_id := outcome.sequence_id) not in ends:
                continue
            if (status := outcome.status) == common_pb2.ITEM_STATUS_OK:
                self._failures.pop(sequence_id, None)
                states.note_read(sequence_id, outcome.held)
            else:
                self._failures[sequence_id] += status == common_pb2.ITEM_STATUS_FAILED
                self._held[sequence_id] = _Held(min(outcome.held, ends[sequence_id]), has_run=True)
                refusals[sequence_id] = _FALLBACK_BY_STATUS.get(status, Fallback.DRAFT_ERROR)
        return refusals, rpc

    def _add_item(
        self,
        request: draft_pb2.ProposeRequest,
        sequence: ScheduledSequence,
        start: int,
        end: int,
        nodes: int,
        trace: RoundTrace,
    ) -> None:
        item = request.items.add(node_budget=nodes)
        self._held[sequence.sequence_id] = _Held(end, has_run=True)
        sequence.write_update(item.update, start, end)
        if self.hidden_states.row_bytes:
            item.features.start = max(start - 1, 0)
        if self._target.info.simulated_acceptance:
            item.chain = True
        elif self._draws_for(sequence):
            item.draw, item.vocab_size = True, self._target.info.vocab_size
        if sequence.request.span:
            item.update.traceparent = trace.propose_parent(sequence, nodes)

    def _send(
        self,
        request: draft_pb2.ProposeRequest,
        hidden_states: Sequence[Parts] = (),
        on_response: Callable[[draft_pb2.ProposeResponse], None] = lambda _: None,
    ) -> asyncio.Future[ProposeRpc]:
        replica, reply = self._replica, asyncio.Future[ProposeRpc]()
        assert replica
        assert self._stream

        def on_reply(rpc: ProposeRpc) -> None:
            if rpc.response:
                replica.load, timings = rpc.response.load, rpc.response.timings
                parts, total = (timings.queue_seconds, timings.compute_seconds), rpc.seconds
                if not all(0 <= each <= total for each in parts):
                    timings.Clear()
                on_response(rpc.response)
            reply.set_result(rpc)

        request.released_sequence_ids.extend(self._unsent_releases)
        self._unsent_releases.clear()
        splice = partial(serialize_propose_request, hidden_states=hidden_states)
        self._stream.send(request, on_reply, splice if hidden_states else None)
        return reply

    async def _wait(self, reply: asyncio.Future[ProposeRpc], rows: int) -> ProposeRpc:
        """The drafter gets as long as the target would take for the same rows, plus the timeout."""
        started_ns, timeout = time.time_ns(), self._timeout + rows * self._target.seconds_per_row
        await asyncio.wait([reply], timeout=timeout)
        if reply.done():
            return reply.result()
        # A frozen drafter costs one wait, and a slow one ever rarer ones.
        self._overdue = reply
        self._backoff_seconds = min(2 * (self._backoff_seconds or timeout), _MAX_BACKOFF_SECONDS)
        self._backoff_until = time.monotonic() + self._backoff_seconds
        return Rpc(None, started_ns, time.time_ns())

    def _draws_for(self, sequence: ScheduledSequence) -> bool:
        """At temperature zero, rejection sampling is the same as the default rule."""
        return self._by_rejection and sequence.request.sampling.temperature > 0

    def _read_tree(
        self, sequence: ScheduledSequence, message: common_pb2.TokenTree, nodes: int
    ) -> TokenTree:
        if message.draws and not self._draws_for(sequence):
            message.ClearField("draws")  # They would change the text.
        tree = TokenTree.from_proto(message).prefix(nodes)
        return tree.within_vocabulary(self._target.info.vocab_size)


def _parse(raw: bytes) -> tuple[draft_pb2.ProposeResponse, Sequence[memoryview]]:
    return draft_pb2.ProposeResponse.FromString(raw), ()


def _note_loss(replica: Drafter, stream: BatchStream[draft_pb2.ProposeResponse]) -> None:
    logger.warning("lost the drafter at %s: %r", replica.address, stream.cause)
    replica.info = None  # Until it has answered again, and been checked again.
