"""Typed clients for a gateway, blocking and asyncio."""

import asyncio
from collections.abc import AsyncIterator, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, Self, TypedDict, Unpack, cast

import grpc
from opentelemetry import propagate

from draftwire.errors import DraftwireError
from draftwire.v1 import gateway_pb2, gateway_pb2_grpc

DEFAULT_ADDRESS = "127.0.0.1:50051"

# Raw text, token ids, or chat messages such as {"role": "user", "content": "Hello"}.
Prompt = str | Sequence[int] | Sequence[Mapping[str, str]]


class Options(TypedDict, total=False):
    """The fields of GenerateRequest. None means the same as leaving one out."""

    max_tokens: int | None
    temperature: float | None
    top_k: int | None
    top_p: float | None
    seed: int | None
    stop: str | Sequence[str] | None
    stop_token_ids: Sequence[int] | None


class _Answer:
    """What a stream has delivered so far."""

    def __init__(self, call: Any) -> None:
        self._call = call
        self._cancelled = False
        self._pieces: list[str] = []
        self._events: dict[str, Any] = {}
        self.token_ids: list[int] = []

    @property
    def text(self) -> str:
        return "".join(self._pieces)

    @property
    def start(self) -> gateway_pb2.Start:
        """The seed and the prompt's ids. There from the first chunk on."""
        return cast(gateway_pb2.Start, self._event("start"))

    @property
    def finish(self) -> gateway_pb2.Finish:
        """The finish reason and the counts. There once the stream is read to its end."""
        return cast(gateway_pb2.Finish, self._event("finish"))

    def cancel(self) -> None:
        """Stops generation and frees the request's place on the server. Iteration then ends."""
        self._cancelled = True
        self._call.cancel()

    @contextmanager
    def _ending_on_cancel(self) -> Iterator[None]:
        try:
            yield
        except grpc.RpcError:
            if not self._cancelled:
                raise
        except asyncio.CancelledError:
            # grpc.aio raises this for a cancelled call too, in a task that nobody cancelled.
            task = asyncio.current_task()
            if not self._cancelled or (task and task.cancelling()):
                raise

    def _event(self, kind: str) -> object:
        if kind not in self._events:
            raise RuntimeError(f"the stream's {kind} has not arrived; read the stream first")
        return self._events[kind]

    def _take(self, response: gateway_pb2.GenerateResponse) -> bool:
        """Notes one event, and says whether it was a chunk."""
        kind = response.WhichOneof("event")
        if kind == "chunk":
            self._pieces.append(response.chunk.text)
            self.token_ids.extend(response.chunk.token_ids)
        elif kind:
            self._events[kind] = getattr(response, kind)
        return response.HasField("chunk")


class Stream(_Answer):
    """One answer. Iterate over its chunks, or `wait()` for all of it."""

    def __iter__(self) -> Iterator[gateway_pb2.Chunk]:
        with _translated_errors(), self._ending_on_cancel():
            for response in self._call:
                if self._take(response):
                    yield response.chunk

    def wait(self) -> Self:
        for _ in self:
            pass
        return self

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.cancel()


class AsyncStream(_Answer):
    """One answer. Iterate over its chunks with `async for`, or `await wait()` for all of it."""

    async def __aiter__(self) -> AsyncIterator[gateway_pb2.Chunk]:
        with _translated_errors(), self._ending_on_cancel():
            while (response := await self._call.read()) is not grpc.aio.EOF:
                if self._take(response):
                    yield response.chunk

    async def wait(self) -> Self:
        async for _ in self:
            pass
        return self

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        self.cancel()


class Client:
    """A blocking client, which threads may share."""

    def __init__(self, address: str = DEFAULT_ADDRESS) -> None:
        self._channel = grpc.insecure_channel(address, _channel_options(address))
        self._stub = gateway_pb2_grpc.GatewayServiceStub(self._channel)

    def info(self, *, timeout: float | None = None) -> gateway_pb2.GatewayServiceInfoResponse:
        with _translated_errors():
            info = self._stub.Info(gateway_pb2.GatewayServiceInfoRequest(), timeout=timeout)
        return cast(gateway_pb2.GatewayServiceInfoResponse, info)

    def generate(
        self, prompt: Prompt, *, timeout: float | None = None, **options: Unpack[Options]
    ) -> Stream:
        """Starts an answer. `timeout` is in seconds, for the whole of it."""
        request = _request(prompt, options)
        return Stream(self._stub.Generate(request, timeout=timeout, metadata=_trace_context()))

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
        with _translated_errors():
            info = await self._stub.Info(gateway_pb2.GatewayServiceInfoRequest(), timeout=timeout)
        return cast(gateway_pb2.GatewayServiceInfoResponse, info)

    def generate(
        self, prompt: Prompt, *, timeout: float | None = None, **options: Unpack[Options]
    ) -> AsyncStream:
        """Starts an answer. `timeout` is in seconds, for the whole of it."""
        request = _request(prompt, options)
        return AsyncStream(self._stub.Generate(request, timeout=timeout, metadata=_trace_context()))

    async def close(self) -> None:
        await self._channel.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()


def _channel_options(address: str) -> list[tuple[str, int]]:
    # gRPC would send even loopback traffic to the environment's HTTP proxy.
    is_local = address.startswith(("127.", "localhost:", "[::1]:"))
    return [("grpc.enable_http_proxy", int(not is_local))]


def _request(prompt: Prompt, options: Options) -> gateway_pb2.GenerateRequest:
    fields: dict[str, Any] = dict(options)
    if isinstance(fields.get("stop"), str):
        fields["stop"] = [fields["stop"]]
    if isinstance(prompt, str):
        fields["text"] = prompt
    elif isinstance(prompt, bytes | bytearray | Mapping):
        raise DraftwireError(
            grpc.StatusCode.INVALID_ARGUMENT,
            f"a prompt is text, or a list of token ids or messages, not {type(prompt).__name__}",
        )
    elif len(prompt) and isinstance(prompt[0], Mapping):
        turns = [dict(turn) if isinstance(turn, Mapping) else turn for turn in prompt]
        fields["chat"] = {"messages": turns}
    else:
        fields["token_ids"] = {"ids": prompt}

    request = gateway_pb2.GenerateRequest()
    for name, value in fields.items():
        try:
            request.MergeFrom(gateway_pb2.GenerateRequest(**{name: value}))
        except (TypeError, ValueError) as error:  # Protobuf's message does not name the field.
            raise DraftwireError(grpc.StatusCode.INVALID_ARGUMENT, f"{name}: {error}") from error
    return request


def _trace_context() -> tuple[tuple[str, str], ...]:
    headers: dict[str, str] = {}
    propagate.inject(headers)
    return tuple(headers.items())


@contextmanager
def _translated_errors() -> Iterator[None]:
    try:
        yield
    except grpc.RpcError as error:
        raise DraftwireError(error.code(), error.details() or error.code().name) from error
