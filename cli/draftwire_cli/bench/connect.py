"""Picks the protocol by the address."""

from contextlib import AbstractAsyncContextManager

from draftwire_cli.bench import over_grpc
from draftwire_cli.bench.server import Server


def is_http(address: str) -> bool:
    return address.lower().startswith(("http://", "https://"))


def connect(address: str, timeout: float | None = None) -> AbstractAsyncContextManager[Server]:
    """`timeout` is in seconds, for the whole of each answer."""
    if not is_http(address):
        return over_grpc.connect(address, timeout)
    from draftwire_cli.bench import over_http  # aiohttp would slow every command's start.

    return over_http.connect(address, timeout)
