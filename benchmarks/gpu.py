"""The GPU benchmark: real service processes on dummy weights, beside transformers.

    python -m benchmarks.gpu

It needs no network and no model files. docs/gpu.md explains each figure.
"""

import asyncio
import json
import tempfile
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import click
import grpc
import torch
from rich.console import Console
from rich.table import Column, Table
from transformers import AutoConfig

from benchmarks import baselines, gpu_matmul, load
from benchmarks.load import Rounds, Workload
from benchmarks.shapes import LLAMA_3_1_8B, LLAMA_3_2_1B, write_config
from draftwire.errors import StartupError
from draftwire_cli import flags, services
from draftwire_cli.child import Child, wait_until_ready
from draftwire_engine.checkpoint import Checkpoint
from draftwire_engine.device import claim_device
from draftwire_engine.models import read_family
from draftwire_engine.options import EngineOptions
from draftwire_engine.pages import PAGE_TOKENS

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
    turns: int


class Contender(NamedTuple):
    gateway: Child
    workload: Workload
    loads: tuple[int, ...] = LOADS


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


def take_turns(contenders: dict[str, Contender], turns: int) -> Results:
    """Interleaves the contenders, so that clock drift affects all alike. Keeps each median."""
    results: Results = {name: {} for name in contenders}
    for requests in LOADS:
        taken: dict[str, list[Rounds]] = {
            name: [] for name, each in contenders.items() if requests in each.loads
        }
        for _ in range(turns):
            for name, rounds in taken.items():
                gateway, workload, _loads = contenders[name]
                rounds.append(asyncio.run(load.measure(gateway.address, workload, requests)))
        for name, rounds in taken.items():
            middle = sorted(rounds, key=lambda each: each.median_round_ms)[turns // 2]
            results[name][requests] = middle
            # Printed now, so that an interrupted run still shows its results.
            click.echo(f"{name} at {requests}: {middle}", err=True)
    return results


def _kv_bytes(folder: str, length: int) -> int:
    """For the largest load, with room for trees and for the CPU kernels' padding."""
    shapes = read_family(Checkpoint(folder)).config.kv_shapes
    token_bytes = sum(2 * heads * max(dim, 32) * torch.float16.itemsize for heads, dim in shapes)
    return token_bytes * max(LOADS) * (length + 3 * PAGE_TOKENS)


class Services:
    """Workers always have an exporter, and use it only for what a tracing gateway sends them."""

    def __init__(self, setup: Setup, tracing: dict[str, str]) -> None:
        self._setup, self._tracing, self._greedy = setup, tracing, setup.workload
        self._length = setup.workload.prompt_tokens + setup.workload.answer_tokens
        self._draft_address = ""

    def run(self) -> Results:
        # One at a time, so that one's load does not disturb another's autotuning.
        with started(self._worker(services.draft, self._setup.draft)) as (draft,):
            self._draft_address = draft.address
            return self._exact_and_not() | self._simulated()

    def _exact_and_not(self) -> Results:
        with ExitStack() as stack:
            exact = self._target(stack)
            try:
                inexact = self._target(stack, exact=False)
            except StartupError as error:
                click.echo(f"--no-exact will run afterwards, alone: {error}", err=True)
                inexact = None
            contenders = self._fixed(stack, exact)
            # Random models share no greedy tokens, but the same noise makes many samples agree.
            sampled = replace(self._greedy, temperature=1)
            contenders["default policy"] = Contender(self._gateway(stack, exact, None), sampled)
            nucleus = replace(sampled, top_p=0.9)
            contenders["plain, top-p"] = Contender(contenders["plain"].gateway, nucleus, (1,))
            if inexact:
                return self._race(contenders | self._fixed(stack, inexact, ", no-exact"))
            results = self._race(contenders)
        with ExitStack() as stack:
            inexact = self._target(stack, exact=False)
            return results | self._race(self._fixed(stack, inexact, ", no-exact"))

    def _fixed(self, stack: ExitStack, target: Child, suffix: str = "") -> dict[str, Contender]:
        return {
            name + suffix: Contender(self._gateway(stack, target, nodes), self._greedy)
            for name, nodes in (("plain", 0), ("tree", _TREE_NODES - 1))
        }

    def _simulated(self) -> Results:
        with ExitStack() as stack:
            target = self._target(stack, simulate_acceptance=SIMULATED_LENGTH)
            usual, short = (self._gateway(stack, target, nodes) for nodes in (None, 3))
            traced = self._gateway(stack, target, None, **self._tracing)
            contenders = {
                "simulated": Contender(usual, self._greedy),
                "simulated, 3 nodes": Contender(short, self._greedy, (1,)),
                "simulated, traced": Contender(traced, self._greedy, (1,)),
            }
            return self._race(contenders)

    def _race(self, contenders: dict[str, Contender]) -> Results:
        wait_until_ready({each.gateway for each in contenders.values()})
        return take_turns(contenders, self._setup.turns)

    def _worker(self, command: click.Command, folder: str, **values: Any) -> Child:
        values |= {
            "port": 0,
            "device": self._setup.device,
            "load_format": "dummy",
            "max_model_len": self._length,
            "max_cudagraph_capture_size": _TREE_NODES * max(LOADS),
            # Fixed, so that a worker short of memory fails instead of preempting.
            "kv_cache_memory_bytes": _kv_bytes(folder, self._length),
        }
        return Child(command, folder, values, self._tracing)

    def _target(self, stack: ExitStack, **values: Any) -> Child:
        target = self._worker(services.target, self._setup.target, **values)
        stack.enter_context(started(target))
        return target

    def _gateway(self, stack: ExitStack, target: Child, nodes: int | None, **env: str) -> Child:
        addresses = {"target_addresses": target.address, "draft_addresses": self._draft_address}
        values = {**addresses, "port": 0, "grpc_port": 0, "num_speculative_tokens": nodes}
        gateway = Child(services.gateway, None, values, env)
        stack.callback(gateway.stop)
        return gateway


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
        "top-p adds, ms a step": results["plain, top-p"][1].median_round_ms - plain.median_round_ms,
        f"tokens/s at a simulated {SIMULATED_LENGTH} (goal: 300)": simulated.tokens_per_second,
    }
    for requests in LOADS:
        for name in ("plain", "tree"):
            exact, fast = (
                results[each][requests].median_round_ms for each in (name, f"{name}, no-exact")
            )
            figures[f"exact / --no-exact, a {name} round at {requests} (goal: 1.10)"] = exact / fast
        adaptive, fixed = (results[each][requests] for each in ("default policy", "plain"))
        figures[f"default policy / plain, in tokens/s at {requests}"] = (
            adaptive.tokens_per_second / fixed.tokens_per_second
        )
        figures[f"transformers, tokens/s at {requests}"] = theirs[requests]
    return figures


