"""`draftwire doctor`: checks and times a model on this machine."""

import multiprocessing
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import click
import grpc

from draftwire import Client, DraftwireError, Stream
from draftwire.client.options import Options, Prompt
from draftwire_cli.flags import common as flags
from draftwire_cli.flags.command import VllmCommand
from draftwire_cli.launch.adapters import with_base
from draftwire_cli.launch.cluster import Cluster, choose_drafter, divide_flags
from draftwire_cli.launch.lifecycle import configure_logging
from draftwire_cli.prompts import DEFAULT_PROMPTS, read_prompts
from draftwire_cli.timing import Stopwatch
from draftwire_engine.options import EngineOptions
from draftwire_gateway.fallback import describe_fallbacks

if TYPE_CHECKING:
    from draftwire_target.checks.invariance import InvarianceResult
    from draftwire_target.startup.report import Report

# Without speculation an answer is not remembered, so the second one cannot be drafted from it.
_PLAIN: Options = {"temperature": 0, "max_tokens": 16, "num_speculative_tokens": 0}
_SPECULATIVE: Options = {"temperature": 0, "max_tokens": 64}


@click.command(cls=VllmCommand)
@click.argument("model")
@flags.cluster_flags
def doctor(**values: Any) -> None:
    """Check and time MODEL on this machine, and measure what speculation gains."""
    values = choose_drafter(with_base(values))
    target_values, _ = divide_flags(values)
    # A separate process gives all its memory back before the services start.
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        try:
            lines = process.submit(_examine, target_values).result()
        except BrokenProcessPool as error:
            raise click.ClickException("the process that loads the model died") from error
    click.echo("\n".join(lines))
    if values["draft"] != flags.NO_DRAFT:
        with Cluster(values) as cluster, Client(cluster.address, resume_timeout=0) as client:
            click.echo("\n".join(_measure_speed_up(client)))


def _examine(values: dict[str, Any]) -> list[str]:
    from draftwire_target.startup.loading import TargetOptions
    from draftwire_target.startup.report import measure_target

    configure_logging("doctor", "info")
    engine = flags.options_from(EngineOptions, values)
    options = flags.options_from(TargetOptions, values | {"engine": engine})
    return _describe(measure_target(options))


def _describe(report: "Report") -> list[str]:
    floor, checked = report.read_seconds, report.checked_ops
    return [
        f"Device:       {report.device}",
        f"Kernels:      {report.kernels}, numerics id {report.numerics_id}",
        f"Tuning:       {report.tuning or 'nothing was timed'}",
        f"Exact:        {_describe_invariance(report.invariance)}",
        *([f"Correct:      yes, {checked} ops and shapes agree with torch"] if checked else []),
        f"Memory floor: {floor * 1e3:.3g} ms to read {report.weight_bytes / 1e9:.3g} GB of "
        f"weights, at {report.weight_bytes / floor / 1e9:.0f} GB/s",
        "\n  rows   pass, ms   / floor",
        *(
            f"{rows:6} {seconds * 1e3:10.1f} {seconds / floor:9.2f}"
            for rows, seconds in report.pass_seconds.items()
        ),
    ]


def _describe_invariance(invariance: "InvarianceResult | None") -> str:
    if invariance is None:
        return "no, these kernels are not batch-invariant here"
    if invariance.failures:
        return f"NO, a row's bits differ in {', '.join(invariance.failures)}"
    graphs = f" and {invariance.graphs} graphs" if invariance.graphs else ""
    return (
        f"yes, a row has the same bits in every tile, in {invariance.passes} kinds of pass{graphs}"
    )


@dataclass
class _Totals:
    """Sums over several answers, without each one's first token."""

    tokens: int = 0
    rounds: int = 0
    seconds: float = 0.0
    fallbacks: Counter[str] = field(default_factory=Counter)

    def add(self, stream: Stream) -> None:
        stopwatch = Stopwatch()
        for chunk in stream:
            stopwatch.count(len(chunk.token_ids))
        self.tokens += stopwatch.decode_tokens
        self.seconds += stopwatch.decode_seconds
        self.rounds += max(stream.finish.speculation.rounds - 1, 0)
        self.fallbacks.update(dict(stream.finish.speculation.fallback_rounds))


def _measure_speed_up(client: Client) -> list[str]:
    """Answers one prompt of each group plainly and then with speculation, greedily."""
    info, plain, ours = client.info(), _Totals(), _Totals()
    for each in read_prompts(DEFAULT_PROMPTS, per_group=1):
        prompt: Prompt = each.messages if info.has_chat_template else each.text
        try:
            plain.add(client.generate(prompt, **_PLAIN))
            ours.add(client.generate(prompt, **_SPECULATIVE))
        except DraftwireError as error:
            if error.code != grpc.StatusCode.INVALID_ARGUMENT:
                raise
            click.echo(f"Left out the {each.group} prompt: {error}", err=True)
    if not (plain.tokens and ours.tokens):
        return ["\nSpeed-up:     unknown, since no answer was long enough to time"]
    before, after = plain.tokens / plain.seconds, ours.tokens / ours.seconds
    fallbacks = f"; {describe_fallbacks(ours.fallbacks, ours.rounds)}" if ours.fallbacks else ""
    return [
        "",
        f"Drafter:      {info.drafter}, {ours.tokens / ours.rounds:.2f} tokens a round{fallbacks}",
        f"Speed-up:     {after / before:.2f}x for one request: {after:.1f} tokens/s, "
        f"against {before:.1f} plain",
    ]
