"""`draftwire serve`: all three services."""

import logging
from contextlib import suppress
from typing import Any

import click

from draftwire_cli import flags
from draftwire_cli.cluster import Cluster, Terminated
from draftwire_cli.lifecycle import configure_logging

logger = logging.getLogger(__name__)


@click.command()
@click.argument("model")
@flags.host_flag
@flags.grpc_port_flag
@flags.cluster_flags
def serve(model: str, host: str, grpc_port: int, **values: Any) -> None:
    """Serve MODEL, a hub id or a folder, from three processes."""
    configure_logging("serve")
    with (
        suppress(KeyboardInterrupt, Terminated),
        Cluster(model, host, grpc_port, values) as cluster,
    ):
        logger.info("ready on %s", cluster.address)
        cluster.supervise()
