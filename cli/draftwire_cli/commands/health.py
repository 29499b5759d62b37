"""`draftwire health`: a probe for containers."""

from typing import Any

import click
import grpc
from grpc_health.v1 import health_pb2, health_pb2_grpc

from draftwire_cli.flags import common as flags
from draftwire_cli.flags import security

_TIMEOUT_SECONDS = 3


@click.command()
@flags.address_flag
@security.trust_flags
@flags.flag("--ssl-server-name", "The name on the service's certificate, if not --address's.")
@security.identity_flags
def health(address: str, ssl_server_name: str | None, **values: Any) -> None:
    """Exit with 0 if the service at --address is serving, and with 1 if not."""
    options: list[tuple[str, Any]] = [("grpc.enable_http_proxy", 0)]
    if ssl_server_name:
        options.append(("grpc.default_authority", ssl_server_name))
    if tls := security.client_tls(values):
        channel = grpc.secure_channel(address, tls.channel_credentials(), options)
    else:
        channel = grpc.insecure_channel(address, options)
    with channel:
        check = health_pb2_grpc.HealthStub(channel).Check
        try:
            status = check(health_pb2.HealthCheckRequest(), timeout=_TIMEOUT_SECONDS).status
        except grpc.RpcError as error:
            raise click.ClickException(f"{address} does not answer: {error.details()}") from error
    if status != health_pb2.HealthCheckResponse.SERVING:
        raise click.ClickException(f"{address} is not serving")
    click.echo("SERVING")
