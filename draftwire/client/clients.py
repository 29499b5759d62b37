"""Typed clients for a cluster's gateways, blocking and asyncio."""

import asyncio
import time
from collections.abc import Coroutine, Sequence
from functools import partial
from typing import Any, ClassVar, Self, Unpack, cast

import grpc

from draftwire.client.controls import Controls
from draftwire.client.conversation import AsyncConversation, Conversation
from draftwire.client.gateways import Attempts, Gateways, reply_to
from draftwire.client.interrupts import Shielded, resend_lost_interrupts
from draftwire.client.options import Options, Prompt, build_request
from draftwire.client.streams import AsyncStream, Stream
from draftwire.v1 import gateway_pb2

DEFAULT_ADDRESS = "127.0.0.1:50051"


class _Connected:
    _api: ClassVar[Any]

    def __init__(
        self,
        address: str | Sequence[str] = DEFAULT_ADDRESS,
        *,
        api_key: str | None = None,
        credentials: grpc.ChannelCredentials | None = None,
        resume_timeout: float = 30,
    ) -> None:
        """A call that breaks resumes at the next address. When all have failed, they are tried
        again for `resume_timeout` seconds. `credentials` turns TLS on."""
        resend_lost_interrupts()
        self._gateways = Gateways(self._api, address, api_key, credentials, resume_timeout)


class Client(_Connected, Controls[None]):
    """A blocking client, which threads may share."""

    _api: ClassVar[Any] = grpc

    def info(self, *, timeout: float | None = None) -> gateway_pb2.GatewayServiceInfoResponse:
        info = self._call("Info", gateway_pb2.GatewayServiceInfoRequest(), timeout)
        return cast(gateway_pb2.GatewayServiceInfoResponse, info)

    def _control(self, method: str, request: object) -> None:
        self._call(method, request)

    def _call(self, method: str, request: object, timeout: float | None = None) -> object:
        attempts = Attempts(self._gateways, timeout)
        while True:
            try:
                response = Shielded(partial(attempts.call, method, request)).result()
                attempts.note_start()
                return response
            except grpc.RpcError as error:
                time.sleep(attempts.move_on(error))

    def generate(
        self, prompt: Prompt, *, timeout: float | None = None, **options: Unpack[Options]
    ) -> Stream:
        """Starts an answer. `timeout` is in seconds, for the whole answer."""
        attempts = Attempts(self._gateways, timeout)
        return Stream(build_request(prompt, options), partial(attempts.call, "Generate"), attempts)

    def converse(self) -> Conversation:
        return Conversation(self._gateways)

    def close(self) -> None:
        self._gateways.is_closed = True
        for channel in self._gateways.channels:
            channel.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class AsyncClient(_Connected, Controls[Coroutine[None, None, None]]):
    """An asyncio client. Make it on the event loop that will use it."""

    _api: ClassVar[Any] = grpc.aio

    async def info(self, *, timeout: float | None = None) -> gateway_pb2.GatewayServiceInfoResponse:
        info = await self._call("Info", gateway_pb2.GatewayServiceInfoRequest(), timeout)
        return cast(gateway_pb2.GatewayServiceInfoResponse, info)

    async def _control(self, method: str, request: object) -> None:
        await self._call(method, request)

    async def _call(self, method: str, request: object, timeout: float | None = None) -> object:
        attempts = Attempts(self._gateways, timeout)
        while True:
            try:
                response = await reply_to(attempts.call(method, request))
                attempts.note_start()
                return response
            except grpc.RpcError as error:
                await asyncio.sleep(attempts.move_on(error))

    def generate(
        self, prompt: Prompt, *, timeout: float | None = None, **options: Unpack[Options]
    ) -> AsyncStream:
        """Starts an answer. `timeout` is in seconds, for the whole answer."""
        attempts, request = Attempts(self._gateways, timeout), build_request(prompt, options)
        return AsyncStream(request, partial(attempts.call, "Generate"), attempts)

    def converse(self) -> AsyncConversation:
        return AsyncConversation(self._gateways)

    async def close(self) -> None:
        self._gateways.is_closed = True
        for channel in self._gateways.channels:
            await channel.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()
