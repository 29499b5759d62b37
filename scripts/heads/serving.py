"""Runs `draftwire serve` for the length of a block."""

from collections.abc import Iterator
from contextlib import contextmanager

from draftwire import Client
from draftwire_cli.commands.serve import serve
from draftwire_cli.launch.cluster import Cluster


@contextmanager
def serving(model: str, *flags: str) -> Iterator[Client]:
    words = [model, "--port=0", "--grpc-port=0", "--max-model-len=1024", *flags]
    values = serve.make_context("serve", words).params
    with Cluster(values) as cluster, Client(cluster.address) as client:
        yield client
