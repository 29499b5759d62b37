"""Hands events to the requests' streams, at a rate that leaves the event loop time for rounds.

Writing a message costs more than all else that the gateway does for a token. When there are more
tokens than it can write one by one, a stream's plain steps go out together.
"""

import asyncio
from typing import NamedTuple

from draftwire.v1 import gateway_pb2
from draftwire_gateway.errors import RequestError

# The queue is unbounded, so that a slow reader holds up nobody. The context limits its length.
Events = asyncio.Queue[gateway_pb2.GenerateResponse | RequestError]

_MESSAGES_A_SECOND = 2500


class Destination(NamedTuple):
    """Where one choice's events go."""

    events: Events
    choice: int


class Coalescer:
    def __init__(self) -> None:
        self._held: dict[Destination, gateway_pb2.GenerateResponse] = {}
        self._timer: asyncio.TimerHandle | None = None
        self._next_delivery = 0.0

    def send(
        self, destination: Destination, event: gateway_pb2.GenerateResponse | RequestError
    ) -> None:
        """Delivers the event at once, behind any chunk that was held back."""
        self.flush(destination)
        destination.events.put_nowait(event)

    def flush(self, destination: Destination) -> None:
        if held := self._held.pop(destination, None):
            destination.events.put_nowait(held)

    def send_soon(self, destination: Destination, event: gateway_pb2.GenerateResponse) -> None:
        """Takes only chunks without drafted tokens, since a joined chunk would lose their count."""
        if held := self._held.get(destination):
            join(held.chunk, event.chunk)
            return
        self._held[destination] = event
        if self._timer is None:
            self._timer = asyncio.get_running_loop().call_at(self._next_delivery, self._deliver)

    def _deliver(self) -> None:
        held, self._held, self._timer = self._held, {}, None
        self._next_delivery = asyncio.get_running_loop().time() + len(held) / _MESSAGES_A_SECOND
        for destination, event in held.items():
            destination.events.put_nowait(event)


def join(chunk: gateway_pb2.Chunk, following: gateway_pb2.Chunk) -> None:
    text, offset = chunk.text + following.text, chunk.text_offset
    if following.reasoning:
        following.reasoning = chunk.reasoning + following.reasoning
    chunk.MergeFrom(following)
    chunk.text, chunk.text_offset = text, offset
