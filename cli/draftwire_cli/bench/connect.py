"""Picks the protocol by the address."""

from contextlib import AbstractAsyncContextManager

from draftwire_cli.bench import over_grpc
from draftwire_cli.bench.server import Access, Server


def is_http(address: str) -> bool:
    return address.lower().startswith(("http://", "https://"))


def connect(access: Access) -> AbstractAsyncContextManager[Server]:
    if not is_http(access.address):
        return over_grpc.connect(access)
    from draftwire_cli.bench import over_http  # aiohttp would slow every command's start.

    return over_http.connect(access)
