"""Restarts a worker of `draftwire serve` on its old port, where the gateway finds it again."""

import logging
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial

import grpc

from draftwire.errors import StartupError
from draftwire.rpc import split_address
from draftwire.v1 import target_pb2, target_pb2_grpc
from draftwire.worker.version import PROTOCOL_VERSION
from draftwire_cli.launch.child import Child

logger = logging.getLogger(__name__)

# A worker that has served this long is healthy, and its earlier exits no longer count.
STABLE_SECONDS = 60
# This must exceed two, since one request can crash two targets before the gateway fails it.
MAX_TARGET_EXITS = 5
# A reload may take this many times the first load, as when the weights have left the page cache.
_RELOAD_FACTOR = 3
_MAX_BACKOFF_SECONDS = 60
_INFO_SECONDS = 3


class Supervisor:
    """Restarts a worker at once, then with exponential backoff while it keeps exiting."""

    def __init__(self, child: Child, spawn: Callable[[int], Child], patience: float) -> None:
        """`child` has just become ready, and `spawn` starts another on a given port. A reload
        counts as hung `patience` seconds after it should have ended."""
        self.child, self._spawn = child, spawn
        self._port = split_address(child.address)[1]
        now = time.monotonic()
        self._load_limit = _RELOAD_FACTOR * (now - child.started_at) + patience
        self._ready_at: float | None = now
        self._restart_at: float | None = None
        self._exits = 0  # This counts consecutive exits.

    def check(self) -> None:
        """Call it often. Raises StartupError when serving cannot go on."""
        now = time.monotonic()
        if self._restart_at is not None:
            if now >= self._restart_at:
                self.child = self._spawn(self._port)
                self._ready_at = self._restart_at = None
        elif self.child.process.poll() is not None:
            self._restart_later(now, self.child.describe_exit())
        elif self._ready_at is None:
            if self._is_ready():
                self._ready_at = now
                logger.info("the %s process is serving again", self.child.name)
            elif now - self.child.started_at > self._load_limit:
                self.child.process.kill()
                name, limit = self.child.name, self._load_limit
                self._restart_later(now, f"the {name} process did not load within {limit:.0f} s")

    def _restart_later(self, now: float, cause: str) -> None:
        was_stable = self._ready_at is not None and now - self._ready_at >= STABLE_SECONDS
        self._exits = 1 if was_stable else self._exits + 1
        self._report_exit(cause)
        self.child.stop()
        backoff = min(2 ** (self._exits - 2), _MAX_BACKOFF_SECONDS) if self._exits > 1 else 0
        self._restart_at = now + backoff

    def _report_exit(self, cause: str) -> None:
        logger.warning("%s; starting it again", cause)

    def _is_ready(self) -> bool:
        return self.child.is_ready()


class TargetSupervisor(Supervisor):
    """Requests wait for the target without a limit, so this gives up if it is not coming back."""

    def __init__(
        self, child: Child, spawn: Callable[[int], Child], patience: float, weights_may_change: bool
    ) -> None:
        """If the weights may change, only the gateway knows which a new target must have."""
        super().__init__(child, spawn, patience)
        self._read_identity = partial(_read_identity, with_weights=not weights_may_change)
        try:
            self._identity = self._read_identity(child.address, timeout=None)
        except grpc.RpcError as error:
            raise StartupError(f"the target does not answer: {error.details()}") from error

    def _report_exit(self, cause: str) -> None:
        if self._exits >= MAX_TARGET_EXITS:
            raise StartupError(
                f"giving up on the target, which exited {self._exits} times in a row without "
                f"serving for {STABLE_SECONDS} s in between. The last time, {cause}"
            )
        super()._report_exit(cause)

    def _is_ready(self) -> bool:
        if self.child.is_ready():
            with suppress(grpc.RpcError):  # It is paused or dying, and the next check will tell.
                if self._read_identity(self.child.address, _INFO_SECONDS) != self._identity:
                    raise StartupError(
                        "the restarted target has other weights, kernels or another tokenizer, "
                        "so it cannot continue the old one's streams; start serve again"
                    )
                return True
        return False


def _read_identity(address: str, timeout: float | None, with_weights: bool) -> tuple[str, str]:
    """Returns what the gateway requires a new target to share with its first one."""
    with grpc.insecure_channel(address, [("grpc.enable_http_proxy", 0)]) as channel:
        stub = target_pb2_grpc.TargetServiceStub(channel)
        info = stub.Info(
            target_pb2.TargetServiceInfoRequest(protocol_version=PROTOCOL_VERSION), timeout=timeout
        )
    weights = " ".join([info.numerics_id, *info.held_adapters]) if with_weights else ""
    return weights, info.tokenizer_fingerprint
