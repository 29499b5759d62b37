"""Hands events to the requests' streams, at a rate that leaves the event loop time for rounds.

Writing a message costs more than all else that the gateway does for a token. When there are more
tokens than it can write one by one, a stream's plain steps go out together.
"""

import asyncio
from typing import NamedTuple

from draftwire.v1 import gateway_pb2
from draftwire_gateway.errors import RequestError

# Unbounded, so that a slow reader holds up nobody. The context limits its length.
Events = asyncio.Queue[gateway_pb2.GenerateResponse | RequestError]

_MESSAGES_A_SECOND = 2500


class Outlet(NamedTuple):
    """Where one choice's events go."""

    events: Events
    choice: int


class Coalescer:
    def __init__(self) -> None:
        self._held: dict[Outlet, gateway_pb2.GenerateResponse] = {}
        self._timer: asyncio.TimerHandle | None = None
        self._next_delivery = 0.0

    def send(self, outlet: Outlet, event: gateway_pb2.GenerateResponse | RequestError) -> None:
        """At once, behind what was held."""
        if held := self._held.pop(outlet, None):
            outlet.events.put_nowait(held)
        outlet.events.put_nowait(event)

    def send_soon(self, outlet: Outlet, event: gateway_pb2.GenerateResponse) -> None:
        """For a chunk without drafted tokens, whose count a joined chunk could not keep."""
        if held := self._held.get(outlet):
            _join(held.chunk, event.chunk)
            return
        self._held[outlet] = event
        if self._timer is None:
            self._timer = asyncio.get_running_loop().call_at(self._next_delivery, self._deliver)

    def _deliver(self) -> None:
        held, self._held, self._timer = self._held, {}, None
        self._next_delivery = asyncio.get_running_loop().time() + len(held) / _MESSAGES_A_SECOND
        for outlet, event in held.items():
            outlet.events.put_nowait(event)


def _join(chunk: gateway_pb2.Chunk, following: gateway_pb2.Chunk) -> None:
    text, offset = chunk.text + following.text, chunk.text_offset
    if following.reasoning:
        following.reasoning = chunk.reasoning + following.reasoning
    chunk.MergeFrom(following)
    chunk.text, chunk.text_offset = text, offset
