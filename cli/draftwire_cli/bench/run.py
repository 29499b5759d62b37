"""Chooses between timing one request at a time and a sweep, and prints the results."""

import asyncio
import json
import secrets
from collections.abc import Sequence
from contextlib import AbstractAsyncContextManager
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import click

from draftwire_cli.bench import over_grpc, over_http, terminal
from draftwire_cli.bench.flags import access_from, check_writable, levels_from
from draftwire_cli.bench.groups import summarize, summarize_groups
from draftwire_cli.bench.report import render
from draftwire_cli.bench.results import Results
from draftwire_cli.bench.scopes import Scopes
from draftwire_cli.bench.server import Access, Options, RequestFailed, Server, is_http
from draftwire_cli.bench.sweep import Plan, sweep
from draftwire_cli.flags import common as flags
from draftwire_cli.prompts import BenchPrompt, read_prompts
from draftwire_cli.timing import Stopwatch


@dataclass(frozen=True)
class _Settings:
    access: Access
    prompts: Path
    per_group: int | None
    concurrency: list[int] | None
    max_concurrency: list[int] | None
    request_rate: list[float] | None
    num_prompts: int | None
    compare: bool | None
    prefix_cache: str | None
    report: Path | None
    json: bool

    @property
    def is_load_test(self) -> bool:
        load = self.concurrency or self.max_concurrency or self.request_rate or self.num_prompts
        return bool(load or self.prefix_cache or self.report) or self.compare is not None


def connect(access: Access) -> AbstractAsyncContextManager[Server]:
    return over_http.connect(access) if is_http(access.address) else over_grpc.connect(access)


def run_bench(values: dict[str, Any]) -> None:
    settings = flags.options_from(_Settings, values | {"access": access_from(values)})
    # Other servers may refuse a field that they do not know, so only what was asked for is sent.
    options = {name: values[name] for name in flags.REQUEST_OPTIONS if values[name] is not None}
    if values["ignore_eos"]:
        options["ignore_eos"] = True
    prompts = read_prompts(settings.prompts, settings.per_group)
    if settings.is_load_test:
        asyncio.run(_load_test(settings, _plan(settings, prompts, options)))
    else:
        asyncio.run(_one_at_a_time(settings, prompts, options))


async def _one_at_a_time(
    settings: _Settings, prompts: Sequence[BenchPrompt], options: Options
) -> None:
    measurements, scopes = [], Scopes()
    async with connect(settings.access) as server:
        with terminal.progress_bar() as progress:
            for prompt in progress.track(prompts, description="Running"):
                scoped = {**options, **scopes.options_for(prompt)}
                try:
                    measurements.append(await server.measure(prompt, scoped, Stopwatch()))
                except RequestFailed as error:
                    where = f"{settings.prompts}, line {prompt.line}"
                    raise click.ClickException(f"{where}: {error}") from error

    groups, overall = summarize_groups(measurements), summarize(measurements)
    if settings.json:
        by_group = {group: asdict(summary) for group, summary in groups.items()}
        figures = {**asdict(server.served), "overall": asdict(overall), "groups": by_group}
        click.echo(json.dumps(figures, indent=2))
    else:
        terminal.print_groups(server.served, [*groups.items(), ("overall", overall)])


def _plan(settings: _Settings, prompts: Sequence[BenchPrompt], options: Options) -> Plan:
    if settings.concurrency and settings.max_concurrency:
        raise click.UsageError("--max-concurrency is another name for --concurrency; give one")
    concurrency = settings.concurrency or settings.max_concurrency
    levels = levels_from(concurrency, settings.request_rate, settings.num_prompts)
    if settings.report:
        check_writable(settings.report, settings.prompts)
    return Plan(
        levels,
        prompts,
        settings.num_prompts,
        options,
        seed=options.get("seed", secrets.randbits(30)),
        compare=bool(settings.report) if settings.compare is None else settings.compare,
        warm_cache=settings.prefix_cache == "warm",
    )


async def _load_test(settings: _Settings, plan: Plan) -> None:
    async with connect(settings.access) as server:
        if plan.compare and not server.can_switch_speculation:
            need = "needs a draftwire gateway that answers and has a drafter"
            if settings.compare:
                raise click.ClickException(f"--compare {need}")
            click.echo(f"Not comparing speculation on and off: that {need}.", err=True)
            plan = replace(plan, compare=False)
        results = Results(
            "HTTP" if is_http(settings.access.address) else "gRPC", server.served, plan, []
        )
        try:
            with terminal.progress_bar() as progress:
                async for run in sweep(server, plan, progress):
                    results.finished.append(run)
        finally:
            if results.finished:  # A run that Ctrl-C cut short is reported too.
                _publish(settings, results)
    if failed := sum(run.figures.failed for run in results.finished):
        sent = sum(run.figures.requests for run in results.finished)
        raise click.ClickException(f"{failed} of {sent} requests failed")


def _publish(settings: _Settings, results: Results) -> None:
    if settings.json:
        click.echo(json.dumps(results.as_json(), indent=2))
    else:
        terminal.print_sweep(results)
    for warning in results.warnings():
        click.echo(f"Warning: {warning}", err=True)
    if settings.report:
        try:
            settings.report.write_text(render(results), encoding="utf-8")
        except OSError as error:
            cause = f"--report cannot write {settings.report}: {error.strerror}"
            raise click.ClickException(cause) from error
        click.echo(f"Wrote {settings.report}", err=True)
