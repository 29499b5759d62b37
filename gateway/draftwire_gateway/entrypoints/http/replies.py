"""Turns a request's events into its response: an event stream, or one JSON object."""

import asyncio
import secrets
import time
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable

from starlette.requests import Request
from starlette.responses import Response
from starlette.types import Send

from draftwire.v1 import gateway_pb2
from draftwire_gateway.entrypoints.http.choices import Choice
from draftwire_gateway.entrypoints.http.options import StreamOptions
from draftwire_gateway.entrypoints.http.responses import (
    Json,
    echoed_headers,
    error_json,
    error_response,
    json_response,
    to_json,
)
from draftwire_gateway.entrypoints.http.usage import Usage
from draftwire_gateway.errors import RequestError

# More logprobs than this in one piece are written out off the event loop.
_MAX_INLINE_POSITIONS = 64
_STREAM_HEADERS = {
    "content-type": "text/event-stream; charset=utf-8",
    "cache-control": "no-cache",
    "x-accel-buffering": "no",  # Otherwise nginx would hold the tokens back.
}
_DONE = "data: [DONE]\n\n"


class Reply(ABC):
    """Takes each prompt's events in order, and then one `end` or `fail`."""

    def __init__(self, request: Request, send: Send, model: str, prompts: int) -> None:
        self._request = request
        self._send = send
        self._model = model
        self._prompts = prompts
        self._choices: dict[int, Choice] = {}
        self._usage = Usage()

    async def start(self, prompt: int, start: gateway_pb2.Start, choices: list[Choice]) -> None:
        self._usage.start(prompt, start)
        self._choices.update(enumerate(choices, prompt * len(choices)))

    @abstractmethod
    async def chunk(self, index: int, chunk: gateway_pb2.Chunk) -> None: ...

    @abstractmethod
    async def finish(self, index: int, finish: gateway_pb2.Finish) -> None: ...

    @abstractmethod
    async def end(self) -> None: ...

    async def fail(self, error: RequestError) -> None:
        await self._respond(error_response(self._request, error))

    async def _respond(self, response: Response) -> None:
        await response(self._request.scope, self._request.receive, self._send)

    def _opening(self, kind: str) -> str:
        """An object's text, up to its first choice."""
        head = {
            "id": f"{self._choices[0].id_prefix}-{secrets.token_hex(16)}",
            "object": kind,
            "created": int(time.time()),
            "model": self._model,
            "system_fingerprint": self._usage.starts[0].numerics_id,
        }
        return to_json(head)[:-1] + ',"choices":['


def _closing(fields: Json) -> str:
    """An object's text after its last choice."""
    return "]," + to_json(fields)[1:] if fields else "]}"


class WholeReply(Reply):
    def __init__(self, request: Request, send: Send, model: str, prompts: int) -> None:
        super().__init__(request, send, model, prompts)
        self._chunks: defaultdict[int, gateway_pb2.Chunk] = defaultdict(gateway_pb2.Chunk)
        self._texts: defaultdict[int, list[str]] = defaultdict(list)
        self._items: dict[int, str] = {}

    async def chunk(self, index: int, chunk: gateway_pb2.Chunk) -> None:
        self._usage.completion_tokens += len(chunk.token_ids)
        self._chunks[index].MergeFrom(chunk)  # This joins the lists, but not the text.
        self._texts[index].append(chunk.text)

    async def finish(self, index: int, finish: gateway_pb2.Finish) -> None:
        self._usage.finish(finish)
        choice, chunk = self._choices[index], self._chunks[index]
        chunk.text = "".join(self._texts[index])
        self._items[index] = await _written(choice, chunk, lambda: choice.whole(chunk, finish))

    async def end(self) -> None:
        first, usage = self._choices[0], self._usage
        items = ",".join(item for _, item in sorted(self._items.items()))
        closing = _closing({**first.head(), "usage": usage.usage(), "metrics": usage.metrics()})
        text = self._opening(first.whole_object) + items + closing
        await self._respond(json_response(self._request, text))


class StreamedReply(Reply):
    def __init__(
        self, request: Request, send: Send, model: str, prompts: int, options: StreamOptions
    ) -> None:
        super().__init__(request, send, model, prompts)
        self._options = options
        self._is_open = asyncio.Event()
        self._prefix = ""
        self._pending_head: Json = {}

    async def start(self, prompt: int, start: gateway_pb2.Start, choices: list[Choice]) -> None:
        """The status waits for every prompt's Start, since any of them may yet be refused."""
        await super().start(prompt, start, choices)
        if len(self._usage.starts) == self._prompts:
            first = self._choices[0]
            self._prefix = "data: " + self._opening(first.piece_object)
            self._pending_head = first.head()
            headers = {**_STREAM_HEADERS, **echoed_headers(self._request)}
            raw = [(name.encode(), value.encode()) for name, value in headers.items()]
            await self._send({"type": "http.response.start", "status": 200, "headers": raw})
            self._is_open.set()
        await self._is_open.wait()

    async def chunk(self, index: int, chunk: gateway_pb2.Chunk) -> None:
        choice = self._choices[index]
        item = await _written(choice, chunk, lambda: choice.piece(chunk))
        self._usage.completion_tokens += len(chunk.token_ids)
        await self._write(self._event(item))

    async def finish(self, index: int, finish: gateway_pb2.Finish) -> None:
        choice = self._choices[index]
        item = await _written(choice, gateway_pb2.Chunk(), lambda: choice.last_piece(finish))
        self._usage.finish(finish)
        is_last = len(self._usage.finishes) == len(self._choices)
        if is_last and not self._options.include_usage:
            await self._write(self._event(item, metrics=self._usage.metrics()))
        else:
            await self._write(self._event(item))

    async def end(self) -> None:
        text = _DONE
        if self._options.include_usage:
            text = self._event("", usage=self._usage.usage(), metrics=self._usage.metrics()) + text
        await self._write(text, more=False)

    async def fail(self, error: RequestError) -> None:
        if self._is_open.is_set():
            await self._write(f"data: {error_json(error)}\n\n{_DONE}", more=False)
        else:
            await super().fail(error)

    def _event(self, item: str, **fields: object) -> str:
        if self._pending_head:
            fields, self._pending_head = fields | self._pending_head, {}
        if self._options.continuous_usage_stats:
            fields.setdefault("usage", self._usage.running_usage())
        return f"{self._prefix}{item}{_closing(fields)}\n\n"

    async def _write(self, text: str, *, more: bool = True) -> None:
        await self._send({"type": "http.response.body", "body": text.encode(), "more_body": more})


async def _written(choice: Choice, chunk: gateway_pb2.Chunk, item: Callable[[], Json]) -> str:
    positions = len(chunk.logprobs) + (len(choice.echo.logprobs) if choice.echo else 0)
    if positions > _MAX_INLINE_POSITIONS:
        return await asyncio.to_thread(lambda: to_json(item()))
    return to_json(item())
