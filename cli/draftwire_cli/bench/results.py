"""A finished sweep, and the summaries that the terminal, JSON and HTML outputs share."""

from dataclasses import asdict, dataclass
from typing import Any

from draftwire_cli.bench.figures import Figures, Spread
from draftwire_cli.bench.server import Served
from draftwire_cli.bench.sweep import Plan, Run
from draftwire_cli.bench.traffic import Level

_BUSY_GENERATOR = 0.8

HEADINGS = (
    "requests",
    "errors",
    "req/s",
    "tok/s",
    "TTFT p50",
    "TTFT p99",
    "TPOT p50",
    "TPOT p99",
    "tok/ round",
    "cached",
)
KEY = "TTFT is time to first token and TPOT time per output token, in ms."


@dataclass(frozen=True)
class Results:
    protocol: str
    served: Served
    plan: Plan
    finished: list[Run]

    @property
    def runs(self) -> list[Run]:
        """Sorts the runs by level, with speculation on before off."""
        levels = self.plan.levels
        return sorted(self.finished, key=lambda run: (levels.index(run.level), not run.speculation))

    @property
    def settings(self) -> dict[str, Any]:
        cache = "warm" if self.plan.warm_cache else "cold"
        options = {**self.plan.options, "seed": self.plan.seed}
        return {"protocol": self.protocol, "prefix_cache": cache, **options}

    def name(self, run: Run) -> str:
        way = ", on" if run.speculation else ", off"
        return f"{run.level}{way if self.plan.compare else ''}"

    def figures(self, level: Level, speculation: bool) -> Figures | None:
        found = (
            run for run in self.finished if (run.level, run.speculation) == (level, speculation)
        )
        return next((run.figures for run in found), None)

    def speedup(self, level: Level) -> float | None:
        """Throughput with speculation, divided by that without. None if either had errors."""
        on, off = self.figures(level, True), self.figures(level, False)
        if not on or not off or on.failed or off.failed or not off.output_tokens:
            return None
        return on.output_tokens_per_second / off.output_tokens_per_second

    def warnings(self) -> list[str]:
        warnings = []
        if simulated := self.served.simulated_acceptance:
            warnings.append(f"acceptance simulated at {simulated:g} tokens a round")
        for run in self.runs:
            if (share := run.figures.generator_cpu_share) > _BUSY_GENERATOR:
                warnings.append(
                    f"{self.name(run)}: the load generator used {share:.0%} of its core, "
                    "so the server may be faster than this"
                )
            if not run.speculation and run.figures.acceptance_by_position:
                warnings.append(f"{self.name(run)}: the server speculated all the same")
        return warnings

    def as_json(self) -> dict[str, Any]:
        runs = [
            {**asdict(run.level), "speculation": run.speculation, **asdict(run.figures)}
            for run in self.runs
        ]
        return {**asdict(self.served), "settings": self.settings, "runs": runs}


def number(value: float | None) -> str:
    """Formats a number with about three significant digits, in few columns."""
    if value is None:
        return "-"
    return f"{value:.{0 if value >= 100 or not value else 1 if value >= 10 else 2}f}"


def cells(figures: Figures) -> list[str]:
    """Returns a cell for each of HEADINGS."""

    def both(spread: Spread | None) -> list[str]:
        return [number(spread.median), number(spread.p99)] if spread else ["-", "-"]

    cached = figures.cached_prompt_share
    return [
        str(figures.requests),
        str(figures.failed),
        number(figures.requests_per_second),
        number(figures.output_tokens_per_second),
        *both(figures.time_to_first_token_ms),
        *both(figures.time_per_output_token_ms),
        number(figures.tokens_per_round),
        "-" if cached is None else f"{cached:.0%}",
    ]
