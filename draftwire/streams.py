"""The client's view of one request's events."""

import asyncio
from collections.abc import AsyncIterator, Iterator
from contextlib import contextmanager
from typing import Any, Self, cast

import grpc

from draftwire.errors import DraftwireError
from draftwire.v1 import gateway_pb2


class Choice:
    """What has arrived of one of a request's answers."""

    def __init__(self) -> None:
        self.token_ids: list[int] = []
        self.logprobs: list[gateway_pb2.Logprobs] = []
        self.tool_calls: list[gateway_pb2.ToolCall] = []
        self._pieces: list[str] = []
        self._events: dict[str, Any] = {}

    @property
    def text(self) -> str:
        return "".join(self._pieces)

    @property
    def finish(self) -> gateway_pb2.Finish:
        """The finish reason and the counts. There once the stream is read to its end."""
        return cast(gateway_pb2.Finish, self._event("finish"))

    def _event(self, kind: str) -> object:
        if kind not in self._events:
            raise RuntimeError(f"the stream's {kind} has not arrived; read the stream first")
        return self._events[kind]

    def _add(self, chunk: gateway_pb2.Chunk) -> None:
        self._pieces.append(chunk.text)
        self.token_ids.extend(chunk.token_ids)
        self.logprobs.extend(chunk.logprobs)
        for piece in chunk.tool_calls:
            if piece.name:
                self.tool_calls.append(gateway_pb2.ToolCall())
                self.tool_calls[-1].CopyFrom(piece)
            else:
                self.tool_calls[piece.index].arguments += piece.arguments


class _Answer(Choice):
    """What a stream has delivered so far. It is its own first choice."""

    def __init__(self, call: Any) -> None:
        super().__init__()
        self._call = call
        self._cancelled = False
        self._others: list[Choice] = []

    @property
    def choices(self) -> list[Choice]:
        return [self, *self._others]

    @property
    def start(self) -> gateway_pb2.Start:
        """The seed and the prompt's ids. There from the first chunk on."""
        return cast(gateway_pb2.Start, self._event("start"))

    @property
    def echo(self) -> gateway_pb2.Echo:
        """The prompt's text and logprobs, if asked for. There from the first chunk on."""
        return cast(gateway_pb2.Echo, self._event("echo"))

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

    def _take(self, response: gateway_pb2.GenerateResponse) -> bool:
        """Notes one event, and says whether it was a chunk."""
        kind = response.WhichOneof("event")
        if kind == "chunk":
            self._choice(response.chunk.choice)._add(response.chunk)
        elif kind:
            self._choice(response.finish.choice)._events[kind] = getattr(response, kind)
        return response.HasField("chunk")

    def _choice(self, index: int) -> Choice:
        self._others += [Choice() for _ in range(index - len(self._others))]
        return self._others[index - 1] if index else self


class Stream(_Answer):
    """One answer. Iterate over its chunks, or `wait()` for all of it."""

    def __iter__(self) -> Iterator[gateway_pb2.Chunk]:
        with translated_errors(), self._ending_on_cancel():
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
        with translated_errors(), self._ending_on_cancel():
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


@contextmanager
def translated_errors() -> Iterator[None]:
    try:
        yield
    except grpc.RpcError as error:
        raise DraftwireError(error.code(), error.details() or error.code().name) from error
