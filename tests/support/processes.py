"""Runs the `draftwire` command as a user would."""

import os
import random
import re
import socket
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import psutil

from tests.support.services import eventually

ROOT = Path(__file__).parents[2]
DRAFTWIRE = [sys.executable, "-m", "draftwire_cli"]


def free_port():
    """Below those that the kernel hands out, so that no server on port 0 takes it meanwhile."""
    while True:
        port = random.SystemRandom().randrange(20_000, 32_768)
        with suppress(OSError), socket.create_server(("127.0.0.1", port)):
            return port


def draftwire(*arguments, env=None, **options):
    return subprocess.run(
        [*DRAFTWIRE, *map(str, arguments)],
        capture_output=True,
        env=os.environ | (env or {}),
        timeout=200,
        **options,
    )


def is_gone(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


class Process(subprocess.Popen):
    def __init__(self, log, arguments, env, stdin):
        self._log = log
        with log.open("w") as stderr:
            super().__init__(
                [*DRAFTWIRE, *map(str, arguments)], stdin=stdin, stderr=stderr, env=os.environ | env
            )

    @property
    def log(self):
        return self._log.read_text()

    @property
    def address(self):
        """Waits until the service is ready."""

        def ready():
            assert self.poll() is None, self.log
            return re.search(r"ready on (\S+)", self.log)

        return eventually(ready, 120)[1]

    @property
    def url(self):
        assert self.address
        return re.search(r"HTTP on (\S+)", self.log)[1]

    def children(self):
        """By service name."""
        commands = ((each.cmdline(), each) for each in psutil.Process(self.pid).children())
        return {words[4]: each for words, each in commands if "-P" in words}
