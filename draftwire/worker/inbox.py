"""A worker's pending batches, and which of them share its next step."""

import threading
import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from draftwire.worker.modes import RequestModes

# Two gateways that alternate would never have batches pending at the same time. So a step is
# delayed, by up to this share of the last one's time, for a stream whose next batch is about due.
_LINGER_SHARE = 0.3


class PendingBatch:
    """One ProposeRequest or VerifyRequest. A stream has at most one in the inbox."""

    def __init__(
        self, stream: int, request: Any, reply: Callable[[Any], object], modes: RequestModes
    ) -> None:
        self.stream, self.request, self.reply = stream, request, reply
        self.arrived = time.perf_counter()
        self.announcement = modes.announcement(request)
        self.announced = threading.Event() if self.announcement else None
        self.has_steps = modes.has_steps(request)
        self.is_interrupted = False  # It is set when the stream's next request arrives.

    @property
    def may_share(self) -> bool:
        return bool(self.request.items) and not self.announced


class Work(NamedTuple):
    batches: list[PendingBatch]
    ended_streams: list[int]
    job: Callable[[], None] | None = None


class Inbox:
    """Any thread puts, and the model thread takes."""

    def __init__(self, fit_one_step: Callable[[Sequence[Any]], bool]) -> None:
        self._fit_one_step = fit_one_step
        self._changed = threading.Condition()
        self._batches: list[PendingBatch] = []
        self._ended_streams: list[int] = []
        self._jobs: list[Callable[[], None]] = []
        self._is_closed = False
        self._answered_at: dict[int, float] = {}  # A stream is here until it sends again.
        # Each stream last took this long from an answer to its next batch.
        self._turnaround: dict[int, float] = {}
        self._step_ended = self._linger_seconds = 0.0

    def put(self, batch: PendingBatch) -> None:
        with self._changed:
            if batch.request.items and batch.stream in self._answered_at:
                self._turnaround[batch.stream] = batch.arrived - self._answered_at.pop(batch.stream)
            self._batches.append(batch)
            self._changed.notify()

    def end_stream(self, stream: int) -> None:
        with self._changed:
            self._ended_streams.append(stream)
            self._changed.notify()

    def put_job(self, job: Callable[[], None]) -> None:
        """A job runs between two steps."""
        with self._changed:
            self._jobs.append(job)
            self._changed.notify()

    def close(self) -> None:
        with self._changed:
            self._is_closed = True
            self._changed.notify()

    def note_step(self, batches: Sequence[PendingBatch], seconds: float) -> None:
        if batches[0].request.items:
            with self._changed:
                self._step_ended = time.perf_counter()
                self._linger_seconds = _LINGER_SHARE * seconds
                for batch in batches:
                    self._answered_at[batch.stream] = self._step_ended

    def take(self) -> Work | None:
        """Waits for the oldest batch and those that share its step. Returns None once closed."""
        with self._changed:
            while not self._is_closed:
                if self._ended_streams:
                    return Work([], self._forget_ended_streams())
                if self._jobs:
                    return Work([], [], self._jobs.pop(0))
                batches, timeout = self._choose()
                if batches:
                    self._batches = [each for each in self._batches if each not in batches]
                    return Work(batches, [])
                self._changed.wait(timeout)
            return None

    def _forget_ended_streams(self) -> list[int]:
        ended, self._ended_streams = self._ended_streams, []
        self._batches = [each for each in self._batches if each.stream not in ended]
        for stream in ended:
            self._answered_at.pop(stream, None)
            self._turnaround.pop(stream, None)
        return ended

    def _choose(self) -> tuple[list[PendingBatch], float | None]:
        """Returns the batches to run now, or else how long to wait for another."""
        if not self._batches:
            return [], None
        first, *others = self._batches
        if not first.may_share:
            return [first], None
        together, is_full = [first], False
        for batch in filter(lambda each: each.may_share, others):
            if self._fit_one_step([each.request for each in (*together, batch)]):
                together.append(batch)
            else:
                is_full = True
        if is_full or not (linger := self._linger(first)):
            return together, None
        # The awaited stream may have a request without items to get through first.
        return [each for each in others if not each.request.items][:1], linger

    def _linger(self, first: PendingBatch) -> float:
        if not self._answered_at:
            return 0
        now = time.perf_counter()
        deadline = max(first.arrived, self._step_ended) + self._linger_seconds
        due = (at + self._turnaround.get(stream, 0) for stream, at in self._answered_at.items())
        is_due_soon = any(now - self._linger_seconds < each < deadline for each in due)
        return max(deadline - now, 0) if is_due_soon else 0
