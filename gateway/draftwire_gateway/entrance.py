"""What both fronts do before the request path: wait for a gateway, and open a request's span."""

import asyncio
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

from opentelemetry import propagate
from opentelemetry.trace import Span, SpanKind, StatusCode

from draftwire.tracing import Tracing
from draftwire_gateway.errors import RequestError, Unavailable
from draftwire_gateway.gateway import Gateway


class Entrance:
    """The fronts listen before the target has answered, and so before there is a gateway."""

    def __init__(self, tracing: Tracing) -> None:
        self._tracer = tracing.tracer
        self._gateway: Gateway | None = None

    def open(self, gateway: Gateway) -> None:
        self._gateway = gateway

    @property
    def gateway(self) -> Gateway:
        if self._gateway is None:
            raise Unavailable("the gateway is waiting for its target")
        return self._gateway

    @contextmanager
    def span(self, headers: Mapping[str, str | bytes]) -> Iterator[Span]:
        """One request's span, in the caller's trace if the headers name one."""
        span = self._tracer.start_span("generate", propagate.extract(headers), SpanKind.SERVER)
        try:
            yield span
        except RequestError as error:
            # The status alone, since the message may quote the prompt.
            span.set_status(StatusCode.ERROR, error.grpc_status.name)
            raise
        except asyncio.CancelledError:  # By the client, or by its deadline.
            span.set_attribute("draftwire.cancelled", True)
            raise
        finally:
            span.end()
