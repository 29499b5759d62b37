"""Summarizes requests that ran one at a time, by their group of prompts."""

import statistics
from collections.abc import Sequence
from dataclasses import dataclass

from draftwire_cli.bench.server import Measurement


@dataclass(frozen=True)
class Summary:
    requests: int
    tokens: int
    tokens_per_second: float | None  # It counts from each answer's first token.
    median_seconds_to_first_token: float
    tokens_per_round: float | None


def summarize(measurements: Sequence[Measurement]) -> Summary:
    watches = [each.stopwatch for each in measurements]
    tokens = sum(each.tokens for each in measurements)
    rounds = sum(each.speculation.rounds for each in measurements if each.speculation)
    seconds = sum(watch.decode_seconds for watch in watches)
    return Summary(
        requests=len(measurements),
        tokens=tokens,
        tokens_per_second=sum(w.decode_tokens for w in watches) / seconds if seconds else None,
        median_seconds_to_first_token=statistics.median(w.first_token_seconds for w in watches),
        tokens_per_round=tokens / rounds if rounds else None,
    )


def summarize_groups(measurements: Sequence[Measurement]) -> dict[str, Summary]:
    groups: dict[str, list[Measurement]] = {}
    for each in measurements:
        groups.setdefault(each.group, []).append(each)
    return {group: summarize(members) for group, members in groups.items()}
