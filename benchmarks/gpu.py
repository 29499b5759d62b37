"""The GPU benchmark: real service processes on dummy weights, beside transformers.

    python -m benchmarks.gpu

It needs no network and no model files. docs/gpu.md explains each figure.
"""

import asyncio
import json
import tempfile
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import asdict, astuple, dataclass, fields
from pathlib import Path
from typing import Any

import click
import grpc
import torch
from rich.console import Console
from rich.table import Column, Table
from transformers import AutoConfig

from benchmarks import baselines, load
from benchmarks.load import Rounds, Workload
from benchmarks.shapes import LLAMA_3_1_8B, LLAMA_3_2_1B, write_config
from draftwire.errors import StartupError
from draftwire_cli import flags, services
from draftwire_cli.child import Child, wait_until_ready
from draftwire_engine.device import claim_device
from draftwire_engine.options import EngineOptions

LOADS = (1, 8, 32)
SIMULATED_LENGTH = 3.51
_TREE_NODES = 16

Results = dict[str, dict[int, Rounds]]


@dataclass(frozen=True)
class Setup:
    target: str
    draft: str
    device: str
    workload: Workload


@contextmanager
def started(*children: Child) -> Iterator[tuple[Child, ...]]:
    try:
        wait_until_ready(children)
        yield children
    finally:
        for child in children:
            child.stop()


@contextmanager
def trace_sink() -> Iterator[dict[str, str]]:
    """Takes every export and drops it. Yields the environment that points a service at it."""
    service = "opentelemetry.proto.collector.trace.v1.TraceService"
    export: Any = grpc.unary_unary_rpc_method_handler(lambda request, context: b"")
    handler = grpc.method_handlers_generic_handler(service, {"Export": export})
    server = grpc.server(ThreadPoolExecutor(1), [handler])
    port = server.add_insecure_port("127.0.0.1:0")
    server.start()
    try:
        yield {"OTEL_EXPORTER_OTLP_ENDPOINT": f"http://127.0.0.1:{port}"}
    finally:
        server.stop(0)


def run_services(setup: Setup, tracing: dict[str, str]) -> Results:
    """Workers always have an exporter, and use it only for what a tracing gateway sends them."""
    results: Results = {}
    length = setup.workload.prompt_tokens + setup.workload.answer_tokens
    common = {"port": 0, "device": setup.device, "load_format": "dummy", "max_model_len": length}

    common["max_cudagraph_capture_size"] = _TREE_NODES * max(LOADS)

    def target_with(**values: Any) -> Child:
        values |= {**common, "gpu_memory_utilization": 0.7}
        return Child(services.target, setup.target, values, tracing)

    def run(
        name: str, target: Child, loads: tuple[int, ...], nodes: int | None, **env: str
    ) -> None:
        addresses = {"target_addresses": target.address, "draft_addresses": draft.address}
        values = {**addresses, "port": 0, "grpc_port": 0, "num_speculative_tokens": nodes}
        with started(Child(services.gateway, None, values, env)) as (gateway,):
            results[name] = {
                requests: asyncio.run(load.measure(gateway.address, setup.workload, requests))
                for requests in loads
            }
        # At once, so that a run which is cut short has still said what it found.
        for requests, rounds in results[name].items():
            click.echo(f"{name} at {requests}: {rounds}", err=True)

    draft = Child(services.draft, setup.draft, {**common, "gpu_memory_utilization": 0.2}, tracing)
    try:
        with started(target_with()) as (target,):
            wait_until_ready([draft])
            run("plain", target, LOADS, 0)
            run("tree", target, LOADS, _TREE_NODES - 1)
        with started(target_with(exact=False)) as (target,):
            run("plain, no-exact", target, LOADS, 0)
            run("tree, no-exact", target, LOADS, _TREE_NODES - 1)
        with started(target_with(simulate_acceptance=SIMULATED_LENGTH)) as (target,):
            run("simulated", target, LOADS, None)
            run("simulated, 3 nodes", target, (1,), 3)
            run("simulated, traced", target, (1,), None, **tracing)
    finally:
        draft.stop()
    return results


