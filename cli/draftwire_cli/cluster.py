"""Runs the three services as child processes, none of which outlives this one."""

import json
import logging
import os
import selectors
import signal
import subprocess
import sys
import time
from contextlib import suppress
from typing import IO, Any, NoReturn, Self, cast

import click

from draftwire.errors import StartupError
from draftwire.rpc import require_free_port
from draftwire_cli import services
from draftwire_cli.flags import ENV_PREFIX, NO_DRAFT
from draftwire_cli.lifecycle import SUPERVISED

logger = logging.getLogger(__name__)

_LOOPBACK = "127.0.0.1"
_STOP_SECONDS = 5
_POLL_SECONDS = 0.2


class _Child:
    def __init__(
        self, command: click.Command, argument: str | None, values: dict[str, Any]
    ) -> None:
        """Passes on those of `values` that `command` has a flag for."""
        self.name = str(command.name)
        self.address = ""
        flags = [
            word
            for option in command.params
            if isinstance(option, click.Option)
            for word in _words(option, values.get(str(option.name)))
        ]
        # Our own flags have already taken in the twins that apply.
        env = {name: value for name, value in os.environ.items() if not name.startswith(ENV_PREFIX)}
        # -P keeps files in the working folder from shadowing modules.
        program = [sys.executable, "-P", "-m", "draftwire_cli", self.name]
        self.process = subprocess.Popen(
            [*program, *flags, *(["--", argument] if argument is not None else [])],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env={**env, SUPERVISED: "1"},
            start_new_session=True,  # Ctrl-C reaches only us, and we stop them in order.
        )
        self.reports = cast(IO[bytes], self.process.stdout)

    def read_report(self) -> None:
        line = self.reports.readline()
        report = json.loads(line) if line else {"error": self.describe_exit()}
        if "error" in report:
            raise StartupError(report["error"])
        self.address = report["address"]

    def describe_exit(self) -> str:
        status = self.process.wait()
        if status == -signal.SIGKILL:
            return f"the {self.name} process was killed, perhaps for lack of memory"
        return f"the {self.name} process ended with status {status}"

    def stop(self) -> None:
        self.process.terminate()
        with suppress(subprocess.TimeoutExpired):
            self.process.wait(_STOP_SECONDS)
        self.process.kill()
        self.process.communicate()


def _words(option: click.Option, value: object) -> list[str]:
    return [] if value is None else [f"{option.opts[0]}={value}"]


class Cluster:
    def __init__(self, model: str, host: str, grpc_port: int, values: dict[str, Any]) -> None:
        self._model = model
        self._host = host
        self._grpc_port = grpc_port
        self._values = values
        self._children: dict[str, _Child] = {}

    @property
    def address(self) -> str:
        return self._children["gateway"].address

    def __enter__(self) -> Self:
        """Returns once the gateway serves."""
        signal.signal(signal.SIGTERM, signal.default_int_handler)
        try:
            self._start()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        # The gateway first, so that it does not report its workers lost.
        while self._children:
            self._children.popitem()[1].stop()

    def supervise(self) -> NoReturn:
        """Restarts a lost drafter. The loss of any other service is the end of all."""
        while True:
            time.sleep(_POLL_SECONDS)
            for child in list(self._children.values()):
                if child.process.poll() is None:
                    continue
                if child.name != "draft":
                    raise click.ClickException(child.describe_exit())
                logger.warning("%s; starting it again", child.describe_exit())
                self._restart_draft(child)

    def _start(self) -> None:
        require_free_port(self._host, self._grpc_port)
        self._spawn(services.target, self._model, host=_LOOPBACK, port=0)
        if self._values["draft"] != NO_DRAFT:
            self._spawn_draft(port=0)
        self._wait_until_ready()
        addresses = {f"{name}_address": child.address for name, child in self._children.items()}
        self._spawn(services.gateway, None, host=self._host, grpc_port=self._grpc_port, **addresses)
        self._wait_until_ready()

    def _spawn(self, command: click.Command, argument: str | None, **overrides: Any) -> _Child:
        child = _Child(command, argument, self._values | overrides)
        self._children[child.name] = child
        return child

    def _spawn_draft(self, port: int) -> _Child:
        # The limit is the target's. A draft model with a shorter context drafts as far as it can.
        drafter = self._values["draft"]
        return self._spawn(services.draft, drafter, host=_LOOPBACK, port=port, max_model_len=None)

    def _restart_draft(self, lost: _Child) -> None:
        lost.stop()
        try:
            self._spawn_draft(port=int(lost.address.rpartition(":")[2])).read_report()
        except StartupError as error:
            logger.error("going on without a drafter: %s", error)
            self._children.pop("draft").stop()

    def _wait_until_ready(self) -> None:
        """Fails as soon as any child does, however long the others would take to load."""
        with selectors.DefaultSelector() as selector:
            for child in self._children.values():
                if not child.address:
                    selector.register(child.reports, selectors.EVENT_READ, child)
            while selector.get_map():
                for key, _ in selector.select():
                    selector.unregister(key.fileobj)
                    key.data.read_report()
