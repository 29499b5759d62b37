"""A worker's waiting batches, and which of them share its next step."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

# Two gateways that take turns would never be waiting at once. So a step is held back, by up to this
# share of the last one's time, for a stream that is about to return.
_LINGER_SHARE = 0.3


@dataclass(eq=False)
class Letter:
    """One ProposeRequest or VerifyRequest. A stream has at most one in the inbox."""

    stream: int
    request: Any
    # Set if it wants its step to itself, and word that the step begins.
    announce: Callable[[], Awaitable[None]] | None = None
    arrived: float = field(default_factory=time.perf_counter)
    reply: asyncio.Future[Any] = field(default_factory=asyncio.Future)

    @property
    def may_share(self) -> bool:
        return bool(self.request.items) and not self.announce


class Inbox:
    def __init__(self, fit_one_step: Callable[[Sequence[Any]], bool]) -> None:
        self._fit_one_step = fit_one_step
        self._letters: list[Letter] = []
        self._arrival = asyncio.Event()
        self._answered_at: dict[int, float] = {}  # For the streams that are away.
        self._away_seconds: dict[int, float] = {}  # For how long each was, last time.
        self._step_ended = self._linger_seconds = 0.0

    def put(self, letter: Letter) -> None:
        if letter.request.items and letter.stream in self._answered_at:
            self._away_seconds[letter.stream] = letter.arrived - self._answered_at.pop(
                letter.stream
            )
        self._letters.append(letter)
        self._arrival.set()

    def forget(self, stream: int) -> None:
        self._letters = [each for each in self._letters if each.stream != stream]
        self._answered_at.pop(stream, None)
        self._away_seconds.pop(stream, None)

    def note_step(self, letters: Sequence[Letter], seconds: float) -> None:
        if letters[0].request.items:
            self._step_ended, self._linger_seconds = time.perf_counter(), _LINGER_SHARE * seconds
            for letter in letters:
                if not letter.reply.cancelled():
                    self._answered_at[letter.stream] = self._step_ended

    async def take(self) -> list[Letter]:
        """The oldest batch, and those that fit in one step with it."""
        while True:
            self._arrival.clear()
            letters, patience = self._choose()
            if letters:
                self._letters = [each for each in self._letters if each not in letters]
                return letters
            with suppress(TimeoutError):
                async with asyncio.timeout(patience):
                    await self._arrival.wait()

    def _choose(self) -> tuple[list[Letter], float | None]:
        """The letters to run now, or else for how long to wait for another."""
        if not self._letters:
            return [], None
        first, *others = self._letters
        if not first.may_share:
            return [first], None
        together, is_full = [first], False
        for letter in filter(lambda each: each.may_share, others):
            if self._fit_one_step([each.request for each in (*together, letter)]):
                together.append(letter)
            else:
                is_full = True
        if is_full or not (patience := self._patience(first)):
            return together, None
        # Releases and lookups, which the awaited stream may have to get through first.
        return [each for each in others if not each.request.items][:1], patience

    def _patience(self, first: Letter) -> float:
        now = time.perf_counter()
        deadline = max(first.arrived, self._step_ended) + self._linger_seconds
        returns = (
            answered + self._away_seconds.get(stream, 0)
            for stream, answered in self._answered_at.items()
        )
        is_worth_it = any(now - self._linger_seconds < each < deadline for each in returns)
        return max(deadline - now, 0) if is_worth_it else 0
