"""Runs `draftwire serve` for the length of a block."""

from collections.abc import Iterator
from contextlib import contextmanager

from draftwire import Client
from draftwire_cli.commands.serve import serve
from draftwire_cli.launch.cluster import Cluster


@contextmanager
def serving(model: str, *flags: str) -> Iterator[Client]:
    values = serve.make_context("serve", [model, "--max-model-len=1024", *flags]).params
    with Cluster(model, "127.0.0.1", 0, values) as cluster, Client(cluster.address) as client:
        yield client
