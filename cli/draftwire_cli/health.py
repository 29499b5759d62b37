"""`draftwire health`: a probe for containers."""

import click
import grpc
from grpc_health.v1 import health_pb2, health_pb2_grpc

from draftwire_cli import flags

_TIMEOUT_SECONDS = 3


@click.command()
@flags.address_flag
def health(address: str) -> None:
    """Exit with 0 if the service at --address is serving, and with 1 if not."""
    with grpc.insecure_channel(address, [("grpc.enable_http_proxy", 0)]) as channel:
        check = health_pb2_grpc.HealthStub(channel).Check
        try:
            status = check(health_pb2.HealthCheckRequest(), timeout=_TIMEOUT_SECONDS).status
        except grpc.RpcError as error:
            raise click.ClickException(f"{address} does not answer: {error.code().name}") from error
    if status != health_pb2.HealthCheckResponse.SERVING:
        raise click.ClickException(f"{address} is not serving")
    click.echo("SERVING")
