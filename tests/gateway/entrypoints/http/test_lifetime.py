"""Clients, targets and gateways that come and go."""

import asyncio
import json
import time

import httpx
import pytest
from openai.types.responses import ResponseFailedEvent
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

from draftwire.rpc import Endpoint
from draftwire.tracing import Tracing
from draftwire_gateway import service
from draftwire_gateway.entrypoints.http.openai import choices
from draftwire_gateway.options import GatewayOptions
from tests.support.drafters import Watched
from tests.support.http import error_of, events, named_events, post_and_hold
from tests.support.processes import free_port
from tests.support.services import HOST, eventually

PATH = "/v1/completions"
LONG = {"prompt": "fox", "max_tokens": 400}
TRACE_ID, SPAN_ID = "0123456789abcdef" * 2, "0123456789abcdef"


@pytest.fixture
def held(services):
    """A drafter that holds up every round in which it is asked, until the test ends."""
    drafter = Watched()
    drafter.gate.clear()
    running = services.draft(drafter)
    running.drafter = drafter
    yield running
    drafter.gate.set()


@pytest.fixture
def traced(monkeypatch):
    monkeypatch.setenv("OTEL_BSP_SCHEDULE_DELAY", "20")
    exporter = InMemorySpanExporter()

    def spans():
        return [span for span in exporter.get_finished_spans() if span.name == "generate"]

    return Tracing("gateway", exporter), spans


@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_leaves_cancels_its_generations(services, target, held, traced, stream):
    tracing, spans = traced
    client = services.gateway(target, held, tracing=tracing, num_speculative_tokens=2)
    with post_and_hold(client.url, PATH, {**LONG, "prompt": ["fox", "dog"], "stream": stream}):
        eventually(lambda: held.drafter.calls)
    eventually(lambda: len(spans()) == 2)
    assert all(span.attributes["draftwire.cancelled"] for span in spans())
    held.drafter.gate.set()
    eventually(lambda: client.info().running_requests + client.info().waiting_requests == 0)


def test_a_request_continues_its_callers_trace(services, target, traced):
    tracing, spans = traced
    client = services.gateway(target, tracing=tracing)
    headers = {"traceparent": f"00-{TRACE_ID}-{SPAN_ID}-01"}
    httpx.post(client.url + PATH, json={"prompt": "fox", "max_tokens": 3}, headers=headers)
    client.generate("fox", max_tokens=3).wait()
    eventually(lambda: len(spans()) == 2)
    ours, grpcs = spans()
    assert (ours.context.trace_id, ours.parent.span_id) == (int(TRACE_ID, 16), int(SPAN_ID, 16))
    unnamed = {"draftwire.request_id": ""}
    assert (ours.kind, dict(ours.attributes) | unnamed) == (
        grpcs.kind,
        dict(grpcs.attributes) | unnamed,
    )


def test_a_full_queue_is_429_even_for_a_stream(services, target, held):
    client = services.gateway(
        target, held, num_speculative_tokens=2, max_num_seqs=1, max_waiting_requests=1
    )
    with post_and_hold(client.url, PATH, LONG):
        eventually(lambda: held.drafter.calls)
        with post_and_hold(client.url, PATH, LONG):
            eventually(lambda: client.info().waiting_requests)
            response = httpx.post(client.url + PATH, json={**LONG, "stream": True})
    assert error_of(response, 429)["type"] == "rate_limit_error"


def test_a_gateway_that_stops_says_so_at_once(services, target, held):
    client = services.gateway(target, held, num_speculative_tokens=2)
    with (
        httpx.stream("POST", client.url + PATH, json={**LONG, "stream": True}) as streamed,
        post_and_hold(client.url, PATH, LONG) as whole,
    ):
        eventually(lambda: client.info().running_requests + client.info().waiting_requests == 2)
        started = time.monotonic()
        client.stop_gateway()
        assert time.monotonic() - started < 5
        streamed.read()
        assert events(streamed)[-1]["error"]["message"] == "the gateway is stopping"
        assert whole.recv(12) == b"HTTP/1.1 503"


def test_an_agents_stream_fails_in_its_own_apis_shape(services, target, held):
    client = services.gateway(target, held, num_speculative_tokens=2)
    turns, url = [{"role": "user", "content": "fox"}], f"{client.url}/v1"
    body = {"messages": turns, "max_tokens": 400, "stream": True}
    with (
        httpx.stream("POST", f"{url}/messages", json=body) as messages,
        httpx.stream(
            "POST", f"{url}/responses", json={"input": turns, "stream": True}
        ) as responses,
    ):
        client.stop_gateway()
        messages.read()
        responses.read()
    error = {"type": "overloaded_error", "message": "the gateway is stopping"}
    assert named_events(messages)[-1] == {"type": "error", "error": error}
    failed = ResponseFailedEvent.model_validate(named_events(responses)[-1]).response
    assert (failed.error.code, failed.error.message) == ("server_error", error["message"])


def test_health_follows_the_target(services, loop, tiny):
    target_port, port = free_port(), free_port()
    options = GatewayOptions(target_addresses=[f"{HOST}:{target_port}"], target_timeout=0)
    stop = asyncio.Event()

    async def serve():
        async with service.serving(options, Endpoint(HOST, 0), port, Tracing("gateway")):
            await stop.wait()

    ended = asyncio.run_coroutine_threadsafe(serve(), loop)
    transport = httpx.HTTPTransport(retries=5)
    with httpx.Client(base_url=f"http://{HOST}:{port}", transport=transport) as web:
        assert "waiting" in error_of(web.get("/health"), 503)["message"]
        error_of(web.post(PATH, json=LONG), 503)
        target = services.target(tiny, port=target_port)
        eventually(lambda: web.get("/health").status_code == 200)
        target.stop()
        eventually(lambda: web.get("/health").status_code == 503)
        assert error_of(web.post(PATH, json=LONG), 503)["type"] == "server_error"
    loop.call_soon_threadsafe(stop.set)
    ended.result(30)


def test_a_bug_is_a_500_that_quotes_nothing(web, monkeypatch):
    def broken(*_):
        raise RuntimeError("secret")

    monkeypatch.setattr(choices.TextChoice, "piece", broken)
    error = error_of(web.post(PATH, json={"prompt": "fox"}), 500)
    assert events(web.post(PATH, json={"prompt": "fox", "stream": True})) == [{"error": error}]
    assert "secret" not in json.dumps(error)
