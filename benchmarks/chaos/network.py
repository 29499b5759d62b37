"""Hosts on a network of their own, whose links can be cut and delayed. Needs root, on Linux."""

import ctypes
import os
import shutil
import socket
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path

import click

_CLONE_NEWNET = 0x40000000
_TOOLS = ("ip", "nft", "nsenter", "unshare", "vde_switch", "wirefilter")
_DROP_ALL = """table inet cut {
    chain input { type filter hook input priority 0; iifname eth0 drop; }
    chain output { type filter hook output priority 0; oifname eth0 drop; }
}"""


def obstacle() -> str | None:
    if missing := [tool for tool in _TOOLS if not shutil.which(tool)]:
        return f"{', '.join(missing)} cannot be found"
    if subprocess.run(["unshare", "--net", "true"], capture_output=True).returncode:
        return "this user cannot make network namespaces"
    if not os.access("/dev/net/tun", os.W_OK):
        return "/dev/net/tun cannot be opened"
    return None


def isolate() -> None:
    """Moves this thread, and all that it starts, to a network namespace with no route out."""
    _call_libc("unshare", _CLONE_NEWNET)
    _ip("link set lo up", "link add hub up type bridge", "address add 198.18.0.254/24 dev hub")


class Host:
    """A network namespace on the shared bridge, which lasts as long as `stack`."""

    def __init__(self, number: int, folder: Path, stack: ExitStack) -> None:
        self._number, self._folder = number, folder
        self.ip = f"198.18.0.{number}"
        holder = stack.enter_context(_running("unshare", "--net", "cat"))
        self._namespace = Path(f"/proc/{holder.pid}/ns/net")
        _wait(holder, lambda: not self._namespace.samefile("/proc/thread-self/ns/net"))
        self._inside = ("nsenter", f"--net={self._namespace}")
        _ip(f"link add host{number} up master hub type veth peer eth0 netns {holder.pid}")
        steps = "link set lo up", f"address add {self.ip}/24 dev eth0", "link set eth0 up"
        _ip(*steps, prefix=self._inside)

    @property
    def enter(self) -> Callable[[], None]:
        """A function that moves the calling process into this namespace."""
        return partial(_enter, self._namespace)

    @contextmanager
    def partitioned(self) -> Iterator[None]:
        subprocess.run([*self._inside, "nft", "-f-"], input=_DROP_ALL, text=True, check=True)
        try:
            yield
        finally:
            subprocess.run([*self._inside, "nft", "flush", "ruleset"], check=True)

    @contextmanager
    def delayed(self, milliseconds: int) -> Iterator[None]:
        """Delays both directions, with VDE's wirefilter, since not all kernels have netem."""
        link, side, near, far = (f"{name}{self._number}" for name in ("host", "side", "a", "b"))
        switch = self._folder / f"switch-{time.monotonic_ns()}"
        _ip(
            f"link add {side} up type bridge",
            *(f"tuntap add {tap} mode tap" for tap in (near, far)),
            f"link set {near} up master {side}",
            f"link set {far} up master hub",
        )
        with _running("vde_switch", "--hub", "--tap", near, "--sock", str(switch)) as hub:
            # The socket's file appears before the switch listens, and wirefilter tries only once.
            _wait(hub, partial(_listens, switch / "ctl"))
            plugs = f"{switch}:tap://{far}"
            with _running("wirefilter", "-v", plugs, "-d", str(milliseconds)) as wirefilter:
                _wait(wirefilter, partial(_has_carrier, far))
                _ip(f"link set {link} master {side}")
                try:
                    yield
                finally:
                    _ip(f"link set {far} nomaster", f"link set {link} master hub")
        _ip(*(f"link delete {each}" for each in (side, near, far)))


@contextmanager
def _running(*command: str) -> Iterator[subprocess.Popen[bytes]]:
    """These programs also exit when their stdin closes, so none outlives this process."""
    with (
        tempfile.TemporaryFile() as log,
        subprocess.Popen(command, stdin=subprocess.PIPE, stdout=log, stderr=log) as process,
    ):
        try:
            yield process
        finally:
            status = process.poll()
            process.kill()
            if status is not None:
                log.seek(0)
                said = log.read().decode(errors="replace")
                raise click.ClickException(f"{command[0]} ended with status {status}:\n{said}")


def _wait(process: subprocess.Popen[bytes], is_ready: Callable[[], bool]) -> None:
    while process.poll() is None and not is_ready():
        time.sleep(0.01)


def _listens(path: Path) -> bool:
    with socket.socket(socket.AF_UNIX) as probe:
        return probe.connect_ex(str(path)) == 0


def _has_carrier(tap: str) -> bool:
    """A tap has one while a program holds it open."""
    return "LOWER_UP" in subprocess.check_output(["ip", "link", "show", tap], text=True)


def _ip(*commands: str, prefix: tuple[str, ...] = ()) -> None:
    subprocess.run([*prefix, "ip", "-batch", "-"], input="\n".join(commands), text=True, check=True)


def _enter(namespace: Path) -> None:
    with namespace.open() as file:
        _call_libc("setns", file.fileno(), _CLONE_NEWNET)


def _call_libc(name: str, *arguments: int) -> None:
    """`os` has these only from Python 3.12 on."""
    if getattr(ctypes.CDLL(None, use_errno=True), name)(*arguments):
        raise OSError(ctypes.get_errno(), f"{name}: {os.strerror(ctypes.get_errno())}")
