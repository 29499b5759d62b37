"""The arithmetic that turns one run's measurements into its figures."""

import itertools
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from draftwire_cli.bench.server import Measurement
from draftwire_cli.bench.traffic import Outcome


@dataclass(frozen=True)
class Spread:
    median: float
    p99: float


@dataclass(frozen=True)
class RoundTime:
    """Means over the rounds after each answer's first token."""

    draft: float
    verify: float
    gateway_and_wire: float


@dataclass(frozen=True)
class Errors:
    count: int
    first_message: str


@dataclass(frozen=True)
class Figures:
    """Failed requests count in `requests`, `errors` and `seconds` only."""

    requests: int
    errors: dict[str, Errors]
    seconds: float
    output_tokens: int
    requests_per_second: float
    output_tokens_per_second: float
    time_to_first_token_ms: Spread | None
    time_per_output_token_ms: Spread | None
    cached_prompt_share: float | None
    tokens_per_round: float | None
    drafted_rounds: int
    acceptance_by_position: list[float]
    round_ms: RoundTime | None
    generator_cpu_share: float

    @property
    def failed(self) -> int:
        return sum(each.count for each in self.errors.values())


def percentile(values: Iterable[float], percent: float) -> float:
    """Interpolates between the two nearest ranks, as numpy and so vLLM's benchmark do."""
    ordered = sorted(values)
    below, fraction = divmod((len(ordered) - 1) * percent / 100, 1)
    low, high = ordered[int(below)], ordered[min(int(below) + 1, len(ordered) - 1)]
    return low + (high - low) * fraction


def acceptance_by_position(histograms: Iterable[Sequence[int]]) -> list[float]:
    """Returns the shares of drafted rounds that accepted at least 1, 2, ... tokens."""
    counts = [sum(column) for column in itertools.zip_longest(*histograms, fillvalue=0)]
    if not (rounds := sum(counts)):
        return []
    # A histogram is as long as a tree has nodes, which is far more than the tree is deep.
    deepest = max(accepted for accepted, count in enumerate(counts) if count)
    return [sum(counts[position:]) / rounds for position in range(1, max(deepest, 1) + 1)]


def figures_of(outcome: Outcome) -> Figures:
    done = outcome.measurements
    tokens = sum(each.tokens for each in done)
    counts = [each.speculation for each in done if each.speculation]
    rounds = sum(each.rounds for each in counts)
    kinds, first_messages = Counter(k for k, _ in outcome.failures), dict(outcome.failures[::-1])
    return Figures(
        requests=len(done) + len(outcome.failures),
        errors={kind: Errors(count, first_messages[kind]) for kind, count in kinds.most_common()},
        seconds=outcome.seconds,
        output_tokens=tokens,
        requests_per_second=len(done) / outcome.seconds,
        output_tokens_per_second=tokens / outcome.seconds,
        time_to_first_token_ms=_spread_ms([each.stopwatch.first_token_seconds for each in done]),
        time_per_output_token_ms=_spread_ms(
            [each.stopwatch.decode_seconds / (each.tokens - 1) for each in done if each.tokens > 1]
        ),
        cached_prompt_share=_cached_share(done),
        tokens_per_round=tokens / rounds if rounds else None,
        drafted_rounds=sum(sum(each.acceptance_histogram) for each in counts),
        acceptance_by_position=acceptance_by_position(each.acceptance_histogram for each in counts),
        round_ms=_round_ms(done),
        generator_cpu_share=outcome.cpu_seconds / outcome.seconds,
    )


def _spread_ms(seconds: Sequence[float]) -> Spread | None:
    return Spread(percentile(seconds, 50) * 1e3, percentile(seconds, 99) * 1e3) if seconds else None


def _cached_share(done: Sequence[Measurement]) -> float | None:
    prompt_tokens = sum(each.prompt_tokens for each in done)
    # Some servers leave the count out when it is zero.
    cached = [each.cached_tokens for each in done if each.cached_tokens is not None]
    return sum(cached) / prompt_tokens if cached and prompt_tokens else None


def _round_ms(done: Sequence[Measurement]) -> RoundTime | None:
    timed = [(each.stopwatch, each.speculation) for each in done if each.speculation]
    rounds = sum(counts.rounds - 1 for _, counts in timed)
    if rounds <= 0:
        return None
    whole = sum(watch.decode_seconds for watch, _ in timed)
    draft = sum(counts.draft_seconds for _, counts in timed)
    verify = sum(counts.verify_seconds for _, counts in timed)
    # If the first token is read late, `whole` can be less than its parts.
    rest = max(whole - draft - verify, 0)
    return RoundTime(*(seconds / rounds * 1e3 for seconds in (draft, verify, rest)))
