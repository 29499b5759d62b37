"""Services of different protocol versions refuse each other."""

import grpc
import pytest

from draftwire.errors import StartupError
from draftwire.worker.version import PROTOCOL_VERSION
from draftwire_draft.service import DraftServicer
from draftwire_gateway.workers import replica
from draftwire_target.service import TargetServicer


@pytest.mark.parametrize("servicer", [TargetServicer, DraftServicer])
def test_a_gateway_refuses_a_worker_that_checks_no_version(services, tiny, monkeypatch, servicer):
    info = servicer.Info

    async def of_version_4(*arguments):
        response = await info(*arguments)
        response.protocol_version = 4
        return response

    monkeypatch.setattr(servicer, "Info", of_version_4)
    with pytest.raises(StartupError, match=f"version 4, and the gateway {PROTOCOL_VERSION}; run"):
        services.gateway(services.target(tiny), services.draft("ngram"))


def test_a_gateway_reports_a_worker_that_refuses_it(services, target, monkeypatch):
    monkeypatch.setattr(replica, "PROTOCOL_VERSION", other := PROTOCOL_VERSION + 1)
    with pytest.raises(StartupError, match=f"cannot use the target at .* the gateway {other}; run"):
        services.gateway(target)


@pytest.mark.parametrize("service", ["Target", "Draft"])
def test_a_worker_refuses_a_gateway_that_sends_no_version(services, target, service):
    address = (target if service == "Target" else services.draft("ngram")).address
    with grpc.insecure_channel(address) as channel, pytest.raises(grpc.RpcError) as raised:
        channel.unary_unary(f"/draftwire.v1.{service}Service/Info")(b"")
    assert raised.value.code() == grpc.StatusCode.FAILED_PRECONDITION
    assert "the gateway an older one; run the same release" in raised.value.details()
