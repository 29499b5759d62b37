"""Runs each level of load in turn, without one run warming the cache for the next."""

import itertools
import math
import random
import resource
import secrets
from collections.abc import AsyncIterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial

from rich.progress import Progress

from draftwire_cli.bench.figures import Figures, figures_of
from draftwire_cli.bench.scopes import Scopes
from draftwire_cli.bench.server import WARM_UP, Options, Server
from draftwire_cli.bench.traffic import Level, Request, send
from draftwire_cli.prompts import BenchPrompt

# By default a level lasts long enough for its start and its end not to dominate.
_REQUESTS_PER_STREAM = 4
_SECONDS_OF_ARRIVALS = 10
_PRIMING = Level(concurrency=8, request_rate=None)


@dataclass(frozen=True)
class Plan:
    levels: Sequence[Level]
    prompts: Sequence[BenchPrompt]
    num_prompts: int | None
    options: Options
    seed: int
    compare: bool
    warm_cache: bool

    def count(self, level: Level) -> int:
        if level.request_rate:
            enough = math.ceil(level.request_rate * _SECONDS_OF_ARRIVALS)
        else:
            enough = (level.concurrency or 0) * _REQUESTS_PER_STREAM
        return self.num_prompts or max(len(self.prompts), enough)

    def requests(self, level: Level, speculation: bool, scopes: Scopes) -> list[Request]:
        # Files are sorted by group, and a short run should still see all kinds.
        mixed = random.Random(0).sample(self.prompts, len(self.prompts))
        requests: list[Request] = []
        for index, prompt in zip(range(self.count(level)), itertools.cycle(mixed)):
            options = {**self.options, **scopes.options_for(prompt)}
            # A seed is sent only when it is needed, since it slows some servers' sampling.
            if self.compare or "seed" in options:
                options["seed"] = (self.seed + index) % 2**64
            if not speculation:
                options["num_speculative_tokens"] = 0
            requests.append((prompt if self.warm_cache else _never_seen(prompt), options))
        return requests


@dataclass(frozen=True)
class Run:
    level: Level
    speculation: bool  # The requests turn speculation off if this is False.
    figures: Figures


async def sweep(server: Server, plan: Plan, progress: Progress) -> AsyncIterator[Run]:
    _allow_many_connections()
    ways = [True, False] if plan.compare else [True]
    total = len(ways) * sum(map(plan.count, plan.levels))
    task = progress.add_task("Warming up", total=total)
    await send(server, [(WARM_UP, {"max_tokens": 8})], _PRIMING, plan.seed)
    scopes = Scopes()
    for level in plan.levels:
        for speculation in ways:
            name = f"{level}{'' if speculation else ', speculation off'}"
            progress.update(task, description=name)
            requests = plan.requests(level, speculation, scopes)
            if plan.warm_cache:
                priming = [
                    (prompt, {"max_tokens": 1, "cache_salt": options["cache_salt"]})
                    for prompt, options in requests
                ]
                await send(server, priming, _PRIMING, plan.seed)
            outcome = await send(
                server, requests, level, plan.seed, partial(progress.advance, task)
            )
            yield Run(level, speculation, figures_of(outcome))
        ways.reverse()  # A machine whose speed drifts then favours neither.


def _never_seen(prompt: BenchPrompt) -> BenchPrompt:
    # The tag is not seeded, since the server's prefix cache outlives this process.
    return replace(prompt, text=f"[{secrets.randbelow(10**9):09}] {prompt.text}")


def _allow_many_connections() -> None:
    """Each HTTP stream is an open file, and a shell may allow as few as 256."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = 65536 if hard == resource.RLIM_INFINITY else hard
    if 0 <= soft < wanted:
        with suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))
