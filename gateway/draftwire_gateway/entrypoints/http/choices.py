"""One answer as an item of `choices`: a piece at a time, or whole."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence

from draftwire.v1 import gateway_pb2
from draftwire_gateway.entrypoints.http.logprobs import chat_logprobs, completion_logprobs
from draftwire_gateway.entrypoints.http.responses import Json

_FINISH_REASONS = {
    gateway_pb2.FINISH_REASON_STOP: "stop",
    gateway_pb2.FINISH_REASON_LENGTH: "length",
    gateway_pb2.FINISH_REASON_TOOL_CALLS: "tool_calls",
}


class Choice(ABC):
    """Plain dicts, since `piece` runs for every chunk of every stream."""

    id_prefix: str
    whole_object: str
    piece_object: str

    def __init__(
        self, index: int, prompt: Sequence[int], *, logprobs: bool, token_ids: bool
    ) -> None:
        self._index = index
        self._prompt = prompt
        self._wants_logprobs = logprobs
        self._wants_token_ids = token_ids
        self._is_first = True
        self.echo: gateway_pb2.Echo | None = None

    @abstractmethod
    def piece(self, chunk: gateway_pb2.Chunk) -> Json: ...

    @abstractmethod
    def last_piece(self, finish: gateway_pb2.Finish) -> Json: ...

    @abstractmethod
    def whole(self, chunk: gateway_pb2.Chunk, finish: gateway_pb2.Finish) -> Json:
        """`chunk` is all of the answer's chunks, joined."""

    def head(self) -> Json:
        """What goes beside `choices`, in a whole response or a stream's first event."""
        return {}

    def _item(self, key: str, value: object, chunk: gateway_pb2.Chunk) -> Json:
        item = {"index": self._index, key: value, "logprobs": None, "finish_reason": None}
        if self._wants_token_ids:
            item["token_ids"] = list(chunk.token_ids)
        return item


class TextChoice(Choice):
    id_prefix = "cmpl"
    whole_object = piece_object = "text_completion"

    _echo_length = 0

    def piece(self, chunk: gateway_pb2.Chunk) -> Json:
        """The first one starts with the echo."""
        echo, self.echo = self.echo, None
        item = self._item("text", chunk.text, chunk)
        if echo:
            item["text"] = echo.text + chunk.text
            self._echo_length = len(echo.text)
        if self._wants_logprobs:
            columns = item["logprobs"] = completion_logprobs(chunk.logprobs, self._echo_length)
            if echo:
                for name, column in completion_logprobs(echo.logprobs, 0).items():
                    columns[name] = column + columns[name]
        if self._is_first and self._wants_token_ids:
            item["prompt_token_ids"] = list(self._prompt)
        self._is_first = False
        return item

    def last_piece(self, finish: gateway_pb2.Finish) -> Json:
        return self.whole(gateway_pb2.Chunk(), finish)

    def whole(self, chunk: gateway_pb2.Chunk, finish: gateway_pb2.Finish) -> Json:
        return self.piece(chunk) | {"finish_reason": _FINISH_REASONS[finish.reason]}


class ChatChoice(Choice):
    id_prefix = "chatcmpl"
    whole_object = "chat.completion"
    piece_object = "chat.completion.chunk"

    def head(self) -> Json:
        return {"prompt_token_ids": list(self._prompt)} if self._wants_token_ids else {}

    def piece(self, chunk: gateway_pb2.Chunk) -> Json:
        delta: Json = {"content": chunk.text}
        if chunk.tool_calls:
            delta["tool_calls"] = [_call_piece(call) for call in chunk.tool_calls]
        return self._chat_item("delta", delta, chunk)

    def last_piece(self, finish: gateway_pb2.Finish) -> Json:
        item = self._chat_item("delta", {}, gateway_pb2.Chunk())
        return item | {"logprobs": None, "finish_reason": _FINISH_REASONS[finish.reason]}

    def whole(self, chunk: gateway_pb2.Chunk, finish: gateway_pb2.Finish) -> Json:
        message: Json = {"content": chunk.text}
        if chunk.tool_calls:
            message = {"content": chunk.text or None, "tool_calls": _calls(chunk.tool_calls)}
        item = self._chat_item("message", message, chunk)
        return item | {"finish_reason": _FINISH_REASONS[finish.reason]}

    def _chat_item(self, key: str, message: Json, chunk: gateway_pb2.Chunk) -> Json:
        # The role comes with the first token: load testers time the first chunk of any kind.
        if self._is_first:
            self._is_first = False
            message = {"role": "assistant", **message}
        item = self._item(key, message, chunk)
        if self._wants_logprobs:
            item["logprobs"] = chat_logprobs(chunk.logprobs)
        return item


def _call(first: gateway_pb2.ToolCall, arguments: str) -> Json:
    function = {"name": first.name, "arguments": arguments}
    return {"id": first.id, "type": "function", "function": function}


def _call_piece(piece: gateway_pb2.ToolCall) -> Json:
    if piece.id:
        return {"index": piece.index, **_call(piece, piece.arguments)}
    return {"index": piece.index, "function": {"arguments": piece.arguments}}


def _calls(pieces: Iterable[gateway_pb2.ToolCall]) -> list[Json]:
    by_index: dict[int, list[gateway_pb2.ToolCall]] = {}
    for piece in pieces:
        by_index.setdefault(piece.index, []).append(piece)
    return [_call(own[0], "".join(each.arguments for each in own)) for own in by_index.values()]
