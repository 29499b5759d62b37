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
_MIN_TURNS = 3  # Fewer could not show whether other load disturbed them.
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

    best, times = _race(candidates, seconds)
    if statistics.median(times) <= _MAX_SPREAD * min(times):
        _write(path, repr(best))
    return best


def _race(
    candidates: Sequence[Candidate], seconds: Callable[[Candidate], float]
) -> tuple[Candidate, list[float]]:
    """Returns the winner and its times. One that can no longer win is not timed again."""
    defaults: list[float] = []
    rivals: dict[int, list[float]] = {index: [] for index in range(1, len(candidates))}

    def ratios(index: int) -> list[float]:
        return [time / default for time, default in zip(rivals[index], defaults, strict=True)]

    # The runs are interleaved, so that a change in the machine's speed affects all alike.
    while len(defaults) < (_TURNS if rivals else _MIN_TURNS):
        defaults.append(seconds(candidates[0]))
        for index in list(rivals):
            rivals[index].append(seconds(candidates[index]))
            if sum(each >= _MARGIN for each in ratios(index)) > _TURNS - _WINS:
                del rivals[index]
    best = min(rivals, key=lambda index: statistics.median(ratios(index)), default=0)
    return candidates[best], rivals.get(best, defaults)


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