def show(rows: Sequence[dict[str, Any]]) -> None:
    headings = [name.replace("_", " ") for name in rows[0]]
    figures = (Column(each, justify="right") for each in headings[1:])
    table = Table(Column(headings[0], no_wrap=True), *figures, box=None)
    for row in rows:
        table.add_row(*(f"{x:.2f}" if isinstance(x, float) else str(x) for x in row.values()))
    Console(width=170).print(table)


def time_matmuls(setup: Setup, device: torch.device) -> list[dict[str, Any]]:
    rows = [
        {"model": model, **asdict(each)}
        for model, folder in (("target", setup.target), ("draft", setup.draft))
        for each in gpu_matmul.measure(folder, device)
    ]
    torch.cuda.empty_cache()  # The workers need the memory.
    return rows


@click.command()
@click.option("--device", default="cuda", show_default=True, **flags.DEVICE)
@click.option("--target", help="A folder with a config.json. Default: Llama-3.1-8B's shape.")
@click.option("--draft", help="A folder with a config.json. Default: Llama-3.2-1B's shape.")
@click.option("--prompt-tokens", type=flags.POSITIVE, default=256, show_default=True)
@click.option("--answer-tokens", type=click.IntRange(8), default=384, show_default=True)
@click.option(
    "--turns", type=flags.POSITIVE, default=3, show_default=True, help="For each contender."
)
@click.option("--matmuls-only", is_flag=True, help="Time the matmuls, and start no service.")
@click.option("--json", "as_json", is_flag=True, help="Print JSON instead of tables.")
def main(
    device: str,
    target: str | None,
    draft: str | None,
    prompt_tokens: int,
    answer_tokens: int,
    turns: int,
    matmuls_only: bool,
    as_json: bool,
) -> None:
    """Measure draftwire's matmuls, and its rounds at 1, 8 and 32 requests."""
    results: Results = {}
    figures: dict[str, float] = {}
    with tempfile.TemporaryDirectory() as scratch, trace_sink() as tracing:
        target = target or write_config(LLAMA_3_1_8B, Path(scratch, "target"))
        draft = draft or write_config(LLAMA_3_2_1B, Path(scratch, "draft"))
        vocab_size = AutoConfig.from_pretrained(target).vocab_size
        workload = Workload(prompt_tokens, answer_tokens, vocab_size)
        setup = Setup(target, draft, device, workload, turns)
        try:
            ours = claim_device(EngineOptions(device=device))
            hardware = torch.cuda.get_device_name(ours) if ours.type == "cuda" else "CPU"
            matmuls = time_matmuls(setup, ours)
            if not as_json:
                click.echo(f"{hardware}, torch {torch.__version__}")
                show(matmuls)
            if not matmuls_only:
                results = Services(setup, tracing).run()
                click.echo("measuring transformers", err=True)
                figures = headlines(results, *baselines.measure(target, ours, workload, LOADS))
        except StartupError as error:
            raise click.ClickException(str(error)) from error

    rounds = {
        name: {requests: asdict(each) for requests, each in by_load.items()}
        for name, by_load in results.items()
    }
    if as_json:
        report = {"hardware": hardware, "matmuls": matmuls, "rounds": rounds, "figures": figures}
        click.echo(json.dumps(report, indent=2))
    elif results:
        show(
            [
                {"": name, "requests": requests, **each}
                for name, by_load in rounds.items()
                for requests, each in by_load.items()
            ]
        )
        for label, value in figures.items():
            click.echo(f"{value:10.2f}  {label}")


if __name__ == "__main__":
    main()
