"""A gateway process from any checkout, so that two commits can be measured in one run."""

import os
import re
import subprocess
import sys
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import click

THIS_CHECKOUT = Path(__file__).parents[2]
_PACKAGES = (".", "engine", "draft_service", "target_service", "gateway", "cli")


class RunningGateway(NamedTuple):
    pid: int
    address: str
    url: str


@contextmanager
def gateway_of(
    checkout: Path, flags: Sequence[str], cores: Sequence[int]
) -> Iterator[RunningGateway]:
    path = os.pathsep.join(str(checkout.resolve() / each) for each in _PACKAGES)
    command = [sys.executable, "-P", "-m", "draftwire_cli", "gateway", "--port=0", "--grpc-port=0"]
    with subprocess.Popen(
        [*command, *flags],
        env=os.environ | {"PYTHONPATH": path},
        stderr=subprocess.PIPE,
        text=True,
        preexec_fn=lambda: os.sched_setaffinity(0, cores),
    ) as process:
        try:
            assert process.stderr
            log = ""
            while not (ready := re.search(r"HTTP on (\S+).*ready on (\S+)", log, re.DOTALL)):
                if not (line := process.stderr.readline()):
                    raise click.ClickException(f"the gateway of {checkout} did not start:\n{log}")
                log += line
            warnings = (line for line in process.stderr if " INFO " not in line)
            threading.Thread(target=sys.stderr.writelines, args=[warnings], daemon=True).start()
            yield RunningGateway(process.pid, ready[2], ready[1])
        finally:
            process.kill()
