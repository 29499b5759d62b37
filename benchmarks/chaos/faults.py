"""Draws faults from a seed, and injects them."""

import itertools
import os
import random
import signal
import time
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import click

from benchmarks.chaos.cluster import REPLICAS, ROLES, Node

PROCESS_FAULTS = ("kill", "freeze", "restart")
NETWORK_FAULTS = ("partition", "delay")
# Faults last both less and more than keepalive takes to notice them: 2 s, or 6 s for a client.
_LONGEST_SECONDS = {"target": 5, "draft": 5, "gateway": 9}
_OVERLAP_PROBABILITY = 0.15
_DELAY_MILLISECONDS = (5, 100)


class Fault(NamedTuple):
    kind: str
    role: str
    replica: int
    seconds: float
    delay_milliseconds: int

    def __str__(self) -> str:
        by = f" by {self.delay_milliseconds} ms" if self.kind == "delay" else ""
        return f"{self.kind} {self.role} {self.replica}{by} for {self.seconds:.1f} s"


def draw_episodes(rng: random.Random, count: int, kinds: Sequence[str]) -> list[list[Fault]]:
    """An episode's faults happen together, and may leave a role without any replica."""
    episodes: list[list[Fault]] = []
    for kind, role in itertools.islice(_shuffled_faults(rng, kinds), count):
        longest = _LONGEST_SECONDS[role] if kind in ("freeze", "partition") else 2
        replica, seconds = rng.randrange(REPLICAS), rng.uniform(0.3, longest)
        affected = [(each.role, each.replica) for each in episodes[-1]] if episodes else []
        if not affected or (role, replica) in affected or rng.random() > _OVERLAP_PROBABILITY:
            episodes.append([])
        episodes[-1].append(Fault(kind, role, replica, seconds, rng.randint(*_DELAY_MILLISECONDS)))
    return episodes


def inject(fault: Fault, nodes: Sequence[Node]) -> None:
    """Returns when the fault is over: the process runs again, or the link is restored."""
    node = [each for each in nodes if each.role == fault.role][fault.replica]
    service = node.service
    match fault.kind, node.host:
        case "kill", _:
            service.kill()
            time.sleep(fault.seconds)
            node.start_again()
        case "restart", _:
            service.process.terminate()
            service.process.join()
            if service.process.exitcode:
                raise click.ClickException(f"a {node.role} did not drain:\n{service.log}")
            time.sleep(fault.seconds)
            node.start_again()
        case "freeze", _:
            os.kill(service.pid, signal.SIGSTOP)
            time.sleep(fault.seconds)
            os.kill(service.pid, signal.SIGCONT)
        case kind, host:
            assert host
            cut = kind == "partition"
            with host.partitioned() if cut else host.delayed(fault.delay_milliseconds):
                time.sleep(fault.seconds)


def _shuffled_faults(rng: random.Random, kinds: Sequence[str]) -> Iterator[tuple[str, str]]:
    """Draws without replacement, so that even a short run has every fault in every role."""
    deck = list(itertools.product(kinds, ROLES))
    while True:
        yield from rng.sample(deck, len(deck))
