"""Two replicas of each service, each a process that can be started again at its address."""

import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import click

from benchmarks.chaos.network import Host
from benchmarks.support.forked import Forked
from benchmarks.support.paced import pace
from benchmarks.support.scrape import scrape, total
from draftwire import Client, DraftwireError

ROLES = ("target", "draft", "gateway")
REPLICAS = 2
_PASS_SECONDS = {"target": 0.02, "draft": 0.003}
_TIMEOUT_SECONDS = 60
_GAUGES: Sequence[tuple[str, dict[str, str]]] = (
    ("vllm:num_requests_running", {}),
    ("vllm:num_requests_waiting", {}),
    ("vllm:kv_cache_usage_perc", {}),
    ("draftwire_held_conversations", {}),
    ("draftwire_worker_sequences", {}),
    ("draftwire_kv_pages", {"state": "used"}),
)


class Node:
    def __init__(self, role: str, arguments: list[str], host: Host | None, folder: Path) -> None:
        self.role, self.host = role, host
        self._arguments, self._folder = arguments, folder
        self._steps: list[Callable[[], None]] = [host.enter] if host else []
        if role in _PASS_SECONDS:
            self._steps.append(partial(pace, _PASS_SECONDS[role]))
        self.service = self._fork(0, 0)

    @property
    def address(self) -> str:
        return self.service.address

    def start_again(self) -> None:
        last = self.service
        urls = last.address, last.url if self.role == "gateway" else ":0"
        self.service = self._fork(*(int(each.rpartition(":")[2]) for each in urls))
        assert self.address == last.address

    def _fork(self, port: int, http_port: int) -> Forked:
        is_gateway = self.role == "gateway"
        ports = [f"--grpc-port={port}", f"--port={http_port}"] if is_gateway else [f"--port={port}"]
        ip = self.host.ip if self.host else "127.0.0.1"
        log = self._folder / f"{self.role}-{ip}-{time.time():.3f}.log"
        return Forked([self.role, *self._arguments, f"--host={ip}", *ports], log, *self._steps)


class Cluster:
    def __init__(
        self, model: str, draft: str, folder: Path, stack: ExitStack, *, in_namespaces: bool
    ) -> None:
        self.nodes: list[Node] = []

        def start(role: str, *arguments: str) -> None:
            for _ in range(REPLICAS):
                host = Host(len(self.nodes) + 1, folder, stack) if in_namespaces else None
                self.nodes.append(Node(role, list(arguments), host, folder))
                stack.callback(lambda node: node.service.kill(), self.nodes[-1])

        engine = "--device=cpu", "--max-model-len=1024"
        start("target", model, *engine)
        start("draft", draft, *engine)
        workers = [f"--{node.role}-address={node.address}" for node in self.nodes]
        # A fixed budget keeps speculation on, so a lost drafter is always one that was in use.
        start("gateway", *workers, "--num-speculative-tokens=3")
        self.gateways = self.nodes[-REPLICAS:]
        self.addresses = [node.address for node in self.gateways]

    def wait_until_recovered(self) -> None:
        _wait(self._missing_replicas)

    def wait_until_idle(self) -> None:
        _wait(self._busy_gauges)

    def _missing_replicas(self) -> str | None:
        if dead := [node.role for node in self.nodes if not node.service.process.is_alive()]:
            raise click.ClickException(f"a {dead[0]} ended by itself")
        for address in self.addresses:
            try:
                with Client(address, resume_timeout=0) as client:
                    info = client.info(timeout=5)
            except DraftwireError as error:
                return f"the gateway at {address} does not answer: {error}"
            if not (info.targets == info.drafters == REPLICAS and info.drafter):
                return f"{address} has {info.targets} targets and {info.drafters} drafters"
        return None

    def _busy_gauges(self) -> str | None:
        for node in self.gateways:
            samples = scrape(node.service.url)
            for name, labels in _GAUGES:
                if value := total(samples, name, **labels):
                    return f"{name} stays at {value:g} on {node.address}"
        return self._missing_replicas()


def _wait(complaint: Callable[[], str | None]) -> None:
    deadline = time.monotonic() + _TIMEOUT_SECONDS
    while cause := complaint():
        if time.monotonic() > deadline:
            raise click.ClickException(cause)
        time.sleep(0.1)
