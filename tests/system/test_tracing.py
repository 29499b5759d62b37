"""One trace through three real processes, into a real OTLP receiver."""

import time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import grpc
import pytest
from opentelemetry import trace
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2, trace_service_pb2_grpc
from opentelemetry.sdk.trace.export import SpanExportResult
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

from draftwire import Client, DraftwireError
from draftwire.tracing import Tracing
from tests.support.processes import free_port
from tests.support.services import eventually

SECRET = "the quick brown secret"


class Receiver(trace_service_pb2_grpc.TraceServiceServicer):
    def __init__(self):
        self.spans = []
        self.raw = b""

    def Export(self, request, context):
        self.raw += request.SerializeToString()
        for resource in request.resource_spans:
            service = values(resource.resource)["service.name"]
            self.spans += [
                (service, span) for scope in resource.scope_spans for span in scope.spans
            ]
        return trace_service_pb2.ExportTraceServiceResponse()


def values(message):
    return {a.key: getattr(a.value, a.value.WhichOneof("value")) for a in message.attributes}


@pytest.fixture
def receiver():
    receiver, server = Receiver(), grpc.server(ThreadPoolExecutor(1))
    trace_service_pb2_grpc.add_TraceServiceServicer_to_server(receiver, server)
    receiver.endpoint = f"http://127.0.0.1:{server.add_insecure_port('127.0.0.1:0')}"
    server.start()
    yield receiver
    server.stop(0)


def caller(trace_id, *, sampled):
    context = trace.SpanContext(trace_id, 0xCA11E2, True, trace.TraceFlags(sampled))
    return trace.use_span(trace.NonRecordingSpan(context))


def test_one_trace_continues_the_callers_through_all_three(start, receiver, tiny, tiny_draft):
    env = {"OTEL_EXPORTER_OTLP_ENDPOINT": receiver.endpoint, "OTEL_TRACES_EXPORTER": "none, otlp"}
    patient = ["--draft-timeout=30", "--num-speculative-tokens=4"]
    serve = start("serve", tiny, "--draft", tiny_draft, "--grpc-port=0", *patient, env=env)
    with Client(serve.address) as client:
        with caller(0xDEAD, sampled=False):
            client.generate(SECRET, max_tokens=20).wait()
        with caller(0xBEEF, sampled=True):
            counts = client.generate(SECRET, max_tokens=20).wait().finish.speculation
    serve.terminate()
    assert serve.wait() == 0

    assert {int.from_bytes(span.trace_id) for _, span in receiver.spans} == {0xBEEF}
    assert b"secret" not in receiver.raw
    names = {span.span_id: span.name for _, span in receiver.spans} | {
        (0xCA11E2).to_bytes(8): "caller"
    }
    assert {
        (service, names[span.parent_span_id], span.name) for service, span in receiver.spans
    } == {
        ("draftwire-gateway", "caller", "generate"),
        ("draftwire-gateway", "generate", "queue"),
        ("draftwire-gateway", "generate", "round"),
        ("draftwire-gateway", "round", "propose"),
        ("draftwire-gateway", "round", "verify"),
        ("draftwire-draft", "propose", "draft.propose"),
        ("draftwire-target", "verify", "target.verify"),
    }
    rounds = [values(span) for _, span in receiver.spans if span.name == "round"]
    assert len(rounds) == counts.rounds
    assert sum(each["draftwire.proposed_tokens"] for each in rounds) == counts.proposed_draft_tokens
    assert sum(each["draftwire.accepted_tokens"] for each in rounds) == counts.accepted_draft_tokens
    for hop in (span for _, span in receiver.spans if span.name in ("propose", "verify")):
        assert values(hop)["draftwire.compute_ms"] > 0
        assert values(hop)["draftwire.wire_ms"] > 0


def test_a_fallback_names_its_reason_and_an_error_quotes_no_prompt(services, target, monkeypatch):
    monkeypatch.setenv("OTEL_BSP_SCHEDULE_DELAY", "20")
    exporter = InMemorySpanExporter()
    absent = SimpleNamespace(address=f"127.0.0.1:{free_port()}")
    client = services.gateway(target, absent, tracing=Tracing("gateway", exporter))
    client.generate("fox", max_tokens=3).wait()
    with pytest.raises(DraftwireError, match=SECRET):
        client.generate([{"role": "robot", "content": SECRET}]).wait()

    spans = eventually(
        lambda: len(exporter.get_finished_spans()) == 9 and exporter.get_finished_spans()
    )
    reasons = [span.attributes.get("draftwire.fallback") for span in spans if span.name == "round"]
    assert reasons == [None, "draft_down", None]
    assert "INVALID_ARGUMENT" in [span.status.description for span in spans]
    assert not any(SECRET in span.to_json() for span in spans)


def test_a_collector_that_fails_is_left_alone_for_a_while(monkeypatch):
    tries, exporter = [], InMemorySpanExporter()
    exporter.export = lambda spans: tries.append(spans[0].name) or SpanExportResult.FAILURE
    tracing, now = Tracing("gateway", exporter), time.monotonic()
    for name, seconds in (("first", 0), ("soon", 4), ("later", 6)):
        clock = SimpleNamespace(monotonic=lambda seconds=seconds: now + seconds)
        monkeypatch.setattr("draftwire.tracing.time", clock)
        tracing.tracer.start_span(name).end()
        tracing._provider.force_flush()
    assert tries == ["first", "later"]
