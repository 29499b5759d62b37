"""The GPU benchmark's configurations, each on real service processes with dummy weights."""

import asyncio
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import click
import grpc

from benchmarks.gpu import load
from benchmarks.gpu.load import Rounds, Workload
from draftwire.errors import StartupError
from draftwire_cli.launch import services
from draftwire_cli.launch.child import Child, wait_until_ready
from draftwire_engine.checkpoint.opening import open_checkpoint
from draftwire_engine.kernels import select_ops
from draftwire_engine.kv_layouts.pages import pages_for
from draftwire_engine.models import read_family
from draftwire_engine.options import EngineOptions
from draftwire_engine.platform.device import claim_device

LOADS = (1, 8, 32)
SIMULATED_LENGTH = 3.51
MTP_LENGTH = 3
EAGLE_LENGTH = 3.5
TREE_NODES = 16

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
            # It is printed now, so that an interrupted run still shows its results.
            click.echo(f"{name} at {requests}: {middle}", err=True)
    return results


class Services:
    """Workers always have an exporter, and use it only for what a tracing gateway sends them."""

    def __init__(self, setup: Setup, tracing: dict[str, str], requests: int = max(LOADS)) -> None:
        self._requests = requests  # At most this many run at once.
        self._setup, self._tracing, self._greedy = setup, tracing, setup.workload
        self._length = setup.workload.prompt_tokens + setup.workload.answer_tokens
        self._draft_address: str | None = None

    @contextmanager
    def _with_draft(self, draft: Child) -> Iterator[ExitStack]:
        # They start one at a time, so that one's load does not disturb another's autotuning.
        with started(draft), ExitStack() as stack:
            self._draft_address = draft.address
            yield stack

    def exact_and_not(self) -> Results:
        with self._with_draft(self._worker(services.draft, self._setup.draft)):
            return self._exact_and_not()

    def plain(self) -> Rounds:
        """Measures one request, with no drafter."""
        with ExitStack() as stack:
            gateway = self._gateway(stack, self._target(stack), 0)
            return self._race({"plain": Contender(gateway, self._greedy, (1,))})["plain"][1]

    def plain_and_head(self, head: str, length: float) -> Results:
        """Measures one request with no drafter, and with a head or `mtp` at a simulated length."""
        folder = self._setup.target
        draft = self._worker(services.draft, folder, head, target_model=folder)
        with self._with_draft(draft) as stack:
            target = self._target(stack, simulate_acceptance=length)
            gateways = {
                "plain": self._gateway(stack, target, 0, drafts=False),
                "head": self._gateway(stack, target, None),
            }
            return self._race(
                {name: Contender(each, self._greedy, (1,)) for name, each in gateways.items()}
            )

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
            for name, nodes in (("plain", 0), ("tree", TREE_NODES - 1))
        }

    def simulated(self) -> Results:
        with self._with_draft(self._worker(services.draft, self._setup.draft)) as stack:
            target = self._target(stack, simulate_acceptance=SIMULATED_LENGTH)
            usual, short = (self._gateway(stack, target, nodes) for nodes in (None, 3))
            traced = self._gateway(stack, target, None, self._tracing)
            contenders = {
                "simulated": Contender(usual, self._greedy),
                "simulated, 3 nodes": Contender(short, self._greedy, (1,)),
                "simulated, traced": Contender(traced, self._greedy, (1,)),
            }
            return self._race(contenders)

    def _race(self, contenders: dict[str, Contender]) -> Results:
        wait_until_ready({each.gateway for each in contenders.values()})
        return take_turns(contenders, self._setup.turns)

    def _worker(
        self, command: click.Command, folder: str, argument: str | None = None, **values: Any
    ) -> Child:
        values |= {
            "port": 0,
            "device": self._setup.device,
            "load_format": "dummy",
            "max_model_len": self._length,
            "max_cudagraph_capture_size": TREE_NODES * self._requests,
            # The size is fixed, so that a worker short of memory fails instead of preempting.
            "kv_cache_memory_bytes": self._kv_bytes(folder),
        }
        return Child(command, argument or folder, values, self._tracing)

    def _kv_bytes(self, folder: str) -> int:
        """Sizes the cache for the largest load, with room for trees."""
        config = read_family(open_checkpoint(folder)).config
        options = EngineOptions(device=self._setup.device)
        ops = select_ops(options, claim_device(options), config.dtype)
        page_bytes = sum(layout.page_bytes(ops) for layout in config.page_layouts)
        return page_bytes * self._requests * (pages_for(self._length) + 3)

    def _target(self, stack: ExitStack, **values: Any) -> Child:
        target = self._worker(services.target, self._setup.target, **values)
        stack.enter_context(started(target))
        return target

    def _gateway(
        self,
        stack: ExitStack,
        target: Child,
        nodes: int | None,
        env: dict[str, str] | None = None,
        *,
        drafts: bool = True,
    ) -> Child:
        draft = self._draft_address if drafts else None
        addresses = {"target_addresses": target.address, "draft_addresses": draft}
        values = {**addresses, "port": 0, "grpc_port": 0, "num_speculative_tokens": nodes}
        gateway = Child(services.gateway, None, values, env)
        stack.callback(gateway.stop)
        return gateway
