"""Measures answers over a gateway's gRPC API."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from draftwire.client.clients import AsyncClient
from draftwire.errors import DraftwireError
from draftwire.v1 import gateway_pb2
from draftwire_cli.bench.server import (
    CONNECT_SECONDS,
    Access,
    Measurement,
    Options,
    RequestFailed,
    Served,
    Speculation,
)
from draftwire_cli.prompts import BenchPrompt
from draftwire_cli.timing import Stopwatch


class GrpcServer:
    def __init__(
        self,
        client: AsyncClient,
        info: gateway_pb2.GatewayServiceInfoResponse,
        timeout: float | None,
    ) -> None:
        self._client, self._chat, self._timeout = client, info.has_chat_template, timeout
        self.served = Served(info.model, info.drafter, info.kernels, info.simulated_acceptance)
        self.can_switch_speculation = bool(info.drafter)

    async def measure(
        self, prompt: BenchPrompt, options: Options, stopwatch: Stopwatch
    ) -> Measurement:
        sent = prompt.messages if self._chat else prompt.text
        try:
            async with self._client.generate(sent, timeout=self._timeout, **options) as stream:
                async for chunk in stream:
                    stopwatch.count(len(chunk.token_ids))
        except DraftwireError as error:
            raise RequestFailed(error.code.name, str(error)) from error
        usage, counts = stream.finish.usage, stream.finish.speculation
        return Measurement(
            prompt.group,
            stopwatch,
            stream.text,
            len(stream.token_ids),
            usage.prompt_tokens,
            stream.finish.cached_tokens,
            Speculation(
                counts.rounds,
                tuple(counts.acceptance_histogram),
                counts.draft_seconds,
                counts.verify_seconds,
            ),
        )


@asynccontextmanager
async def connect(access: Access) -> AsyncIterator[GrpcServer]:
    credentials = access.tls.channel_credentials() if access.tls else None
    # The client does not retry, so that every failure is counted.
    async with AsyncClient(
        access.address, api_key=access.api_key, credentials=credentials, resume_timeout=0
    ) as client:
        try:
            info = await client.info(timeout=CONNECT_SECONDS)
        except DraftwireError as error:
            raise RequestFailed(error.code.name, str(error)) from error
        yield GrpcServer(client, info, access.timeout)
