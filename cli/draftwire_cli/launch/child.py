"""One service as a child process, which ends when this one does."""

import json
import os
import subprocess
import sys
import time
from collections.abc import Iterable
from contextlib import suppress
from multiprocessing.connection import wait
from typing import IO, Any, cast

import click

from draftwire.errors import StartupError, describe_status
from draftwire_cli.flags.common import ENV_PREFIX
from draftwire_cli.flags.security import VLLM_API_KEY
from draftwire_cli.launch.lifecycle import PRELOAD, SUPERVISED

_STOP_SECONDS = 5


class Child:
    def __init__(
        self,
        command: click.Command,
        argument: str | None,
        values: dict[str, Any],
        environment: dict[str, str] | None = None,
    ) -> None:
        """Passes on those of `values` that `command` has a flag for."""
        self.name = str(command.name)
        self.address = self.url = self._error = ""
        self._has_reported = False
        self.started_at = time.monotonic()
        self._command = command
        self.awaits_flags = PRELOAD in (environment or {})
        # `values` already has the DRAFTWIRE_* variables that apply to this child.
        ours = ENV_PREFIX, VLLM_API_KEY
        env = {name: value for name, value in os.environ.items() if not name.startswith(ours)}
        if values.get("api_keys") and any(option.name == "api_keys" for option in command.params):
            # The keys go in the environment, since other users can read a command line.
            env[f"{ENV_PREFIX}API_KEY"] = " ".join(values["api_keys"])
        # -P keeps files in the working folder from shadowing modules.
        program = [sys.executable, "-P", "-m", "draftwire_cli", self.name]
        self.process = subprocess.Popen(
            [*program, *_arguments(command, argument, values)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env={**env, **(environment or {}), SUPERVISED: "1"},
            start_new_session=True,  # Ctrl-C reaches only us, and we stop them in order.
        )
        self.reports = cast(IO[bytes], self.process.stdout)

    def send_flags(self, argument: str | None, values: dict[str, Any]) -> None:
        """A child that was started with PRELOAD waits for these."""
        line = json.dumps(_arguments(self._command, argument, values)) + "\n"
        self.awaits_flags = False
        with suppress(BrokenPipeError):  # It has exited, which reading its report will show.
            os.write(cast(IO[bytes], self.process.stdin).fileno(), line.encode())

    def read_report(self) -> None:
        """Waits for the one line in which the child gives its address, or why it cannot start."""
        self._take_report()
        if not self.address:
            raise StartupError(self._error or self.describe_exit())

    @property
    def has_failed(self) -> bool:
        """Whether it has been seen to fail at its start."""
        return self._has_reported and not self.address

    def is_ready(self) -> bool:
        """Whether it has reported its address. Does not wait."""
        if not self._has_reported and wait([self.reports.fileno()], timeout=0):
            self._take_report()
        return bool(self.address)

    def _take_report(self) -> None:
        report = json.loads(self.reports.readline() or "{}")
        self.address, self.url = report.get("address", ""), report.get("url", "")
        self._error, self._has_reported = report.get("error", ""), True

    def describe_exit(self) -> str:
        """Waits for the exit. Includes the child's own error, if it could not start."""
        ended = f"the {self.name} process {describe_status(self.process.wait())}"
        return f"{ended}: {self._error}" if not self.is_ready() and self._error else ended

    def stop(self) -> None:
        """Closes its stdin. A signal could arrive before the child has set its handlers."""
        try:
            self.process.communicate(timeout=_STOP_SECONDS)
        except subprocess.TimeoutExpired:
            self.process.kill()
            # A process that is stuck in a driver or a dead mount outlives even SIGKILL.
            with suppress(subprocess.TimeoutExpired):
                self.process.communicate(timeout=_STOP_SECONDS)


def _arguments(command: click.Command, argument: str | None, values: dict[str, Any]) -> list[str]:
    flags = [
        word
        for option in command.params
        if isinstance(option, click.Option) and option.name != "api_keys"
        for word in _words(option, values.get(str(option.name)))
    ]
    return flags if argument is None else [*flags, "--", argument]


def _words(option: click.Option, value: object) -> list[str]:
    if isinstance(value, bool):
        return option.opts[:1] if value else option.secondary_opts[:1]
    if not option.multiple and isinstance(value, dict | list | tuple):
        value = json.dumps(value)
    values = value if isinstance(value, list | tuple) else [value]
    return [f"{option.opts[0]}={each}" for each in values if each is not None]


def wait_until_ready(children: Iterable[Child], timeout: float | None = None) -> None:
    """Fails as soon as any child does, however long the others would take to load."""
    loading = {child.reports.fileno(): child for child in children if not child.address}
    while loading:
        if not (reported := wait(loading, timeout)):
            raise StartupError(f"it did not load within {timeout:g} s")
        for pipe in reported:
            loading.pop(cast(int, pipe)).read_report()
