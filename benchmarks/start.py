"""Measures a server's start: the time to its first token, and the memory of all its processes.

    python -m benchmarks.start -- draftwire serve MODEL --port {port}
    python -m benchmarks.start -- llama-server -m MODEL.gguf --port {port}

Memory is the proportional set size (PSS), which counts a shared page once. Only Linux reports it.
"""

import json
import socket
import statistics
import subprocess
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from http.client import HTTPConnection
from typing import NamedTuple

import click
import psutil

_POLL_SECONDS = 0.02
_SAMPLE_SECONDS = 0.1  # Reading PSS walks the page tables, which slows the server.
_SETTLE_SECONDS = 2


class Start(NamedTuple):
    first_token_seconds: float
    cpu_seconds: float
    peak_mb: float
    settled_mb: float


def _tree(root: psutil.Process) -> list[psutil.Process]:
    return [root, *root.children(recursive=True)]


def _megabytes(root: psutil.Process) -> float:
    total = 0
    for each in _tree(root):
        with suppress(psutil.Error):  # It has just exited.
            total += each.memory_full_info().pss
    return total / 1e6


def _ask_for_token(port: int) -> bool:
    connection = HTTPConnection("127.0.0.1", port, timeout=60)
    try:
        connection.request("GET", "/v1/models")
        if (reply := connection.getresponse()).status != 200:
            return False
        model = json.load(reply)["data"][0]["id"]
        body = {"model": model, "messages": [{"role": "user", "content": "Hi"}], "max_tokens": 1}
        headers = {"Content-Type": "application/json"}
        connection.request("POST", "/v1/chat/completions", json.dumps(body), headers)
        return connection.getresponse().status == 200
    except OSError:
        return False
    finally:
        connection.close()


def _wait_for_token(server: subprocess.Popen[bytes], port: int, deadline: float) -> float | None:
    while server.poll() is None and time.monotonic() < deadline:
        if _ask_for_token(port):
            return time.monotonic()
        time.sleep(_POLL_SECONDS)
    return None


def measure(command: tuple[str, ...], timeout: float) -> Start:
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    arguments = [each.replace("{port}", str(port)) for each in command]
    with tempfile.TemporaryFile() as log, ThreadPoolExecutor(1) as pool:
        began = time.monotonic()
        server = subprocess.Popen(arguments, stdout=log, stderr=log)
        try:
            root, peak = psutil.Process(server.pid), 0.0
            waiting = pool.submit(_wait_for_token, server, port, began + timeout)
            while not waiting.done():
                with suppress(psutil.NoSuchProcess):
                    peak = max(peak, _megabytes(root))
                time.sleep(_SAMPLE_SECONDS)
            if (answered := waiting.result()) is None:
                log.seek(0)
                raise click.ClickException(f"no token came:\n{log.read().decode(errors='replace')}")
            # The first four times include those of children that have exited.
            cpu = sum(sum(each.cpu_times()[:4]) for each in _tree(root))
            time.sleep(_SETTLE_SECONDS)
            settled = _megabytes(root)
            return Start(answered - began, cpu, max(peak, settled), settled)
        finally:
            server.terminate()
            server.wait()


@click.command(help=__doc__)
@click.argument("command", nargs=-1, required=True)
@click.option("--runs", default=5, show_default=True, type=click.IntRange(1))
@click.option("--timeout", default=600.0, show_default=True, help="Seconds for each start.")
def main(command: tuple[str, ...], runs: int, timeout: float) -> None:
    if not any("{port}" in each for each in command):
        raise click.UsageError("the command must take its HTTP port as {port}")
    starts = []
    click.echo("run     " + "  ".join(Start._fields))
    for run in range(runs):
        starts.append(measure(command, timeout))
        _print_row(str(run + 1), starts[-1])
    _print_row("median", Start(*map(statistics.median, zip(*starts, strict=True))))


def _print_row(label: str, start: Start) -> None:
    cells = (f"{value:{len(name)}.2f}" for name, value in start._asdict().items())
    click.echo(f"{label:8}" + "  ".join(cells))


if __name__ == "__main__":
    main()
