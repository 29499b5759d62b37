"""The gateway's gRPC service."""

import asyncio
from contextlib import aclosing

import grpc
from opentelemetry import propagate
from opentelemetry.trace import SpanKind, StatusCode

from draftwire.rpc import Context
from draftwire.tracing import Tracing
from draftwire.v1 import gateway_pb2, gateway_pb2_grpc
from draftwire_gateway.errors import (
    InvalidRequest,
    Overloaded,
    RequestError,
    TargetFailure,
    Unavailable,
)
from draftwire_gateway.gateway import Gateway

_STATUSES = {
    InvalidRequest: grpc.StatusCode.INVALID_ARGUMENT,
    Overloaded: grpc.StatusCode.RESOURCE_EXHAUSTED,
    Unavailable: grpc.StatusCode.UNAVAILABLE,
    TargetFailure: grpc.StatusCode.INTERNAL,
}
# Details travel in a header, and a template's error can quote a whole message.
_MAX_DETAIL_LENGTH = 500


class GatewayServicer(gateway_pb2_grpc.GatewayServiceServicer):
    def __init__(self, tracing: Tracing) -> None:
        self._tracer = tracing.tracer
        self.gateway: Gateway | None = None

    async def Info(
        self, request: object, context: Context
    ) -> gateway_pb2.GatewayServiceInfoResponse:
        return (await self._ready_gateway(context)).info()

    async def Generate(self, request: gateway_pb2.GenerateRequest, context: Context) -> None:
        gateway = await self._ready_gateway(context)
        caller = propagate.extract(dict(context.invocation_metadata() or ()))
        span = self._tracer.start_span("generate", caller, SpanKind.SERVER)
        try:
            async with aclosing(gateway.generate(request, span)) as events:
                async for event in events:
                    await context.write(event)
        except RequestError as error:
            status = _STATUSES[type(error)]
            # The status alone, since the message may quote the prompt.
            span.set_status(StatusCode.ERROR, status.name)
            await context.abort(status, str(error)[:_MAX_DETAIL_LENGTH])
        except asyncio.CancelledError:  # By the client, or by its deadline.
            span.set_attribute("draftwire.cancelled", True)
            raise
        finally:
            span.end()

    async def _ready_gateway(self, context: Context) -> Gateway:
        if self.gateway is None:
            await context.abort(
                grpc.StatusCode.UNAVAILABLE, "the gateway is waiting for its target"
            )
        return self.gateway
