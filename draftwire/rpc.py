"""gRPC servers and channels, with the defaults that would bite a long-lived stream changed."""

import errno
import socket
from collections.abc import Awaitable, Callable
from typing import Any, NamedTuple, TypeAlias

import grpc
from google.protobuf.descriptor import ServiceDescriptor
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from draftwire.channels import QUICK_RECONNECTS, keepalive
from draftwire.errors import StartupError
from draftwire.tls import Tls

Context: TypeAlias = "grpc.aio.ServicerContext[Any, Any]"

WORKER_MESSAGE_BYTES = 64 << 20
NUMERICS_HEADER = "numerics-id"  # See TargetService.Verify.
# gRPC's details travel in a header, and an error can quote a whole file.
MAX_DETAIL_LENGTH = 500
_STOP_GRACE_SECONDS = 0.5
_FOR_EVER_SECONDS = 1e6
_WILDCARDS, _LOOPBACKS = ("0.0.0.0", "::"), ("127.0.0.1", "::1")


class Endpoint(NamedTuple):
    """Where a server listens. Port 0 takes any free one."""

    host: str
    port: int
    tls: Tls | None = None


class Service(NamedTuple):
    """A running service. `drain` turns new work away, and returns when the rest is done."""

    address: str
    drain: Callable[[], Awaitable[None]]
    url: str = ""


def join_address(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def split_address(address: str) -> tuple[str, int]:
    """Raises ValueError unless it is HOST:PORT."""
    host, _, port = address.strip().rpartition(":")
    is_bracketed = host.startswith("[") and host.endswith("]")
    name = host[1:-1] if is_bracketed else host
    is_name = name and not set(name) & set("/, " if is_bracketed else ":/, ")
    if not (is_name and port.isdecimal() and 0 < int(port) < 65536):
        raise ValueError(f"{address!r} is not HOST:PORT.")
    return name, int(port)


def worker_channel(address: str, name: str, tls: Tls | None) -> grpc.aio.Channel:
    """`name` is what resolved to `address`, and so what the worker's certificate must have."""
    options = [
        *keepalive(500, 1_500),
        *QUICK_RECONNECTS,
        ("grpc.max_receive_message_length", WORKER_MESSAGE_BYTES),
        ("grpc.default_authority", name),
        ("grpc.enable_http_proxy", 0),
    ]
    if tls:
        return grpc.aio.secure_channel(address, tls.channel_credentials(), options)
    return grpc.aio.insecure_channel(address, options)


async def refuse(context: Context, error: StartupError) -> None:
    """Fails a call whose files a worker cannot load."""
    await context.abort(grpc.StatusCode.INVALID_ARGUMENT, str(error)[:MAX_DETAIL_LENGTH])


def listen(host: str, port: int) -> socket.socket:
    """Refuses a port on which this host's clients could reach another process."""
    if port:
        _require_no_other_listener(host, port)
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    # As for gRPC, "::" takes IPv4 clients too.
    both = host == "::" and socket.has_dualstack_ipv6()
    try:
        return socket.create_server((host, port), family=family, dualstack_ipv6=both)
    except OSError as error:
        raise _cannot_listen(host, port, error) from error


def _require_no_other_listener(host: str, port: int) -> None:
    """IPv4 and IPv6 have separate ports, and a client of "localhost" may try either first."""
    try:
        found = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
    except (OSError, UnicodeError) as error:
        raise _cannot_listen(host, port, error) from error
    addresses = [str(address[0]) for *_, address in found]
    if not set(addresses).isdisjoint(_WILDCARDS):
        addresses += _WILDCARDS + _LOOPBACKS
    elif not set(addresses).isdisjoint(_LOOPBACKS):
        addresses += _LOOPBACKS
    for address in addresses:
        family = socket.AF_INET6 if ":" in address else socket.AF_INET
        try:
            socket.create_server((address, port), family=family).close()
        except OSError as error:
            if error.errno == errno.EADDRINUSE:  # Other errors, such as no IPv6, are harmless.
                where = "" if address == host else f" at {join_address(address, port)}"
                raise _cannot_listen(host, port, error, where) from error


def _cannot_listen(host: str, port: int, error: Exception, where: str = "") -> StartupError:
    cause = str(getattr(error, "strerror", error)).partition(" (while")[0]
    return StartupError(f"cannot listen on {join_address(host, port)}: {cause}{where}")


def require_free_port(host: str, port: int) -> None:
    """gRPC's own failure to bind names no cause, and writes to stderr besides."""
    listen(host, port).close()


class Server:
    """One service, beside standard health and reflection. It starts out NOT_SERVING."""

    def __init__(
        self,
        service: ServiceDescriptor,
        servicer: object,
        add_servicer: Callable[[Any, Any], None],
        *,
        max_request_bytes: int = WORKER_MESSAGE_BYTES,
    ) -> None:
        self._service_name = service.full_name
        self._server = grpc.aio.server(
            options=[
                *keepalive(5_000, 10_000),
                ("grpc.http2.min_ping_interval_without_data_ms", 100),
                ("grpc.max_receive_message_length", max_request_bytes),
                # Otherwise a second server would silently share the port.
                ("grpc.so_reuseport", 0),
            ]
        )
        self._health = health.aio.HealthServicer()
        add_servicer(servicer, self._server)
        health_pb2_grpc.add_HealthServicer_to_server(self._health, self._server)
        names = [service.full_name, health.SERVICE_NAME, reflection.SERVICE_NAME]
        reflection.enable_server_reflection(names, self._server)

    async def start(self, endpoint: Endpoint) -> str:
        """Listens, and returns the address."""
        host, port, tls = endpoint
        require_free_port(host, port)
        if tls:
            port = self._server.add_secure_port(join_address(host, port), tls.server_credentials())
        else:
            port = self._server.add_insecure_port(join_address(host, port))
        await self.set_serving(False)
        await self._server.start()
        return join_address(host, port)

    async def set_serving(self, serving: bool) -> None:
        statuses = health_pb2.HealthCheckResponse
        for name in ("", self._service_name):
            await self._health.set(name, statuses.SERVING if serving else statuses.NOT_SERVING)

    async def refuse_new_calls(self) -> None:
        """Clients are told to connect elsewhere. Returns when the running calls have ended."""
        await self.stop(_FOR_EVER_SECONDS)

    async def stop(self, grace_seconds: float = _STOP_GRACE_SECONDS) -> None:
        await self._health.enter_graceful_shutdown()
        await self._server.stop(grace_seconds)
