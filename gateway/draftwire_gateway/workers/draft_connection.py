"""One Propose stream, with the timeout and the backoff that keep a slow drafter out of rounds."""

import asyncio
import logging
import time
from collections.abc import Callable, Sequence
from functools import partial

from draftwire.v1 import draft_pb2
from draftwire_gateway.batch import Rpc
from draftwire_gateway.workers.replica import DraftReplica
from draftwire_gateway.workers.stream import BatchStream, Received
from draftwire_gateway.workers.wire import Parts, serialize_propose_request

logger = logging.getLogger(__name__)

ProposeRpc = Rpc[draft_pb2.ProposeResponse]

_MAX_BACKOFF_SECONDS = 30.0


class DraftConnection:
    def __init__(self, replica: DraftReplica) -> None:
        self.replica = replica
        self.stream = BatchStream(replica.channel, "/draftwire.v1.DraftService/Propose", _parse)
        self.stream.on_close = self._note_loss
        self._overdue: asyncio.Future[ProposeRpc] | None = None
        self._backoff_seconds = self._backoff_until = 0.0

    @property
    def is_late(self) -> bool:
        is_overdue = self._overdue is not None and not self._overdue.done()
        return is_overdue or time.monotonic() < self._backoff_until

    def send(
        self,
        request: draft_pb2.ProposeRequest,
        hidden_states: Sequence[Parts] = (),
        on_response: Callable[[draft_pb2.ProposeResponse], None] = lambda _: None,
    ) -> asyncio.Future[ProposeRpc]:
        reply = asyncio.Future[ProposeRpc]()

        def on_reply(rpc: ProposeRpc) -> None:
            if rpc.response:
                self.replica.load, timings = rpc.response.load, rpc.response.timings
                parts, total = (timings.queue_seconds, timings.compute_seconds), rpc.seconds
                if not all(0 <= each <= total for each in parts):
                    timings.Clear()
                on_response(rpc.response)
            reply.set_result(rpc)

        splice = partial(serialize_propose_request, hidden_states=hidden_states)
        self.stream.send(request, on_reply, splice if hidden_states else None)
        return reply

    async def wait(self, reply: asyncio.Future[ProposeRpc], timeout: float) -> ProposeRpc:
        started_ns = time.time_ns()
        await asyncio.wait([reply], timeout=timeout)
        if reply.done():
            return reply.result()
        # A frozen drafter costs one wait, and a slow one costs ever rarer waits.
        self._overdue = reply
        self._backoff_seconds = min(2 * (self._backoff_seconds or timeout), _MAX_BACKOFF_SECONDS)
        self._backoff_until = time.monotonic() + self._backoff_seconds
        return Rpc(None, started_ns, time.time_ns())

    def reset_backoff(self) -> None:
        self._backoff_seconds = 0.0

    def close(self) -> None:
        self.stream.on_close = lambda: None
        self.stream.close("the gateway has left it")

    def _note_loss(self) -> None:
        logger.warning("lost the drafter at %s: %r", self.replica.address, self.stream.cause)
        self.replica.info = None  # It must answer and be checked again before it gets work.


def _parse(raw: bytes) -> list[Received[draft_pb2.ProposeResponse]]:
    return [Received(draft_pb2.ProposeResponse.FromString(raw))]
