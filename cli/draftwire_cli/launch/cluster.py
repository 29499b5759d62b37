"""Runs the three services as child processes, none of which outlives this one."""

import math
import signal
import threading
from functools import partial
from typing import Any, NoReturn, Self

import click

from draftwire.errors import DraftwireError, StartupError
from draftwire.rpc import require_free_port
from draftwire_cli.flags.common import NO_DRAFT, check_revision, options_from
from draftwire_cli.launch import services
from draftwire_cli.launch.adapters import with_base
from draftwire_cli.launch.child import Child, wait_until_ready
from draftwire_cli.launch.gpu_share import Pair, measure_draft_share
from draftwire_cli.launch.lifecycle import PRELOAD
from draftwire_cli.launch.revisions import resolve_revision
from draftwire_cli.launch.supervisor import Supervisor, TargetSupervisor
from draftwire_draft.names import AUTO, MTP, NGRAM
from draftwire_engine.options import EngineOptions
from draftwire_gateway.formats.selection import check_parser_names

_POLL_SECONDS = 0.2
# This key of the flags' values is true if auto chose the draft, whose failure is then not fatal.
_IS_AUTO = "draft_is_automatic"
_ON_LOOPBACK = {"host": "127.0.0.1", "port": 0, "grpc_port": 0}
# A command without flags for addresses or logging gets these.
_DEFAULTS = _ON_LOOPBACK | {"log_level": "warning", "enable_log_requests": False}


class Terminated(SystemExit):
    """Raised on SIGTERM. Unlike Ctrl-C, it ends a whole chat and not just the current answer."""


def _raise_terminated(number: int, _: object) -> NoReturn:
    raise Terminated(128 + number)


