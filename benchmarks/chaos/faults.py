"""Draws faults from a seed, and inflicts them."""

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
# Both shorter and longer than it takes to notice a silent peer, which for a client is 6 s.
_LONGEST_SECONDS = {"target": 5, "draft": 5, "gateway": 9}
_PILE_UP_CHANCE = 0.15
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
    """An episode's faults strike at once, and may leave a role without any replica."""
    episodes: list[list[Fault]] = []
    for kind, role in itertools.islice(_shuffled_decks(rng, kinds), count):
        longest = _LONGEST_SECONDS[role] if kind in ("freeze", "partition") else 2
        replica, seconds = rng.randrange(REPLICAS), rng.uniform(0.3, longest)
        struck = [(each.role, each.replica) for each in episodes[-1]] if episodes else []
        if not struck or (role, replica) in struck or rng.random() > _PILE_UP_CHANCE:
            episodes.append([])
        episodes[-1].append(Fault(kind, role, replica, seconds, rng.randint(*_DELAY_MILLISECONDS)))
    return episodes


def inflict(fault: Fault, nodes: Sequence[Node]) -> None:
    """Returns once its cause is gone."""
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


def _shuffled_decks(rng: random.Random, kinds: Sequence[str]) -> Iterator[tuple[str, str]]:
    """So that even a short run has every kind of fault in every role."""
    deck = list(itertools.product(kinds, ROLES))
    while True:
        yield from rng.sample(deck, len(deck))
