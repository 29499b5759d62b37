"""Typed clients for a gateway, blocking and asyncio."""

from functools import partial
from typing import Self, Unpack, cast

import grpc
from opentelemetry import propagate

from draftwire.conversation import AsyncConversation, Conversation
from draftwire.options import Options, Prompt, build_request
from draftwire.streams import AsyncStream, Stream, translated_errors
from draftwire.v1 import gateway_pb2, gateway_pb2_grpc

__all__ = ["DEFAULT_ADDRESS", "AsyncClient", "AsyncStream", "Client", "Options", "Prompt", "Stream"]

DEFAULT_ADDRESS = "127.0.0.1:50051"


class Client:
    """A blocking client, which threads may share."""

    def __init__(self, address: str = DEFAULT_ADDRESS) -> None:
        self._channel = grpc.insecure_channel(address, _channel_options(address))
        self._stub = gateway_pb2_grpc.GatewayServiceStub(self._channel)

    def info(self, *, timeout: float | None = None) -> gateway_pb2.GatewayServiceInfoResponse:
        with translated_errors():
            info = self._stub.Info(gateway_pb2.GatewayServiceInfoRequest(), timeout=timeout)
        return cast(gateway_pb2.GatewayServiceInfoResponse, info)

    def generate(
        self, prompt: Prompt, *, timeout: float | None = None, **options: Unpack[Options]
    ) -> Stream:
        """Starts an answer. `timeout` is in seconds, for the whole of it."""
        request = build_request(prompt, options)
        return Stream(self._stub.Generate(request, timeout=timeout, metadata=_trace_context()))

    def converse(self) -> Conversation:
        return Conversation(partial(self._stub.Converse, metadata=_trace_context()))

    def close(self) -> None:
        self._channel.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class AsyncClient:
    """An asyncio client. Make it on the event loop that will use it."""

    def __init__(self, address: str = DEFAULT_ADDRESS) -> None:
        self._channel = grpc.aio.insecure_channel(address, _channel_options(address))
        self._stub = gateway_pb2_grpc.GatewayServiceStub(self._channel)

    async def info(self, *, timeout: float | None = None) -> gateway_pb2.GatewayServiceInfoResponse:
        with translated_errors():
            info = await self._stub.Info(gateway_pb2.GatewayServiceInfoRequest(), timeout=timeout)
        return cast(gateway_pb2.GatewayServiceInfoResponse, info)

    def generate(
        self, prompt: Prompt, *, timeout: float | None = None, **options: Unpack[Options]
    ) -> AsyncStream:
        """Starts an answer. `timeout` is in seconds, for the whole of it."""
        request = build_request(prompt, options)
        return AsyncStream(self._stub.Generate(request, timeout=timeout, metadata=_trace_context()))

    def converse(self) -> AsyncConversation:
        return AsyncConversation(partial(self._stub.Converse, metadata=_trace_context()))

    async def close(self) -> None:
        await self._channel.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()


def _channel_options(address: str) -> list[tuple[str, int]]:
    # gRPC would send even loopback traffic to the environment's HTTP proxy.
    is_local = address.startswith(("127.", "localhost:", "[::1]:"))
    # A long prompt's logprobs come in one message.
    return [("grpc.enable_http_proxy", int(not is_local)), ("grpc.max_receive_message_length", -1)]


def _trace_context() -> tuple[tuple[str, str], ...]:
    headers: dict[str, str] = {}
    propagate.inject(headers)
    return tuple(headers.items())
