"""Simulated machines: what their passes take, and how other load slows them."""

import math
from collections.abc import Callable
from dataclasses import dataclass

from draftwire.v1.common_pb2 import GraphShape

_BUCKETS = (2, 4, 8, 16, 32, 48, *range(64, 257, 32))


@dataclass(frozen=True)
class Machine:
    """All times are in seconds."""

    target: Callable[[int], float]  # This and `draft` give a pass's time by its rows.
    draft: Callable[[int], float]
    max_rows: int = 144
    graphs: tuple[GraphShape, ...] = ()
    rpc: float = 0.001  # This and the next are the gateway's and the wire's time.
    per_tree: float = 0.0001


def _h100(rows: int) -> float:
    padded = next((each for each in (1, *_BUCKETS) if each >= rows), rows)
    return math.hypot(0.0058, padded * 25e-6) + padded * 3e-6


MACHINES = {
    "Zen 5": Machine(
        lambda rows: max(0.082 + rows * 0.001, 0.025 + rows * 0.005),
        lambda rows: 0.0045 + rows * 0.0004,
    ),
    "H100": Machine(
        _h100,
        lambda rows: 0.0011 + rows * 4e-6,
        max_rows=2048,
        graphs=tuple(GraphShape(rows=n, sequences=min(n, 64), captured=True) for n in _BUCKETS),
    ),
    "steps of 6": Machine(
        lambda rows: 0.02 + 0.09 * math.ceil(rows / 6), lambda rows: 0.006 + rows * 0.0008
    ),
    "steps of 11": Machine(
        lambda rows: 0.1 * math.ceil(rows / 11), lambda rows: 0.006 + rows * 0.0005
    ),
    # Each token wakes 8 of 128 experts, and a pass reads those that any of its rows woke.
    "experts": Machine(
        lambda rows: 0.012 + 0.3 * (1 - (1 - 8 / 128) ** rows) + rows * 0.001,
        lambda rows: 0.002 + rows * 0.0002,
    ),
    "slow gateway": Machine(
        lambda rows: 0.004 + rows * 2e-5, lambda rows: 0.0005, rpc=0.002, per_tree=0.001
    ),
}

# It maps the share of the run that is done to the target's slowdown and the drafter's.
Slowdown = Callable[[float], tuple[float, float]]


def spell(start: float, end: float, target: float, draft: float) -> Slowdown:
    return lambda progress: (target, draft) if start <= progress < end else (1, 1)


SPELLS = {
    "quiet": spell(0, 0, 1, 1),
    "busy at first": spell(0, 0.15, 2, 17),
    "busy later": spell(0.3, 0.5, 2, 2.5),
}
