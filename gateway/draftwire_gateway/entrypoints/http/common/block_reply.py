"""What the two APIs' replies share: an answer as a row of blocks, which open, grow and close."""

import asyncio
from abc import abstractmethod
from dataclasses import dataclass, field
from typing import Literal

from draftwire.v1 import gateway_pb2
from draftwire_gateway.entrypoints.http.common.json_wire import Json, json_response, to_json
from draftwire_gateway.entrypoints.http.common.reply import STREAM_HEADERS, Exchange, Reply
from draftwire_gateway.errors import RequestError

Kind = Literal["reasoning", "text", "call"]

# Clients drop a silent stream, and a long prompt or a call that is held back can take minutes.
PING_SECONDS = 5


@dataclass
class Block:
    index: int
    kind: Kind
    call_id: str = ""
    name: str = ""
    pieces: list[str] = field(default_factory=list)
    is_cut_short: bool = False

    @property
    def text(self) -> str:
        return "".join(self.pieces)


class BlockReply(Reply):
    """A subclass gives the whole response, and the events of each step of a stream."""

    _finish: gateway_pb2.Finish

    def __init__(self, exchange: Exchange, id_prefix: str) -> None:
        super().__init__(exchange, id_prefix)
        self._blocks: list[Block] = []
        self._has_call = False
        self._late_reasoning: list[str] = []
        self._streams = self.body.stream
        self._is_silent = False

    @abstractmethod
    def _whole(self) -> Json: ...

    @abstractmethod
    def _started(self) -> list[Json]: ...

    @abstractmethod
    def _opened(self, block: Block) -> list[Json]: ...

    @abstractmethod
    def _grew(self, block: Block, text: str) -> list[Json]: ...

    @abstractmethod
    def _closed(self, block: Block) -> list[Json]: ...

    @abstractmethod
    def _pinged(self) -> list[Json]: ...

    @abstractmethod
    def _ended(self) -> list[Json]: ...

    @abstractmethod
    def _failed(self, error: RequestError) -> list[Json]: ...

    async def start(self, prompt: int, start: gateway_pb2.Start) -> None:
        await super().start(prompt, start)
        if self._streams:
            await self._begin(STREAM_HEADERS)
            await self._emit(self._started())

    async def chunk(self, index: int, chunk: gateway_pb2.Chunk) -> None:
        self._usage.completion_tokens += len(chunk.token_ids)
        events, start = [], 0
        if chunk.reasoning and self._has_call:  # It must not split a call's block in two.
            self._late_reasoning.append(chunk.reasoning)
        elif chunk.reasoning:
            events += self._add("reasoning", chunk.reasoning)
        for piece in chunk.tool_calls:
            if (end := piece.text_offset - chunk.text_offset) > start:
                events += self._add("text", chunk.text[start:end])
                start = end
            events += self._add("call", piece.arguments, piece.id, piece.name)
            self._has_call, self._blocks[-1].is_cut_short = True, not piece.complete
        if text := chunk.text[start:]:
            events += self._add("text", text)
        if events:
            await self._emit(events)

    async def keep_alive(self) -> None:
        while self._streams:
            self._is_silent = True
            await asyncio.sleep(PING_SECONDS)
            if self._is_silent and self._has_begun:
                await self._emit(self._pinged())

    async def finish(self, index: int, finish: gateway_pb2.Finish) -> None:
        self._usage.finish(finish)
        self._finish = finish
        if self._late_reasoning and (
            events := self._add("reasoning", "".join(self._late_reasoning))
        ):
            await self._emit(events)
        if self._blocks and self._blocks[-1].kind != "call":
            self._blocks[-1].is_cut_short = finish.reason == gateway_pb2.FINISH_REASON_LENGTH

    async def end(self) -> None:
        if self._streams:
            closed = self._closed(self._blocks[-1]) if self._blocks else []
            await self._emit(closed + self._ended(), more=False)
        else:
            await self._respond(json_response(self.request, to_json(self._whole())))

    async def fail(self, error: RequestError) -> None:
        if self._has_begun:
            await self._emit(self._failed(error), more=False)
        else:
            await super().fail(error)

    def _add(self, kind: Kind, text: str, call_id: str = "", name: str = "") -> list[Json]:
        blocks, events = self._blocks, []
        if call_id or not blocks or blocks[-1].kind != kind:
            blocks.append(Block(len(blocks), kind, call_id, name))
            if self._streams:
                events += self._closed(blocks[-2]) if len(blocks) > 1 else []
                events += self._opened(blocks[-1])
        blocks[-1].pieces.append(text)
        return events + self._grew(blocks[-1], text) if self._streams and text else events

    async def _emit(self, events: list[Json], *, more: bool = True) -> None:
        text = "".join([f"event: {each['type']}\ndata: {to_json(each)}\n\n" for each in events])
        self._is_silent = False
        await self._write(text.encode(), more=more)
