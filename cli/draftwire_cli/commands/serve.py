"""`draftwire serve`: all three services."""

from contextlib import suppress
from typing import Any

import click

from draftwire_cli.flags import common as flags
from draftwire_cli.flags import security
from draftwire_cli.flags.command import VllmCommand
from draftwire_cli.launch.cluster import Cluster, Terminated
from draftwire_cli.launch.lifecycle import configure_logging, log_ready


@click.command(cls=VllmCommand)
@click.argument("model")
@flags.host_flag
@flags.http_port_flag
@flags.grpc_port_flag
@flags.cluster_flags
@security.front_flags
@flags.cors_flags
@flags.drain_flag
@flags.gateway_seed_flag
@flags.log_level_flag("info")
@flags.log_requests_flag
def serve(**values: Any) -> None:
    """Serve MODEL, a hub id or a folder, from three processes."""
    configure_logging("serve", values["log_level"])
    security.front_tls(values)  # A bad certificate should fail before the model loads.
    with (
        suppress(KeyboardInterrupt, Terminated),
        Cluster(values, restart_workers=True) as cluster,
    ):
        log_ready(cluster.address, cluster.url)
        with suppress(Terminated):
            cluster.wait()
        cluster.drain()
