"""Carries one stream's responses from the model thread to the event loop."""

import asyncio
from collections import deque
from contextlib import suppress
from typing import Any, NamedTuple


class StepReply(NamedTuple):
    request: Any
    response: Any  # It may be the exception that its step raised.
    finished_ns: int = 0  # It is zero if no step has finished.
    is_last: bool = True


class Outbox:
    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._replies: deque[StepReply] = deque()
        self._ready = asyncio.Event()

    def put(self, reply: StepReply) -> None:
        self._replies.append(reply)
        if len(self._replies) == 1:  # Waking the loop costs a system call.
            with suppress(RuntimeError):  # A step can outlast the service, and so its loop.
                self._loop.call_soon_threadsafe(self._ready.set)

    async def take(self) -> list[StepReply]:
        while not self._replies:
            self._ready.clear()
            await self._ready.wait()
        return [self._replies.popleft() for _ in range(len(self._replies))]
