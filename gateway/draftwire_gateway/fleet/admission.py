"""Holds new requests during a pause or a change of weights, and tracks those under way."""

import asyncio
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from draftwire_gateway.core.sequence import Sequence
from draftwire_gateway.errors import RequestError
from draftwire_gateway.request import ModelVersion


@dataclass(eq=False)
class Admitted:
    """A request that has its version of the model, which the targets must keep for it."""

    version: ModelVersion
    fail: Callable[[RequestError], None]
    sequences: list[Sequence] = field(default_factory=list)
    is_starting: bool = True  # It is True until every choice has its sequence, or it fails.

    @property
    def is_running(self) -> bool:
        """A client that is slow to read a finished answer holds nothing up."""
        return self.is_starting or not all(each.is_finished for each in self.sequences)


class Admission:
    def __init__(self, on_end: Callable[[], None]) -> None:
        """`on_end` is called when a request ends while new ones are held."""
        self._on_end = on_end
        self._admitted: set[Admitted] = set()
        self._open = asyncio.Event()
        self._open.set()
        self.held = 0  # This many requests wait to be admitted.

    @property
    def running(self) -> list[Admitted]:
        return [each for each in self._admitted if each.is_running]

    def hold(self, is_held: bool) -> None:
        (self._open.clear if is_held else self._open.set)()

    async def wait(self) -> None:
        """Requests that begin together also leave here together, in one turn of the event loop.
        So the prompts of one HTTP request get the same version."""
        self.held += 1
        try:
            while not self._open.is_set():
                await self._open.wait()
        finally:
            self.held -= 1

    @contextmanager
    def tracking(self, request: Admitted) -> Iterator[None]:
        self._admitted.add(request)
        try:
            yield
        finally:
            self._admitted.remove(request)
            if not self._open.is_set():
                self._on_end()
