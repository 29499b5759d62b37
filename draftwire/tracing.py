"""OpenTelemetry set-up from the standard OTEL_* variables, and spans built from recorded times."""

import os
import re
import sys
import time
from collections.abc import Iterator, Mapping, Sequence

from opentelemetry import trace
from opentelemetry.context import Context
from opentelemetry.sdk.resources import SERVICE_NAME, OTELResourceDetector, Resource
from opentelemetry.sdk.trace import ReadableSpan, TracerProvider
from opentelemetry.sdk.trace.export import (
    BatchSpanProcessor,
    ConsoleSpanExporter,
    SpanExporter,
    SpanExportResult,
)
from opentelemetry.sdk.trace.id_generator import RandomIdGenerator
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from draftwire.errors import StartupError

Attributes = Mapping[str, str | bool | int | float]

# The default of 10 seconds would hold up every exit while the collector is down.
_EXPORT_TIMEOUT_SECONDS = 2
_BACKOFF_SECONDS = 5


class _PresetIds(RandomIdGenerator):
    """Lets a span that is built after the fact have the id that its children already refer to."""

    preset: int | None = None

    def generate_span_id(self) -> int:
        span_id, self.preset = self.preset, None
        return span_id or super().generate_span_id()


class _BackoffExporter(SpanExporter):
    """Drops spans for a while after a failure. Encoding them for each retry takes the GIL."""

    def __init__(self, exporter: SpanExporter) -> None:
        self._exporter = exporter
        self._retry_at = 0.0

    def export(self, spans: Sequence[ReadableSpan]) -> SpanExportResult:
        if time.monotonic() < self._retry_at:
            return SpanExportResult.FAILURE
        if (result := self._exporter.export(spans)) is SpanExportResult.FAILURE:
            self._retry_at = time.monotonic() + _BACKOFF_SECONDS
        return result

    def shutdown(self) -> None:
        self._exporter.shutdown()


class Tracing:
    """One service's tracer, for use from its event loop. With no exporter it does nothing."""

    def __init__(self, service: str, *exporters: SpanExporter) -> None:
        self._ids = _PresetIds()
        self._provider: TracerProvider | None = None
        self.tracer: trace.Tracer = trace.NoOpTracer()
        if exporters:
            named = Resource.create({SERVICE_NAME: f"draftwire-{service}"})
            resource = named.merge(OTELResourceDetector().detect())
            self._provider = TracerProvider(resource=resource, id_generator=self._ids)
            for exporter in exporters:
                self._provider.add_span_processor(BatchSpanProcessor(_BackoffExporter(exporter)))
            self.tracer = self._provider.get_tracer("draftwire")

    @property
    def is_enabled(self) -> bool:
        return self._provider is not None

    def new_span_id(self) -> int:
        return self._ids.generate_span_id()

    def record(
        self,
        name: str,
        parent: Context,
        start_ns: int,
        end_ns: int,
        attributes: Attributes,
        *,
        span_id: int | None = None,
    ) -> Context:
        """Exports a span that is already over. Returns the context for its children."""
        self._ids.preset = span_id
        span = self.tracer.start_span(name, parent, attributes=attributes, start_time=start_ns)
        self._ids.preset = None  # A span that is not sampled may leave it unused.
        span.end(end_ns)
        return trace.set_span_in_context(span)

    def shutdown(self) -> None:
        """Sends what is queued. It blocks, so call it off the event loop."""
        if self._provider:
            self._provider.shutdown()


def parse_traceparent(traceparent: str) -> Context:
    return TraceContextTextMapPropagator().extract({"traceparent": traceparent})


def format_traceparent(trace_id: int, span_id: int) -> str:
    return f"00-{trace_id:032x}-{span_id:016x}-01"


def next_traceparent(traceparent: str) -> str:
    """Adds one to the span id. Returns an empty string unless the trace is sampled."""
    parts = re.fullmatch("00-([0-9a-f]{32})-([0-9a-f]{16})-01", traceparent)
    return format_traceparent(int(parts[1], 16), int(parts[2], 16) + 1) if parts else ""


def _otlp_setting(name: str) -> str | None:
    return os.getenv(f"OTEL_EXPORTER_OTLP_TRACES_{name}") or os.getenv(f"OTEL_EXPORTER_OTLP_{name}")


def exporters_from_environment() -> Iterator[SpanExporter]:
    # Unlike the SDK's default, nothing is sent anywhere until a variable asks for it.
    kinds = os.getenv("OTEL_TRACES_EXPORTER") or ("otlp" if _otlp_setting("ENDPOINT") else "none")
    for kind in map(str.strip, kinds.lower().split(",")):
        if kind == "otlp":
            yield _otlp_exporter()
        elif kind == "console":
            yield ConsoleSpanExporter(out=sys.stderr)
        elif kind != "none":
            raise StartupError(f"OTEL_TRACES_EXPORTER takes otlp, console and none, not {kind!r}")


def _otlp_exporter() -> SpanExporter:
    timeout = None if _otlp_setting("TIMEOUT") else _EXPORT_TIMEOUT_SECONDS
    protocol = _otlp_setting("PROTOCOL") or "grpc"
    match protocol.strip().lower():
        case "grpc":
            from opentelemetry.exporter.otlp.proto.grpc import trace_exporter as over_grpc

            return over_grpc.OTLPSpanExporter(timeout=timeout)
        case "http/protobuf":
            from opentelemetry.exporter.otlp.proto.http import trace_exporter as over_http

            return over_http.OTLPSpanExporter(timeout=timeout)
    raise StartupError(
        f"OTEL_EXPORTER_OTLP_PROTOCOL must be grpc or http/protobuf, not {protocol!r}"
    )
