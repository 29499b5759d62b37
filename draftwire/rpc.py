"""gRPC servers and channels, with the defaults that would bite a long-lived stream changed."""

import socket
from collections.abc import Callable
from typing import Any, TypeAlias

import grpc
from google.protobuf.descriptor import ServiceDescriptor
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from draftwire.errors import StartupError

Context: TypeAlias = "grpc.aio.ServicerContext[Any, Any]"

WORKER_MESSAGE_BYTES = 64 << 20
_STOP_GRACE_SECONDS = 0.5

# A peer that vanishes without closing its socket is noticed within 15 seconds.
_KEEPALIVE = [
    ("grpc.keepalive_time_ms", 5_000),
    ("grpc.keepalive_timeout_ms", 10_000),
    ("grpc.http2.ping_timeout_ms", 10_000),
    ("grpc.http2.max_pings_without_data", 0),
]


def join_address(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def worker_channel(address: str) -> grpc.aio.Channel:
    options = [
        *_KEEPALIVE,
        ("grpc.max_receive_message_length", WORKER_MESSAGE_BYTES),
        ("grpc.initial_reconnect_backoff_ms", 200),
        ("grpc.max_reconnect_backoff_ms", 1_000),
        ("grpc.dns_min_time_between_resolutions_ms", 1_000),
        ("grpc.enable_http_proxy", 0),
    ]
    return grpc.aio.insecure_channel(address, options)


def require_free_port(host: str, port: int) -> None:
    """gRPC's own failure to bind names no cause, and writes to stderr besides."""
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        socket.create_server((host, port), family=family).close()
    except OSError as error:
        cause = str(error.strerror).partition(" (while")[0]
        raise StartupError(f"cannot listen on {join_address(host, port)}: {cause}") from error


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
                *_KEEPALIVE,
                ("grpc.http2.min_ping_interval_without_data_ms", 1_000),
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

    async def start(self, host: str, port: int) -> str:
        """Listens, and returns the address. Port 0 takes any free port."""
        require_free_port(host, port)
        bound_port = self._server.add_insecure_port(join_address(host, port))
        await self.set_serving(False)
        await self._server.start()
        return join_address(host, bound_port)

    async def set_serving(self, serving: bool) -> None:
        statuses = health_pb2.HealthCheckResponse
        for name in ("", self._service_name):
            await self._health.set(name, statuses.SERVING if serving else statuses.NOT_SERVING)

    async def stop(self) -> None:
        await self._health.enter_graceful_shutdown()
        await self._server.stop(_STOP_GRACE_SECONDS)
