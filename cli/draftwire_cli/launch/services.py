"""`draftwire target`, `draft` and `gateway`: one service each."""

from contextlib import AbstractAsyncContextManager
from functools import partial
from pathlib import Path
from typing import Any

import click

from draftwire.rpc import Endpoint, Service
from draftwire.tracing import Tracing
from draftwire_cli.flags import common as flags
from draftwire_cli.flags import security
from draftwire_cli.flags.command import VllmCommand
from draftwire_cli.flags.types import Number
from draftwire_cli.launch.adapters import with_base
from draftwire_cli.launch.footprint import prepare_worker
from draftwire_cli.launch.lifecycle import run_service, show_request_log
from draftwire_cli.launch.revisions import remember_revision
from draftwire_draft.names import AUTO, NGRAM
from draftwire_engine.options import EngineOptions
from draftwire_gateway.options import GatewayOptions

service_flags = flags.together(
    flags.drain_flag, security.mtls_flags, flags.log_level_flag("info"), flags.config_flag
)


@click.command(cls=VllmCommand)
@click.argument("model")
@flags.host_flag
@flags.flag("--port", "Port for gateways; 0 takes any.", type=flags.PORT, default=50052)
@flags.flag(
    "--revision-file",
    "Keeps the commit that --revision first named, so that a restart loads the same one.",
    type=click.Path(dir_okay=False, writable=True, path_type=Path),
)
@flags.engine_flags
@flags.target_flags
@flags.weights_path_flag
@flags.watchdog_flag
@service_flags
def target(host: str, port: int, revision_file: Path | None, **values: Any) -> None:
    """Run a target service for MODEL, a hub id or a folder."""
    endpoint = Endpoint(host, port, security.mutual_tls(values))

    def serving(tracing: Tracing) -> AbstractAsyncContextManager[Service]:
        prepare_worker()
        from draftwire_target import service
        from draftwire_target.startup.loading import TargetOptions

        values.update(with_base(values))
        if revision_file:
            model, revision = values["model"], values["revision"]
            values["revision"] = remember_revision(model, revision, revision_file)
        values["engine"] = flags.options_from(EngineOptions, values)
        options = flags.options_from(TargetOptions, values)
        return service.serving(options, endpoint, tracing, values["watchdog_timeout"])

    run_service("target", serving, values["drain_timeout"], values["log_level"])


@click.command(cls=VllmCommand)
@click.argument("drafter", default=AUTO)
@flags.host_flag
@flags.flag("--port", "Port for gateways; 0 takes any.", type=flags.PORT, default=50053)
@flags.flag("--target-model", "The model to draft for. auto, mtp and heads need it.")
@flags.flag("--target-revision", "The branch, tag or commit of --target-model. Default: main.")
@flags.flag("--target-hf-overrides", "The --hf-overrides of that target.", **flags.JSON_OBJECT)
@flags.share_flag
@flags.weights_path_flag
@flags.engine_flags
@flags.watchdog_flag
@service_flags
def draft(drafter: str, host: str, port: int, target_model: str | None, **values: Any) -> None:
    """Run a draft service for DRAFTER: a hub id, a folder, mtp or ngram.

    The default, auto, finds one for --target-model.
    """
    if drafter == flags.NO_DRAFT:
        raise click.UsageError("to decode plainly, give the gateway --num-speculative-tokens 0")
    flags.check_revision("--revision", values["revision"], drafter)
    flags.check_revision("--target-revision", values["target_revision"], target_model)
    endpoint = Endpoint(host, port, security.mutual_tls(values))

    def serving(tracing: Tracing) -> AbstractAsyncContextManager[Service]:
        if drafter != NGRAM:
            prepare_worker()
        from draftwire_draft import auto, drafters, service

        options = flags.options_from(EngineOptions, values)
        load = (
            partial(auto.load_chosen_draft, target_model, options)
            if drafter == AUTO
            else partial(drafters.load_drafter, drafter, options, target_model=target_model)
        )
        timeout, allowed_path = values["watchdog_timeout"], values["allowed_weights_path"]
        return service.serving(load, endpoint, tracing, timeout, allowed_path)

    run_service("draft", serving, values["drain_timeout"], values["log_level"])


@click.command(cls=VllmCommand)
@flags.flag(
    "--target-address",
    "A target, or a name that resolves to several. Repeat for more.",
    to="target_addresses",
    required=True,
    **flags.ADDRESSES,
)
@flags.flag(
    "--draft-address",
    "A drafter, in the same form. Without one, it drafts as ngram does.",
    to="draft_addresses",
    **flags.ADDRESSES,
)
@flags.host_flag
@flags.http_port_flag
@flags.grpc_port_flag
@flags.gateway_flags
@flags.weights_path_flag
@flags.gateway_seed_flag
@flags.log_requests_flag
@flags.flag(
    "--target-timeout",
    "Seconds that requests wait when no target is left; inf for no limit.",
    type=Number(0),
    default=GatewayOptions.target_timeout,
)
@security.front_flags
@flags.cors_flags
@service_flags
def gateway(host: str, port: int, grpc_port: int, **values: Any) -> None:
    """Run a gateway in front of targets and drafters."""
    endpoint = Endpoint(host, grpc_port, security.front_tls(values))
    values["worker_tls"] = security.mutual_tls(values)
    show_request_log(values["enable_log_requests"])

    def serving(tracing: Tracing) -> AbstractAsyncContextManager[Service]:
        from draftwire_gateway import service

        return service.serving(flags.options_from(GatewayOptions, values), endpoint, port, tracing)

    run_service("gateway", serving, values["drain_timeout"], values["log_level"])
