"""Runs the three services as child processes, none of which outlives this one."""

import logging
import signal
import time
from typing import Any, NoReturn, Self

import click

from draftwire.errors import DraftwireError
from draftwire.rpc import require_free_port
from draftwire_cli import services
from draftwire_cli.child import Child, wait_until_ready
from draftwire_cli.flags import NO_DRAFT, check_sharing

logger = logging.getLogger(__name__)

_LOOPBACK = "127.0.0.1"
# Of --gpu-memory-utilization, when a draft model shares the target's GPU.
_DRAFT_SHARE = 0.2
_POLL_SECONDS = 0.2
_MAX_RESTART_PAUSE_SECONDS = 60


class Terminated(SystemExit):
    """SIGTERM. Unlike Ctrl-C, it ends a chat and not just the answer."""


def _raise_terminated(number: int, _: object) -> NoReturn:
    raise Terminated(128 + number)


class Cluster:
    def __init__(
        self,
        model: str,
        host: str,
        grpc_port: int,
        values: dict[str, Any],
        http_port: int | None = 0,
    ) -> None:
        """With an `http_port` of None, the gateway chooses."""
        self._model = model
        self._host = host
        self._grpc_port = grpc_port
        self._http_port = http_port
        self._values, self._draft_values = divide_flags(values)
        self._draft_values["target_model"] = model
        self._children: dict[str, Child] = {}

    @property
    def address(self) -> str:
        return self._children["gateway"].address

    @property
    def url(self) -> str:
        return self._children["gateway"].url

    def __enter__(self) -> Self:
        """Returns once the gateway serves."""
        signal.signal(signal.SIGTERM, _raise_terminated)
        try:
            self._start()
        except BaseException:
            self._stop()
            raise
        return self

    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        try:
            if isinstance(error, DraftwireError):
                time.sleep(_POLL_SECONDS)  # A process's sockets close before it can be reaped.
                self.require_alive()  # A dead child explains the error better than a client can.
        finally:
            self._stop()

    def require_alive(self) -> None:
        """The loss of the target or the gateway is the end of all."""
        for name in ("target", "gateway"):
            if self._children[name].process.poll() is not None:
                raise click.ClickException(self._children[name].describe_exit())

    def supervise(self) -> NoReturn:
        """Restarts a lost drafter on its old port, ever less often if it keeps failing."""
        draft = self._children.get("draft")
        port = int(draft.address.rpartition(":")[2]) if draft else 0
        restart_at, pause = 0.0, 1.0
        while True:
            time.sleep(_POLL_SECONDS)
            self.require_alive()
            if draft and draft.process.poll() is not None and time.monotonic() >= restart_at:
                logger.warning("%s; starting it again", draft.describe_failure())
                draft.stop()
                draft = self._spawn_draft(port)
                pause = min(2 * pause, _MAX_RESTART_PAUSE_SECONDS)
                restart_at = time.monotonic() + pause

    def drain(self) -> None:
        """Once the gateway has, the workers have nothing left to finish."""
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        self._children["gateway"].drain()

    def _start(self) -> None:
        require_free_port(self._host, self._grpc_port)
        if self._http_port:
            require_free_port(self._host, self._http_port)
        self._spawn(services.target, self._model, host=_LOOPBACK, port=0)
        if self._values["draft"] != NO_DRAFT:
            self._spawn_draft(port=0)
        wait_until_ready(self._children.values())
        addresses = {f"{name}_addresses": [child.address] for name, child in self._children.items()}
        # Nothing will restart the target, so there is no use in waiting for it.
        self._spawn(
            services.gateway,
            None,
            target_timeout=0,
            host=self._host,
            grpc_port=self._grpc_port,
            port=self._http_port,
            **addresses,
        )
        wait_until_ready(self._children.values())

    def _stop(self) -> None:
        # The gateway first, so that it does not report its workers lost.
        while self._children:
            self._children.popitem()[1].stop()

    def _spawn(self, command: click.Command, argument: str | None, **overrides: Any) -> Child:
        child = Child(command, argument, self._values | overrides)
        self._children[child.name] = child
        return child

    def _spawn_draft(self, port: int) -> Child:
        drafter = self._values["draft"]
        return self._spawn(services.draft, drafter, host=_LOOPBACK, port=port, **self._draft_values)


def divide_flags(values: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """The flags for the target and the gateway, and those that differ for the drafter."""
    check_sharing(values["draft"], values["share_recycled_tokens"])
    device, whole = values["device"], values["gpu_memory_utilization"]
    draft_device = values["draft_device"] or device
    draft_part, target_part = values["draft_gpu_memory_utilization"] or whole, whole
    shares_gpu = not _gpus(device, values["tensor_parallel_size"]).isdisjoint(
        _gpus(draft_device, 1)
    )
    if shares_gpu and values["draft"] not in (NO_DRAFT, "ngram"):
        draft_part = values["draft_gpu_memory_utilization"] or whole * _DRAFT_SHARE
        target_part = whole - draft_part
        if target_part <= 0:
            raise click.UsageError(
                "on one GPU, --draft-gpu-memory-utilization must be below --gpu-memory-utilization"
            )
    return values | {"gpu_memory_utilization": target_part}, {
        "device": draft_device,
        "gpu_memory_utilization": draft_part,
        # The limit is the target's. A draft model with a shorter context drafts as far as it can.
        "max_model_len": None,
    }


def _gpus(device: str, count: int) -> set[int]:
    first = int(device.partition(":")[2] or 0)
    return set() if device == "cpu" else set(range(first, first + count))
