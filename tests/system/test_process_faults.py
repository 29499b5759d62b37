"""Faults that take a whole process: crashes, hangs, signals, and a collector that is gone."""

import itertools
import os
import re
import signal
import socket
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import grpc
import pytest

from benchmarks.chaos import network
from benchmarks.support.forked import Forked
from benchmarks.support.paced import pace
from draftwire import DraftwireError
from tests.support import sabotage
from tests.support.processes import ROOT
from tests.support.services import HOST, eventually, scrape, wait_for_requests

LONG = {"max_tokens": 150, "temperature": 0.8, "seed": 5}
PACED = partial(pace, 0.005)


@pytest.fixture
def fork(tmp_path):
    started = []

    def fork(*arguments, steps=()):
        started.append(Forked(arguments, tmp_path / f"{len(started)}.log", *steps))
        return started[-1]

    yield fork
    for each in started:
        each.kill()


@pytest.fixture(scope="module")
def expected(plain):
    return plain.generate("fox", **LONG).wait().token_ids


@pytest.mark.parametrize("how", [sabotage.crash, sabotage.hang])
def test_a_request_that_takes_down_targets_fails_alone_after_two(
    services, fork, tiny, expected, how
):
    steps = PACED, partial(sabotage.on_poison, how)
    targets = [fork("target", tiny, "--port=0", steps=steps) for _ in range(3)]
    client = services.gateway(targets)
    others = [client.generate("fox", **LONG) for _ in range(9)]
    eventually(lambda: client.info().running_requests == 9)
    with pytest.raises(DraftwireError, match="crashed two targets") as error:
        services.client(client.address).generate([sabotage.POISON, 1]).wait()
    assert error.value.code == grpc.StatusCode.INTERNAL
    assert [each.wait().token_ids for each in others] == [expected] * 9
    assert client.info().targets == 1


def test_a_lone_target_that_hangs_ends_itself_and_its_successor_goes_on(
    services, fork, tiny, expected
):
    steps = PACED, partial(sabotage.on_pass, 20, sabotage.hang)
    target = fork("target", tiny, "--port=0", "--watchdog-timeout=1", steps=steps)
    stream = services.gateway(target).generate("fox", **LONG)
    target.process.join(60)
    assert "which is --watchdog-timeout" in target.log
    services.target(tiny, port=int(target.address.rpartition(":")[2]))
    assert stream.wait().token_ids == expected


def test_a_rolling_restart_of_everything_fails_no_request_and_moves_none(
    services, fork, tiny, expected
):
    def start(role, port=0):
        if role == "gateway":
            workers = [f"--{r}-address={n.address}" for r in ("target", "draft") for n in nodes[r]]
            return fork(role, *workers, f"--grpc-port={port}", "--port=0")
        return fork(role, tiny, f"--port={port}", steps=[PACED])

    nodes, done = {}, threading.Event()
    for role in ("target", "draft", "gateway"):
        nodes[role] = [start(role), start(role)]
    addresses = [each.address for each in nodes["gateway"]]

    def is_whole():
        infos = [services.client(each).info() for each in addresses]
        return all(each.targets == each.drafters == 2 for each in infos)

    def ask(client):
        while not done.is_set():
            answer = client.generate("fox", **LONG).wait()
            counts = answer.finish.speculation
            assert answer.token_ids == expected
            assert counts.rounds + counts.emitted_draft_tokens >= len(expected), "it was resumed"

    with ThreadPoolExecutor() as threads:
        asking = [threads.submit(ask, services.client(addresses)) for _ in range(4)]
        try:
            for role, index in itertools.product(nodes, range(2)):
                old = nodes[role][index]
                old.process.terminate()
                old.process.join(60)
                assert old.process.exitcode == 0
                assert not re.search("with [1-9].* unfinished|Traceback", old.log)
                nodes[role][index] = start(role, old.address.rpartition(":")[2])
                assert nodes[role][index].address
                eventually(is_whole)
        finally:
            done.set()
    for each in asking:
        each.result()


def test_a_drain_ends_at_its_timeout_and_the_stream_moves(services, fork, tiny, expected):
    slow = fork("target", tiny, "--port=0", "--drain-timeout=0.2", steps=[partial(pace, 1)])
    spare = services.target(tiny)
    spare.stop()
    client = services.gateway([slow, spare])
    next(iter(stream := client.generate("fox", **LONG)))
    services.target(tiny, port=spare.port)
    slow.process.terminate()
    assert stream.wait().token_ids == expected
    assert scrape(client.url)[("draftwire_moved_requests_total",)] == 1


def test_a_second_sigterm_lets_the_drain_go_on_and_sigint_ends_it(services, brake, fork, target):
    gateway = fork("gateway", f"--target-address={target.address}", "--port=0", "--grpc-port=0")
    client = services.client(gateway.address, resume_timeout=0)
    brake.engage()
    short, long = client.generate("fox", max_tokens=3), client.generate("fox", **LONG)
    wait_for_requests(client, 2)
    gateway.process.terminate()
    eventually(lambda: "draining" in gateway.log)
    gateway.process.terminate()
    gateway.process.join(1.5)
    brake.allow(5)
    assert len(short.wait().token_ids) == 3
    os.kill(gateway.process.pid, signal.SIGINT)
    gateway.process.join(10)
    assert gateway.process.exitcode == 0
    with pytest.raises(DraftwireError):
        long.wait()


def test_a_target_whose_step_hangs_can_be_stopped(services, fork, tiny):
    target = fork("target", tiny, "--port=0", steps=[partial(sabotage.on_pass, 5, sabotage.hang)])
    client = services.gateway(target)
    with client.generate("fox", **LONG):
        eventually(lambda: client.info().targets == 0)
        os.kill(target.process.pid, signal.SIGINT)
        target.process.join(30)
    assert target.process.exitcode == 0


def test_a_collector_that_never_answers_holds_up_no_round(services, fork, tiny, expected):
    with socket.create_server((HOST, 0)) as collector:
        settings = {
            "OTEL_EXPORTER_OTLP_ENDPOINT": f"http://{HOST}:{collector.getsockname()[1]}",
            "OTEL_EXPORTER_OTLP_PROTOCOL": "http/protobuf",
            "OTEL_EXPORTER_OTLP_TIMEOUT": "3600",
            "OTEL_BSP_MAX_QUEUE_SIZE": "16",
            "OTEL_BSP_MAX_EXPORT_BATCH_SIZE": "8",
            "NO_PROXY": HOST,
        }
        steps = [partial(sabotage.set_environment, settings)]
        target = fork("target", tiny, "--port=0", steps=steps)
        ports = "--port=0", "--grpc-port=0"
        gateway = fork("gateway", f"--target-address={target.address}", *ports, steps=steps)
        client = services.client(gateway.address)
        for _ in range(3):
            assert client.generate("fox", timeout=60, **LONG).wait().token_ids == expected
        collector.settimeout(20)
        for _ in (target, gateway):
            collector.accept()[0].close()
    assert all(each.log.count("\n") < 20 for each in (target, gateway))


def test_chaos():
    """One fault of each kind in each role."""
    size = ["--no-network", "--faults=9"] if network.obstacle() else ["--faults=15"]
    command = [sys.executable, "-m", "benchmarks.chaos", *size]
    run = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
    assert re.search(r"[1-9]\d* moved to another target, [1-9]\d* resumed", run.stdout)
