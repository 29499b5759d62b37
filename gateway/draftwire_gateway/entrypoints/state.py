"""What the gRPC and HTTP servers share: the gateway, and the requests under way."""

import asyncio
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

from opentelemetry import propagate
from opentelemetry.trace import Span, SpanKind, StatusCode

from draftwire.tracing import Tracing
from draftwire_gateway.entrypoints.auth import ApiKeys
from draftwire_gateway.entrypoints.refusals import Refusals
from draftwire_gateway.errors import RequestError, Unavailable
from draftwire_gateway.gateway import Gateway


class ServerState:
    """The servers listen before the target has answered, and so before there is a gateway."""

    def __init__(self, tracing: Tracing, api_keys: ApiKeys) -> None:
        self.api_keys = api_keys
        self.refusals = Refusals()
        self._tracer = tracing.tracer
        self._gateway: Gateway | None = None
        self._requests = 0
        self._request_ended = asyncio.Event()
        self.is_draining = False

    def open(self, gateway: Gateway) -> None:
        self._gateway = gateway
        self.refusals.labels = {"model_name": gateway.model.info.model, "engine": "0"}
        gateway.metrics.registry.register(self.refusals)

    @property
    def gateway(self) -> Gateway:
        if self._gateway is None:
            raise Unavailable("the gateway is waiting for its target")
        return self._gateway

    async def emptied(self) -> None:
        while self._requests:
            self._request_ended.clear()
            await self._request_ended.wait()

    @contextmanager
    def span(self, headers: Mapping[str, str | bytes]) -> Iterator[Span]:
        """Yields one request's span, in the caller's trace if the headers name one."""
        span = self._tracer.start_span("generate", propagate.extract(headers), SpanKind.SERVER)
        self._requests += 1
        try:
            yield span
        except RequestError as error:
            # The message may quote the prompt, so the span gets only the status.
            span.set_status(StatusCode.ERROR, error.grpc_status.name)
            raise
        except asyncio.CancelledError:  # The client cancelled, or its deadline passed.
            span.set_attribute("draftwire.cancelled", True)
            raise
        finally:
            span.end()
            self._requests -= 1
            self._request_ended.set()