class Cluster:
    def __init__(self, values: dict[str, Any], *, restart_workers: bool = False) -> None:
        """`values` has the model and the flags. Without `restart_workers`, the target's exit ends
        the cluster, and after the drafter's exit the gateway drafts without a model."""
        self._values: dict[str, Any] = _DEFAULTS | values
        check_revision("--draft-revision", values["draft_revision"], values["draft"])
        self._restart_workers = restart_workers
        self._children: dict[str, Child] = {}
        self._supervisors: list[Supervisor] = []
        # The monitor is a thread, because the caller may be blocked on a stream.
        self._monitor = threading.Thread(target=self._monitor_children, daemon=True)
        self._stopping, self._monitor_ended = threading.Event(), threading.Event()
        self._is_draining = False
        self._failure: Exception | None = None

    @property
    def address(self) -> str:
        return self._children["gateway"].address

    @property
    def url(self) -> str:
        return self._children["gateway"].url

    def __enter__(self) -> Self:
        """Also takes over SIGTERM, so only a command should use it, and not a library."""
        signal.signal(signal.SIGTERM, _raise_terminated)
        self.start()
        return self

    def __exit__(self, _kind: object, error: object, _traceback: object) -> None:
        try:
            if isinstance(error, DraftwireError) and (failure := self.failure()):
                raise failure
        finally:
            self.stop()

    def start(self) -> None:
        """Returns once the gateway serves."""
        try:
            self._start()
        except BaseException:
            self.stop()
            raise

    def failure(self) -> Exception | None:
        """Returns why the cluster has ended, if it has. That says more than a client's error."""
        # A process's sockets close before its exit can be seen.
        self._monitor_ended.wait(3 * _POLL_SECONDS)
        return self._failure

    def wait(self) -> None:
        """Returns when a drain is over, and raises the cause if the cluster fails."""
        self._monitor_ended.wait()
        if self._failure:
            raise self._failure

    def drain(self) -> None:
        """Drains only the gateway, after which the workers have nothing left to finish."""
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        self._is_draining = True
        self._children["gateway"].process.terminate()
        self.wait()

    def _start(self) -> None:
        # The gateway would refuse these too, but only once the model has loaded.
        check_parser_names(self._values["reasoning_parser"], self._values["tool_call_parser"])
        host, http_port, grpc_port = (self._values[name] for name in ("host", "port", "grpc_port"))
        require_free_port(host, grpc_port)
        require_free_port(host, http_port)
        if http_port and http_port == grpc_port:
            raise click.UsageError("--port and --grpc-port must differ")
        # The target does its imports while we ask the hub, choose a drafter and divide the GPU.
        self._children["target"] = Child(services.target, None, {}, {PRELOAD: "target"})
        values = choose_drafter(_pin_revisions(with_base(self._values)))
        if values.get(_IS_AUTO):
            from draftwire_draft.auto import start_or_fall_back

            launches = partial(self._launch, values), partial(self._relaunch_with_ngram, values)
            start_or_fall_back(values["draft"], *launches, self._would_fail_without_draft)
        else:
            self._launch(values)
        self._monitor.start()

    def _would_fail_without_draft(self, error: Exception) -> bool:
        target = self._children.get("target")
        # A draft takes memory that the target may need.
        is_targets = target is not None and target.has_failed and "memory" not in str(error)
        return is_targets or not isinstance(error, StartupError)

    def _relaunch_with_ngram(self, values: dict[str, Any]) -> None:
        for child in list(self._children.values()):
            if child.name != "target" or child.has_failed:
                self._children.pop(child.name).stop()
        self._launch(values | {"draft": NGRAM, "draft_revision": None, _IS_AUTO: False})

    def _launch(self, values: dict[str, Any]) -> None:
        """Keeps a target that an earlier try has started."""
        self._values, draft_values = divide_flags(_with_draft_share(values))
        model, patience = values["model"], values["watchdog_timeout"]
        draft_environment = _draft_environment(values)

        def spawn_target(port: int) -> Child:
            return self._spawn(services.target, model, _ON_LOOPBACK | {"port": port}, {})

        def spawn_draft(port: int) -> Child:
            overrides = draft_values | _ON_LOOPBACK | {"port": port, "target_model": model}
            return self._spawn(services.draft, values["draft"], overrides, draft_environment)

        target = self._children.get("target") or spawn_target(0)
        if target.awaits_flags:
            target.send_flags(model, self._values | _ON_LOOPBACK)
        draft = spawn_draft(0) if values["draft"] not in (NO_DRAFT, NGRAM) else None
        workers, gateway = list(self._children.values()), self._spawn_gateway()
        if values.get(_IS_AUTO):
            wait_until_ready([target])
        wait_until_ready(workers, patience if values.get(_IS_AUTO) else None)
        gateway.send_flags(None, {f"{each.name}_addresses": [each.address] for each in workers})
        if self._restart_workers:
            may_change = values["allowed_weights_path"] is not None
            self._supervisors = [TargetSupervisor(target, spawn_target, patience, may_change)]
            if draft:
                self._supervisors.append(Supervisor(draft, spawn_draft, patience))
        wait_until_ready([gateway])

    def _spawn_gateway(self) -> Child:
        """The gateway does its imports while the workers load, and waits for their addresses."""
        # Only this process can tell a paused or loading target from one that is gone for good.
        settings = {"target_timeout": math.inf}
        if self._values["draft"] == NO_DRAFT:
            settings["num_speculative_tokens"] = 0
        return self._spawn(services.gateway, None, settings, {PRELOAD: "gateway"})

    def _monitor_children(self) -> None:
        gateway = self._children["gateway"]
        try:
            while not self._stopping.wait(_POLL_SECONDS):
                if gateway.process.poll() is None:
                    self._check_workers()
                elif self._is_draining:
                    return
                else:
                    raise StartupError(gateway.describe_exit())
        except Exception as error:
            self._failure = error
            gateway.process.send_signal(signal.SIGINT)  # This fails the waiting streams.
        finally:
            self._monitor_ended.set()

    def _check_workers(self) -> None:
        target = self._children["target"]
        if not self._restart_workers and target.process.poll() is not None:
            raise StartupError(target.describe_exit())
        for supervisor in self._supervisors:
            # An init system sends SIGTERM to the workers too, and they then drain by themselves.
            if not (self._is_draining and supervisor.child.process.poll() == 0):
                supervisor.check()

    def stop(self) -> None:
        self._stopping.set()
        # The garbage collector may stop an LLM's cluster from any thread.
        if self._monitor.is_alive() and self._monitor is not threading.current_thread():
            self._monitor.join()
        # The gateway stops first, so that it does not report its workers lost.
        while self._children:
            self._children.popitem()[1].stop()

    def _spawn(
        self,
        command: click.Command,
        argument: str | None,
        overrides: dict[str, Any],
        environment: dict[str, str],
    ) -> Child:
        child = Child(command, argument, self._values | overrides, environment)
        self._children[child.name] = child
        return child


