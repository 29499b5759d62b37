"""Turns a completion's events into its response: an event stream, or one JSON object."""

import asyncio
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import partial

from draftwire.v1 import gateway_pb2
from draftwire_gateway.entrypoints.http.common.json_wire import Json, error_body, to_json
from draftwire_gateway.entrypoints.http.common.long_json import (
    BYTES_A_WRITE,
    Pacer,
    pieces_of,
    writes,
)
from draftwire_gateway.entrypoints.http.common.reply import STREAM_HEADERS, Exchange, Reply
from draftwire_gateway.entrypoints.http.openai.call_forms import (
    CustomCallChoice,
    FunctionCallChoice,
)
from draftwire_gateway.entrypoints.http.openai.chat_request import ChatRequest
from draftwire_gateway.entrypoints.http.openai.choices import Choice
from draftwire_gateway.entrypoints.http.openai.echo import PromptEcho
from draftwire_gateway.entrypoints.http.openai.logprobs import name_by_id
from draftwire_gateway.errors import InvalidRequest, RequestError
from draftwire_gateway.inputs.validation import MAX_REPLY_LOGPROBS, check_reply_size, count_logprobs

_DONE = b"data: [DONE]\n\n"


def choices_reply(kind: type[Choice], exchange: Exchange) -> Reply:
    return (StreamedReply if exchange.body.stream else WholeReply)(kind, exchange)


class ChoicesReply(Reply):
    def __init__(self, kind: type[Choice], exchange: Exchange) -> None:
        super().__init__(exchange, kind.id_prefix)
        self._kind = kind
        self._choices: dict[int, Choice] = {}
        self._echoes: dict[int, PromptEcho] = {}
        self._pacer = Pacer()
        self._logprobs = self._repeated_tokens = 0
        body = self.body
        self._hides_reasoning = isinstance(body, ChatRequest) and not body.include_reasoning
        self._new_choice: Callable[..., Choice] = kind
        if isinstance(body, ChatRequest) and body.functions:
            self._new_choice = FunctionCallChoice
        elif isinstance(body, ChatRequest) and (names := body.custom_tools()):
            self._new_choice = partial(CustomCallChoice, custom_tools=names)

    async def start(self, prompt: int, start: gateway_pb2.Start) -> None:
        """Only now is the prompt's length known, and `n` known to be within its limit."""
        await super().start(prompt, start)
        message, token_ids = self.messages[prompt], self.body.return_token_ids
        self._check_size(message, len(start.prompt_token_ids))
        echo = self._echoes[prompt] = PromptEcho(message, start, token_ids=token_ids)
        count, may_reason = message.n or 1, self._model.formats.separates_reasoning
        for index in range(prompt * count, (prompt + 1) * count):
            self._choices[index] = self._new_choice(
                index, message, echo, token_ids=token_ids, may_reason=may_reason
            )

    async def echo(self, prompt: int, echo: gateway_pb2.Echo) -> None:
        by_id = self.body.return_tokens_as_token_ids
        await self._echoes[prompt].take(echo, self._pacer, names_by_id=by_id)

    def _name_tokens(self, chunk: gateway_pb2.Chunk) -> None:
        if self.body.return_tokens_as_token_ids:
            name_by_id(chunk.logprobs)

    def _check_size(self, message: gateway_pb2.GenerateRequest, prompt_tokens: int) -> None:
        """The request path sees one prompt at a time, and not what each choice repeats."""
        tokens = self._model.info.max_model_len - prompt_tokens
        if message.HasField("max_tokens"):
            tokens = min(tokens, message.max_tokens)
        elif len(self.messages) == 1:
            tokens = 0  # The request path ends these answers at the limit.
        self._logprobs += count_logprobs(message, prompt_tokens, tokens)
        if message.echo and message.HasField("logprobs") and message.HasField("prompt_logprobs"):
            self._logprobs += count_logprobs(message, prompt_tokens, 0)  # They come in two shapes.
        check_reply_size(self._logprobs)
        if self._kind.repeats_echo and (message.echo or self.body.return_token_ids):
            self._repeated_tokens += (message.n or 1) * prompt_tokens
            if self._repeated_tokens > MAX_REPLY_LOGPROBS:
                raise InvalidRequest.of(
                    "n",
                    f"n choices would repeat {self._repeated_tokens} prompt tokens for echo or "
                    f"return_token_ids, and a reply may have {MAX_REPLY_LOGPROBS}",
                )

    def _head(self) -> Json:
        """Returns what goes beside `choices`, in a whole response or a stream's first event."""
        return {} if self._kind.repeats_echo else self._echoes[0].fields

    def _opening(self, kind: str) -> bytes:
        """Returns the response's text up to its first choice."""
        head = {
            "id": self._id,
            "object": kind,
            "created": int(time.time()),
            "model": self._usage.starts[0].model,
            "system_fingerprint": self._usage.starts[0].numerics_id,
        }
        return to_json(head)[:-1].encode() + b',"choices":['


def _closing(fields: Json, head: Json) -> list[bytes]:
    """Returns the response's text after its last choice."""
    if not head:
        return [b"]," + to_json(fields)[1:].encode() if fields else b"]}"]
    first, *rest = pieces_of(head | fields)
    return [b"]," + first[1:], *rest]