def headlines(results: Results, read_ms: float, theirs: dict[int, float]) -> dict[str, float]:
    plain, tree, simulated = (results[name][1] for name in ("plain", "tree", "simulated"))
    figures = {
        "reading the weights once, ms": read_ms,
        "plain step / reading the weights (goal: 1.35)": plain.median_round_ms / read_ms,
        f"{_TREE_NODES}-node verify / plain step (goal: 1.15)": tree.median_round_ms
        / plain.median_round_ms,
        "gateway and wire, ms a round (goal: 1)": simulated.gateway_and_wire_ms,
        "tracing adds, ms a round": results["simulated, traced"][1].median_round_ms
        - simulated.median_round_ms,
        f"tokens/s at a simulated {SIMULATED_LENGTH} (goal: 300)": simulated.tokens_per_second,
    }
    for requests in LOADS:
        for name in ("plain", "tree"):
            exact, fast = (
                results[each][requests].median_round_ms for each in (name, f"{name}, no-exact")
            )
            figures[f"exactness costs, % of a {name} round at {requests} (goal: 10)"] = (
                exact / fast - 1
            ) * 100
        figures[f"transformers, tokens/s at {requests}"] = theirs[requests]
    return figures


def show(results: Results, figures: dict[str, float]) -> None:
    headings = ["requests", *(field.name.replace("_", " ") for field in fields(Rounds))]
    table = Table("", *(Column(each, justify="right") for each in headings), box=None)
    for name, by_load in results.items():
        for requests, rounds in by_load.items():
            table.add_row(name, str(requests), *(f"{value:.2f}" for value in astuple(rounds)))
    Console(width=150).print(table)
    for label, value in figures.items():
        click.echo(f"{value:10.2f}  {label}")


@click.command()
@click.option("--device", default="cuda", show_default=True, **flags.DEVICE)
@click.option("--target", help="A folder with a config.json. Default: Llama-3.1-8B's shape.")
@click.option("--draft", help="A folder with a config.json. Default: Llama-3.2-1B's shape.")
@click.option("--prompt-tokens", type=flags.POSITIVE, default=256, show_default=True)
@click.option("--answer-tokens", type=click.IntRange(8), default=384, show_default=True)
@click.option("--json", "as_json", is_flag=True, help="Print JSON instead of tables.")
def main(
    device: str,
    target: str | None,
    draft: str | None,
    prompt_tokens: int,
    answer_tokens: int,
    as_json: bool,
) -> None:
    """Measure draftwire's rounds at 1, 8 and 32 requests."""
    with tempfile.TemporaryDirectory() as scratch, trace_sink() as tracing:
        target = target or write_config(LLAMA_3_1_8B, Path(scratch, "target"))
        draft = draft or write_config(LLAMA_3_2_1B, Path(scratch, "draft"))
        vocab_size = AutoConfig.from_pretrained(target).vocab_size
        workload = Workload(prompt_tokens, answer_tokens, vocab_size)
        try:
            ours = claim_device(EngineOptions(device=device))
            results = run_services(Setup(target, draft, device, workload), tracing)
        except StartupError as error:
            raise click.ClickException(str(error)) from error
        click.echo("measuring transformers", err=True)
        figures = headlines(results, *baselines.measure(target, ours, workload, LOADS))

    hardware = torch.cuda.get_device_name(ours) if ours.type == "cuda" else "CPU"
    if as_json:
        rounds = {
            name: {requests: asdict(each) for requests, each in by_load.items()}
            for name, by_load in results.items()
        }
        click.echo(
            json.dumps({"hardware": hardware, "rounds": rounds, "figures": figures}, indent=2)
        )
    else:
        click.echo(f"{hardware}, torch {torch.__version__}")
        show(results, figures)


if __name__ == "__main__":
    main()
