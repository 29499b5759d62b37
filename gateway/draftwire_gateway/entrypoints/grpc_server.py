"""The gateway's gRPC service."""

from collections.abc import AsyncIterator
from contextlib import aclosing, asynccontextmanager, closing

from draftwire.channels import DO_NOT_RETRY
from draftwire.rpc import Context
from draftwire.v1 import gateway_pb2, gateway_pb2_grpc
from draftwire_gateway.conversation import Conversation
from draftwire_gateway.entrypoints.state import ServerState
from draftwire_gateway.errors import NoTarget, RequestError, Unavailable

_SERVICE = gateway_pb2.DESCRIPTOR.services_by_name["GatewayService"].full_name


class GatewayServicer(gateway_pb2_grpc.GatewayServiceServicer):
    def __init__(self, state: ServerState) -> None:
        self._state = state

    async def Info(
        self, request: object, context: Context
    ) -> gateway_pb2.GatewayServiceInfoResponse:
        async with self._call("Info", context):
            return self._state.gateway.info()

    async def Generate(self, request: gateway_pb2.GenerateRequest, context: Context) -> None:
        async with self._call("Generate", context) as (headers, key):
            gateway = self._state.gateway
            self._state.api_keys.scope(request, key)
            with self._state.span(headers) as span:
                async with aclosing(gateway.generate(request, span)) as events:
                    async for event in events:
                        await context.write(event)

    async def Converse(
        self, requests: AsyncIterator[gateway_pb2.ConverseRequest], context: Context
    ) -> None:
        async with self._call("Converse", context) as (headers, key):
            salt = ""
            with closing(Conversation(self._state.gateway)) as conversation:
                async for request in requests:
                    if self._state.is_draining:
                        raise Unavailable("the gateway is stopping")
                    # A turn holds all the earlier ones, which must not leave their scope.
                    salt = request.turn.cache_salt = request.turn.cache_salt or salt
                    self._state.api_keys.scope(request.turn, key)
                    with self._state.span(headers) as span:
                        async with aclosing(conversation.answer(request.turn, span)) as events:
                            async for event in events:
                                await context.write(gateway_pb2.ConverseResponse(response=event))

    async def LoadLoraAdapter(
        self, request: gateway_pb2.LoadLoraAdapterRequest, context: Context
    ) -> gateway_pb2.LoadLoraAdapterResponse:
        async with self._call("LoadLoraAdapter", context):
            await self._state.gateway.control.load_adapter(request)
        return gateway_pb2.LoadLoraAdapterResponse()

    async def UnloadLoraAdapter(
        self, request: gateway_pb2.UnloadLoraAdapterRequest, context: Context
    ) -> gateway_pb2.UnloadLoraAdapterResponse:
        async with self._call("UnloadLoraAdapter", context):
            await self._state.gateway.control.unload_adapter(request)
        return gateway_pb2.UnloadLoraAdapterResponse()

    async def UpdateWeights(
        self, request: gateway_pb2.UpdateWeightsRequest, context: Context
    ) -> gateway_pb2.UpdateWeightsResponse:
        async with self._call("UpdateWeights", context):
            await self._state.gateway.control.update_weights(request)
        return gateway_pb2.UpdateWeightsResponse()

    async def PauseGeneration(
        self, request: gateway_pb2.PauseGenerationRequest, context: Context
    ) -> gateway_pb2.PauseGenerationResponse:
        async with self._call("PauseGeneration", context):
            await self._state.gateway.control.pause(request)
        return gateway_pb2.PauseGenerationResponse()

    async def ResumeGeneration(
        self, request: gateway_pb2.ResumeGenerationRequest, context: Context
    ) -> gateway_pb2.ResumeGenerationResponse:
        async with self._call("ResumeGeneration", context):
            await self._state.gateway.control.resume()
        return gateway_pb2.ResumeGenerationResponse()

    async def ResetPrefixCache(
        self, request: gateway_pb2.ResetPrefixCacheRequest, context: Context
    ) -> gateway_pb2.ResetPrefixCacheResponse:
        async with self._call("ResetPrefixCache", context):
            await self._state.gateway.control.reset_prefix_cache()
        return gateway_pb2.ResetPrefixCacheResponse()

    @asynccontextmanager
    async def _call(
        self, method: str, context: Context
    ) -> AsyncIterator[tuple[dict[str, str | bytes], bytes]]:
        """Yields an admitted caller's headers and key, and gives each error its status."""
        headers = dict(context.invocation_metadata() or ())
        try:
            yield headers, self._state.api_keys.check(headers)
        except RequestError as error:
            route = f"/{_SERVICE}/{method}"
            self._state.refusals.refused(route, error.grpc_status.name, error.cause)
            trailers = (DO_NOT_RETRY,) if isinstance(error, NoTarget) else ()
            await context.abort(error.grpc_status, error.detail, trailers)
