"""`draftwire target`, `draft` and `gateway`: one service each."""

from contextlib import AbstractAsyncContextManager
from functools import partial
from typing import Any

import click

from draftwire.tracing import Tracing
from draftwire_cli import flags
from draftwire_cli.lifecycle import run_service
from draftwire_engine.options import EngineOptions
from draftwire_gateway.options import GatewayOptions

# With no default, gateways that differ only in --grpc-port can share a machine.
http_port_flag = flags.flag(
    "--port", "Port for HTTP; 0 takes any. Default: 8000, or any if that is busy.", type=flags.PORT
)


@click.command()
@click.argument("model")
@flags.host_flag
@flags.flag("--port", "Port for gateways; 0 takes any.", type=flags.PORT, default=50052)
@flags.engine_flags
@flags.target_flags
def target(host: str, port: int, **values: Any) -> None:
    """Run a target service for MODEL, a hub id or a folder."""

    def serving(tracing: Tracing) -> AbstractAsyncContextManager[str]:
        from draftwire_target import service
        from draftwire_target.loading import TargetOptions

        values["engine"] = flags.options_from(EngineOptions, values)
        options = flags.options_from(TargetOptions, values)
        return service.serving(options, host, port, tracing)

    run_service("target", serving)


@click.command()
@click.argument("drafter", default="ngram")
@flags.host_flag
@flags.flag("--port", "Port for gateways; 0 takes any.", type=flags.PORT, default=50053)
@flags.flag("--target-model", "For a head, which is checked against it and borrows its tensors.")
@flags.share_flag
@flags.engine_flags
def draft(
    drafter: str,
    host: str,
    port: int,
    target_model: str | None,
    share_recycled_tokens: bool,
    **values: Any,
) -> None:
    """Run a draft service for DRAFTER: a hub id, a folder, or ngram."""
    if drafter == flags.NO_DRAFT:
        raise click.UsageError("to decode plainly, start the gateway without --draft-address")
    flags.check_sharing(drafter, share_recycled_tokens)

    def serving(tracing: Tracing) -> AbstractAsyncContextManager[str]:
        from draftwire_draft import drafters, service

        options = flags.options_from(EngineOptions, values)
        load = partial(
            drafters.load_drafter,
            drafter,
            options,
            target_model=target_model,
            share_recycled_tokens=share_recycled_tokens,
        )
        return service.serving(load, host, port, tracing)

    run_service("draft", serving)


@click.command()
@flags.flag("--target-address", "The target service's HOST:PORT.", required=True)
@flags.flag("--draft-address", "The draft service's HOST:PORT. Without one, decoding is plain.")
@flags.host_flag
@http_port_flag
@flags.grpc_port_flag
@flags.gateway_flags
@flags.flag(
    "--target-timeout",
    "Seconds that requests wait for a lost target.",
    type=flags.Number(0, 3600),
    default=GatewayOptions.target_timeout,
)
def gateway(host: str, port: int | None, grpc_port: int, **values: Any) -> None:
    """Run a gateway in front of a target and a drafter."""

    def serving(tracing: Tracing) -> AbstractAsyncContextManager[tuple[str, str]]:
        from draftwire_gateway import service

        options = flags.options_from(GatewayOptions, values)
        return service.serving(options, host, grpc_port, port, tracing)

    run_service("gateway", serving)
