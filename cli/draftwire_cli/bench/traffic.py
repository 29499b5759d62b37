"""Sends a list of requests at one level of load."""

import asyncio
import itertools
import random
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from draftwire_cli.bench.server import Measurement, Options, RequestFailed, Server
from draftwire_cli.prompts import BenchPrompt
from draftwire_cli.timing import Stopwatch

Request = tuple[BenchPrompt, Options]


@dataclass(frozen=True)
class Level:
    concurrency: int | None  # At most this many requests are in flight.
    request_rate: float | None  # Without one, a request goes out as soon as it may.

    def __str__(self) -> str:
        rate = [f"{self.request_rate:g}/s"] if self.request_rate else []
        cap = [f"{self.concurrency} at once"] if self.concurrency else []
        return ", ".join(rate + cap) or "all at once"


@dataclass
class Outcome:
    measurements: list[Measurement] = field(default_factory=list)
    failures: list[tuple[str, str]] = field(default_factory=list)  # Each has a kind and a message.
    seconds: float = 0.0
    cpu_seconds: float = 0.0  # It counts the load generator's own time.


def arrivals(count: int, rate: float, seed: int) -> list[float]:
    """Returns the seconds from the first arrival to each, in a Poisson process."""
    rng = random.Random(seed)
    gaps = (rng.expovariate(rate) for _ in range(count - 1))
    return list(itertools.accumulate(gaps, initial=0.0))


async def send(
    server: Server,
    requests: Sequence[Request],
    level: Level,
    seed: int,
    on_done: Callable[[], None] = lambda: None,
) -> Outcome:
    outcome = Outcome()
    places = asyncio.Semaphore(level.concurrency or len(requests))
    offsets = arrivals(len(requests), level.request_rate, seed) if level.request_rate else None

    async def ask(request: Request, stopwatch: Stopwatch) -> None:
        try:
            outcome.measurements.append(await server.measure(*request, stopwatch))
        except RequestFailed as error:
            outcome.failures.append((error.kind, error.message))
        places.release()
        on_done()

    started, cpu_started = time.perf_counter(), time.thread_time()
    async with asyncio.TaskGroup() as tasks:
        for index, request in enumerate(requests):
            # The clock runs from when a request was due, so a late start cannot hide a wait.
            due = started + offsets[index] if offsets else None
            while due and (early := due - time.perf_counter()) > 0:
                await asyncio.sleep(early)
            await places.acquire()
            tasks.create_task(ask(request, Stopwatch(due)))
    outcome.seconds = time.perf_counter() - started
    outcome.cpu_seconds = time.thread_time() - cpu_started
    return outcome
