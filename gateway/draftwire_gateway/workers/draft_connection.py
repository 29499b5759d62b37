"""One stream to one drafter, and when to stop waiting for it."""

import asyncio
import logging
import time

from draftwire.v1 import draft_pb2
from draftwire_gateway.observability.fallbacks import Fallback
from draftwire_gateway.workers.replica import Drafter
from draftwire_gateway.workers.stream import BatchStream, Hop

logger = logging.getLogger(__name__)

ProposeHop = Hop[draft_pb2.ProposeResponse]

_MAX_REST_SECONDS = 30.0


class DraftConnection:
    def __init__(self, replica: Drafter) -> None:
        self.replica = replica
        self.stream: BatchStream[draft_pb2.ProposeResponse] = BatchStream(replica.stub.Propose)
        self.stream.on_close = self._note_loss
        self._overdue: asyncio.Future[ProposeHop] | None = None
        self._rest_seconds = self._rest_until = 0.0

    @property
    def obstacle(self) -> Fallback | None:
        if not self.stream.is_open:
            return Fallback.DRAFT_DOWN
        if (self._overdue and not self._overdue.done()) or time.monotonic() < self._rest_until:
            return Fallback.DRAFT_LATE
        return None

    def send(self, request: draft_pb2.ProposeRequest) -> asyncio.Future[ProposeHop]:
        reply = self.stream.send(request)
        reply.add_done_callback(self._note_load)
        return reply

    async def ask(self, request: draft_pb2.ProposeRequest, patience: float) -> ProposeHop:
        sent_ns, reply = time.time_ns(), self.send(request)
        await asyncio.wait([reply], timeout=patience)
        if not reply.done():
            # A frozen drafter costs one wait, and a slow one ever rarer ones.
            self._overdue = reply
            self._rest_seconds = min(2 * (self._rest_seconds or patience), _MAX_REST_SECONDS)
            self._rest_until = time.monotonic() + self._rest_seconds
            return Hop(None, sent_ns, time.time_ns())
        if (hop := reply.result()).response and request.items:
            self._rest_seconds = 0.0
        return hop

    def close(self) -> None:
        self.stream.on_close = lambda: None
        self.stream.close("the gateway has left it")

    def _note_load(self, reply: asyncio.Future[ProposeHop]) -> None:
        if response := reply.result().response:
            self.replica.load = response.load

    def _note_loss(self) -> None:
        logger.warning("lost the drafter at %s: %r", self.replica.address, self.stream.cause)
        self.replica.info = None  # Until it has answered again, as itself.