class WholeReply(ChoicesReply):
    def __init__(self, kind: type[Choice], exchange: Exchange) -> None:
        super().__init__(kind, exchange)
        self._chunks: defaultdict[int, gateway_pb2.Chunk] = defaultdict(gateway_pb2.Chunk)
        self._texts: defaultdict[int, list[str]] = defaultdict(list)
        self._reasonings: defaultdict[int, list[str]] = defaultdict(list)
        self._items: dict[int, list[bytes]] = {}

    async def chunk(self, index: int, chunk: gateway_pb2.Chunk) -> None:
        self._usage.completion_tokens += len(chunk.token_ids)
        self._name_tokens(chunk)
        self._chunks[index].MergeFrom(chunk)  # This joins the lists, but not the text.
        self._texts[index].append(chunk.text)
        if chunk.reasoning and not self._hides_reasoning:
            self._reasonings[index].append(chunk.reasoning)

    async def finish(self, index: int, finish: gateway_pb2.Finish) -> None:
        self._usage.finish(finish)
        choice, chunk = self._choices[index], self._chunks.pop(index, gateway_pb2.Chunk())
        chunk.text, chunk.reasoning = "".join(self._texts[index]), "".join(self._reasonings[index])
        item = choice.whole(chunk, finish)
        self._items[index] = await choice.written(item, chunk.logprobs, self._pacer)

    async def end(self) -> None:
        pieces = [self._opening(self._kind.whole_object)]
        for index, item in sorted(self._items.items()):
            pieces += [b",", *item] if index else item
        totals = {"usage": self._usage.usage(), "metrics": self._usage.metrics()}
        pieces += _closing(totals, self._head())
        length = str(sum(map(len, pieces)))
        await self._begin({"content-type": "application/json", "content-length": length})
        for data in writes(pieces):
            await self._write(data)
            await asyncio.sleep(0)  # A write waits only for a client that is slow.
        await self._write(b"", more=False)


class StreamedReply(ChoicesReply):
    def __init__(self, kind: type[Choice], exchange: Exchange) -> None:
        super().__init__(kind, exchange)
        if self.body.prompt_logprobs is not None:
            raise InvalidRequest.of("prompt_logprobs", "prompt_logprobs cannot go with stream")
        self._options = self.body.stream_options
        self._is_open = asyncio.Event()
        self._prefix = b""
        self._pending_head: Json = {}
        # A long event takes several writes, and no other prompt's may come between them.
        self._has_one_writer = len(self.messages) == 1
        self._writing = asyncio.Lock()
        self._unsent: Iterator[bytes] = iter(())
        self._sending = b""

    async def start(self, prompt: int, start: gateway_pb2.Start) -> None:
        """The status waits for every prompt's Start, since any of them may yet be refused."""
        await super().start(prompt, start)
        if len(self._usage.starts) == len(self.messages):
            self._prefix = b"data: " + self._opening(self._kind.piece_object)
            self._pending_head = self._head()
            await self._begin(STREAM_HEADERS)
            self._is_open.set()
        await self._is_open.wait()

    async def chunk(self, index: int, chunk: gateway_pb2.Chunk) -> None:
        choice = self._choices[index]
        self._name_tokens(chunk)
        if chunk.reasoning and (self._hides_reasoning or chunk.text or chunk.tool_calls):
            # Clients read a delta as reasoning or else as content, so none may have both.
            if not self._hides_reasoning:
                thought = choice.piece(gateway_pb2.Chunk(reasoning=chunk.reasoning))
                await self._event(await choice.written(thought, (), self._pacer))
            chunk.reasoning = ""
        item = await choice.written(choice.piece(chunk), chunk.logprobs, self._pacer)
        self._usage.completion_tokens += len(chunk.token_ids)
        await self._event(item)

    async def finish(self, index: int, finish: gateway_pb2.Finish) -> None:
        choice = self._choices[index]
        # If the answer had no chunk, this piece carries the echo's logprobs.
        positions = () if choice.repeats_echo else None
        item = await choice.written(choice.last_piece(finish), positions, self._pacer)
        self._usage.finish(finish)
        is_last = len(self._usage.finishes) == len(self._choices)
        if is_last and not self._options.include_usage:
            await self._event(item, metrics=self._usage.metrics())
        else:
            await self._event(item)

    async def end(self) -> None:
        if self._options.include_usage:
            await self._event([b""], usage=self._usage.usage(), metrics=self._usage.metrics())
        await self._write(_DONE, more=False)

    async def fail(self, error: RequestError) -> None:
        if not self._has_begun:
            await super().fail(error)
            return
        await self._flush()  # The failure may have cut a long event short.
        event = f"data: {to_json(error_body(self.request, error))}\n\n"
        await self._write(event.encode() + _DONE, more=False)

    async def _event(self, item: list[bytes], **fields: object) -> None:
        if self._options.continuous_usage_stats:
            fields.setdefault("usage", self._usage.running_usage())
        closing, self._pending_head = _closing(fields, self._pending_head), {}
        pieces = (self._prefix, *item, *closing, b"\n\n")
        if self._has_one_writer and len(item) == 1:
            await self._write(b"".join(pieces))
            return
        async with self._writing:
            self._unsent = writes(pieces)
            await self._flush()

    async def _flush(self) -> None:
        """A write that is cancelled has sent nothing, so its data stays for the next flush."""
        while data := self._sending or next(self._unsent, b""):
            self._sending = data
            await self._write(data)
            self._sending = b""
            if len(data) >= BYTES_A_WRITE:
                await asyncio.sleep(0)
