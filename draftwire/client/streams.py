"""The client's view of one request's events, which resumes on another gateway after a failure."""

import asyncio
import threading
import time
from collections.abc import AsyncIterator, Callable, Iterator
from copy import deepcopy
from functools import partial
from typing import Any, Self, cast

import grpc

from draftwire.client.choice import Choice
from draftwire.client.gateways import Attempts, reply_to
from draftwire.client.interrupts import Shielded
from draftwire.errors import DraftwireError
from draftwire.v1 import gateway_pb2


class _Answer(Choice):
    """What a stream has delivered so far. Its own fields are those of the first choice."""

    def __init__(
        self,
        request: gateway_pb2.GenerateRequest,
        send: Callable[[gateway_pb2.GenerateRequest], Any],
        attempts: Attempts,
    ) -> None:
        super().__init__()
        self._request, self._send, self._attempts = request, send, attempts
        self._call = send(request)
        self._cancelled = False
        self._others: list[Choice] = []

    @property
    def choices(self) -> list[Choice]:
        return [self, *self._others]

    @property
    def start(self) -> gateway_pb2.Start:
        """The seed and the prompt's ids. Available from the first chunk on."""
        return cast(gateway_pb2.Start, self._event("start"))

    @property
    def echo(self) -> gateway_pb2.Echo:
        """The prompt's text and logprobs, if asked for. Available from the first chunk on."""
        return cast(gateway_pb2.Echo, self._event("echo"))

    def cancel(self) -> None:
        """Stops generation and frees the request on the server. Iteration then ends."""
        self._cancelled = True
        self._call.cancel()

    @property
    def _is_over(self) -> bool:
        finished = [each for each in self.choices if "finish" in each._events]
        return self._cancelled or len(finished) == (self._request.n or 1)

    def _resume_request(self) -> gateway_pb2.GenerateRequest:
        """Returns a request that resumes after the last token received."""
        request = deepcopy(self._request)
        if "start" in self._events:
            request.seed, resume = self.start.seed, request.resume
            resume.numerics_id = self.start.numerics_id
            resume.prompt_token_ids.extend(self.start.prompt_token_ids)
            for choice in self.choices:
                resume.answers.add(ids=choice.token_ids)
                if choice.token_ids:
                    request.echo = False
                    request.ClearField("prompt_logprobs")
        return request

    def _resume(self) -> None:
        self._call = self._send(self._resume_request())
        if self._cancelled:  # Another thread may have cancelled meanwhile.
            self._call.cancel()

    def _take(self, response: gateway_pb2.GenerateResponse) -> bool:
        """Records one event, and returns whether it was a chunk."""
        kind = response.WhichOneof("event")
        if kind == "chunk":
            self._choice(response.chunk.choice)._add(response.chunk)
            self._attempts.note_tokens()
        elif kind:
            if kind == "start":
                self._attempts.note_start()
            self._choice(response.finish.choice)._events.setdefault(kind, getattr(response, kind))
        return response.HasField("chunk")

    def _choice(self, index: int) -> Choice:
        self._others += [Choice() for _ in range(index - len(self._others))]
        return self._others[index - 1] if index else self


class Stream(_Answer):
    """One answer. Iterate over its chunks, or `wait()` for all of it."""

    def __init__(
        self,
        request: gateway_pb2.GenerateRequest,
        send: Callable[[gateway_pb2.GenerateRequest], Any],
        attempts: Attempts,
    ) -> None:
        super().__init__(request, lambda each: Shielded(partial(send, each)).result(), attempts)
        self._read: Shielded[gateway_pb2.Chunk | None] | None = None  # A read survives Ctrl-C.
        self._reading = threading.Lock()  # Reads overlap if Ctrl-C comes before `_read` is set.

    def __iter__(self) -> Iterator[gateway_pb2.Chunk]:
        while True:
            self._read = self._read or Shielded(self._next_chunk)
            try:
                chunk = self._read.result()
            except Exception:
                self._read = None
                raise
            self._read = None
            if chunk is None:
                return
            yield chunk

    def cancel(self) -> None:
        """Stops generation and frees the request on the server. Iteration then ends."""
        Shielded(super().cancel).result()

    def wait(self) -> Self:
        for _ in self:
            pass
        return self

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.cancel()

    def _next_chunk(self) -> gateway_pb2.Chunk | None:
        with self._reading:
            while True:
                try:
                    return next((each.chunk for each in self._call if self._take(each)), None)
                except grpc.RpcError as error:
                    if self._is_over:
                        return None
                    time.sleep(self._attempts.move_on(error))
                    self._resume()


class AsyncStream(_Answer):
    """One answer. Iterate over its chunks with `async for`, or `await wait()` for all of it."""

    async def __aiter__(self) -> AsyncIterator[gateway_pb2.Chunk]:
        while True:
            try:
                while (response := await self._read()) is not grpc.aio.EOF:
                    if self._take(response):
                        yield response.chunk
                return
            except grpc.RpcError as error:
                if self._is_over:
                    return
                await asyncio.sleep(self._attempts.move_on(error))
                self._resume()

    async def wait(self) -> Self:
        async for _ in self:
            pass
        return self

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        self.cancel()

    async def _read(self) -> Any:
        try:
            return await reply_to(self._call.read())
        except DraftwireError:
            if not self._cancelled:
                raise
            return grpc.aio.EOF