def _pin_revisions(values: dict[str, Any]) -> dict[str, Any]:
    pinned = {"revision": resolve_revision(values["model"], values["revision"])}
    if values["draft"] not in (NO_DRAFT, AUTO, MTP, NGRAM) and not values.get(_IS_AUTO):
        pinned["draft_revision"] = resolve_revision(values["draft"], values["draft_revision"])
    return values | pinned


def choose_drafter(values: dict[str, Any]) -> dict[str, Any]:
    """Replaces auto, before any service starts, since the workers may have to divide a GPU."""
    check_revision("--draft-revision", values["draft_revision"], values["draft"])
    if values["draft"] != AUTO:
        return values
    if values["num_speculative_tokens"] == 0:
        return values | {"draft": NGRAM}
    from draftwire_draft.auto import choose_draft  # The hub's client is slow to import.

    device = values["draft_device"] or values["device"]
    name, revision = choose_draft(values["model"], options_from(EngineOptions, values), device)
    return values | {"draft": name, "draft_revision": revision, _IS_AUTO: name != NGRAM}


def _draft_environment(values: dict[str, Any]) -> dict[str, str]:
    from draftwire_draft.auto import may_use_hub

    is_offline = values.get(_IS_AUTO) and not may_use_hub(values["model"])
    return {"HF_HUB_OFFLINE": "1"} if is_offline else {}


def _with_draft_share(values: dict[str, Any]) -> dict[str, Any]:
    if values["draft_gpu_memory_utilization"] or not _shares_gpu(values):
        return values
    theirs = options_from(EngineOptions, values)
    ours = options_from(EngineOptions, values | divide_flags(values)[1])
    ranks = values["tensor_parallel_size"], values["enable_dp_attention"]
    pair = Pair(values["model"], values["draft"], theirs, ours, *ranks)
    timeout = values["watchdog_timeout"] if values.get(_IS_AUTO) else None
    share = measure_draft_share(pair, _draft_environment(values), timeout)
    return values | {"draft_gpu_memory_utilization": share}


def divide_flags(values: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """Returns the flags for the target and the gateway, and those that differ for the drafter."""
    target_part = whole = values["gpu_memory_utilization"]
    if (draft_part := values["draft_gpu_memory_utilization"]) and _shares_gpu(values):
        target_part = whole - draft_part
        if target_part <= 0:
            raise click.UsageError(
                "on one GPU, --draft-gpu-memory-utilization must be below --gpu-memory-utilization"
            )
    return values | {"gpu_memory_utilization": target_part}, {
        "revision": values["draft_revision"],
        "target_revision": values["revision"],
        "hf_overrides": None,
        "target_hf_overrides": values["hf_overrides"],
        "device": values["draft_device"] or values["device"],
        "gpu_memory_utilization": draft_part or whole,
        # The limit is the target's. A draft model with a shorter context drafts as far as it can.
        "max_model_len": None,
    }


def _shares_gpu(values: dict[str, Any]) -> bool:
    theirs = _gpus(values["device"], values["tensor_parallel_size"])
    ours = _gpus(values["draft_device"] or values["device"], 1)
    return values["draft"] not in (NO_DRAFT, NGRAM) and not theirs.isdisjoint(ours)


def _gpus(device: str, count: int) -> set[int]:
    first = int(device.partition(":")[2] or 0)
    return set() if device == "cpu" else set(range(first, first + count))
