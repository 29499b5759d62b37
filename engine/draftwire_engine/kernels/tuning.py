"""Autotuning: times kernels with bitwise equal results, and caches the fastest on disk."""

import hashlib
import logging
import statistics
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TypeVar

from platformdirs import user_cache_path

logger = logging.getLogger(__name__)

Candidate = TypeVar("Candidate")

_TURNS = 7
# The first candidate is the default. Another must take under _MARGIN of its time, in _WINS turns.
_MARGIN, _WINS = 0.98, 6
# A median this far above the best time means other load, so the result is not kept.
_MAX_SPREAD = 1.25


def fastest(
    key: str, candidates: Sequence[Candidate], seconds: Callable[[Candidate], float]
) -> Candidate:
    """`key` names the device, the kernels and the job. `seconds` times one run.

    The candidates must give bitwise equal results, and each must have a stable, unique repr.
    """
    if len(candidates) == 1:
        return candidates[0]
    by_name = {repr(each): each for each in candidates}
    name = hashlib.sha256(f"{key} {list(by_name)}".encode()).hexdigest()[:32]
    path = user_cache_path("draftwire") / "tuning" / name
    if (cached := _read(path)) in by_name:
        return by_name[cached]

    # The runs are interleaved, so that a change in the machine's speed affects all alike.
    turns = [[seconds(each) for each in candidates] for _ in range(_TURNS)]
    ratios = [sorted(turn[index] / turn[0] for turn in turns) for index in range(len(candidates))]
    winners = [index for index, each in enumerate(ratios) if each[_WINS - 1] < _MARGIN]
    best = min(winners, key=lambda index: statistics.median(ratios[index]), default=0)
    times = [turn[best] for turn in turns]
    if statistics.median(times) <= _MAX_SPREAD * min(times):
        _write(path, repr(candidates[best]))
    return candidates[best]


def _read(path: Path) -> str:
    try:
        return path.read_text(errors="replace")
    except OSError:
        return ""


def _write(path: Path, choice: str) -> None:
    """A file that is cut short names no candidate, so the write need not be atomic."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(choice)
    except OSError as error:
        logger.debug("could not cache a kernel timing: %s", error)
