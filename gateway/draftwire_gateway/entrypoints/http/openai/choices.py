"""One answer as an item of `choices`: a piece at a time, or whole."""

from abc import ABC, abstractmethod
from itertools import groupby

from draftwire.v1 import gateway_pb2
from draftwire_gateway.entrypoints.http.common.json_wire import Json, to_json
from draftwire_gateway.entrypoints.http.common.long_json import (
    POSITIONS_A_TURN,
    Pacer,
    Positions,
    Written,
    array,
    inside,
    pieces_of,
)
from draftwire_gateway.entrypoints.http.openai.echo import PromptEcho
from draftwire_gateway.entrypoints.http.openai.logprobs import chat_logprobs, completion_logprobs

_FINISH_REASONS = {
    gateway_pb2.FINISH_REASON_STOP: "stop",
    gateway_pb2.FINISH_REASON_LENGTH: "length",
    gateway_pb2.FINISH_REASON_TOOL_CALLS: "tool_calls",
}


class Choice(ABC):
    """Plain dicts, since `piece` runs for every chunk of every stream. `written` completes them."""

    id_prefix: str
    whole_object: str
    piece_object: str
    # Whether the prompt's echo is in each choice, or else once, beside `choices`.
    repeats_echo: bool

    def __init__(
        self,
        index: int,
        message: gateway_pb2.GenerateRequest,
        echo: PromptEcho,
        *,
        token_ids: bool,
        may_reason: bool,
    ) -> None:
        self._index = index
        self._echo = echo
        self._owes_echo = self.repeats_echo and not echo.is_empty
        self._wants_logprobs = message.HasField("logprobs")
        self._wants_token_ids = token_ids
        self._may_reason = may_reason
        self._stop_token_ids = message.stop_token_ids or None
        self._last_token_id: int | None = None

    @abstractmethod
    def piece(self, chunk: gateway_pb2.Chunk) -> Json: ...

    @abstractmethod
    def last_piece(self, finish: gateway_pb2.Finish) -> Json: ...

    @abstractmethod
    def whole(self, chunk: gateway_pb2.Chunk, finish: gateway_pb2.Finish) -> Json:
        """`chunk` is all of the answer's chunks, joined."""

    @abstractmethod
    def _logprobs(self, positions: Positions) -> Json: ...

    async def written(self, item: Json, positions: Positions | None, pacer: Pacer) -> list[bytes]:
        """The item's JSON, with its logprobs and, the first time, the prompt's echo."""
        if not self._wants_logprobs:
            positions = None
        if not self._owes_echo and (positions is None or len(positions) <= POSITIONS_A_TURN):
            if positions is not None:
                await pacer.before(len(positions))
                item["logprobs"] = self._logprobs(positions)
            return [to_json(item).encode()]
        columns = {} if positions is None else await pacer.columns(positions, self._logprobs)
        if self._owes_echo:
            self._owes_echo, echo = False, self._echo
            item |= {"text": Written([b'"', echo.text, inside(item["text"]), b'"']), **echo.fields}
            columns |= {name: runs + columns[name] for name, runs in echo.logprobs.items()}
        item["logprobs"] = {name: array(runs) for name, runs in columns.items()} or None
        return list(pieces_of(item))

    def _item(self, key: str, value: object, chunk: gateway_pb2.Chunk) -> Json:
        item = {"index": self._index, key: value, "logprobs": None, "finish_reason": None}
        if self._wants_token_ids:
            item["token_ids"] = list(chunk.token_ids)
        if self._stop_token_ids and chunk.token_ids:
            self._last_token_id = chunk.token_ids[-1]
        return item

    def _reasons(self, finish: gateway_pb2.Finish) -> Json:
        """As in vLLM, `stop_reason` names a stop of the request's, and not the model's own end."""
        stop: str | int | None = finish.stop_string or None
        has_stopped = finish.reason != gateway_pb2.FINISH_REASON_LENGTH
        if has_stopped and not stop and self._last_token_id in (self._stop_token_ids or ()):
            stop = self._last_token_id
        return {"finish_reason": _FINISH_REASONS[finish.reason], "stop_reason": stop}


class TextChoice(Choice):
    id_prefix = "cmpl-"
    whole_object = piece_object = "text_completion"
    repeats_echo = True

    def piece(self, chunk: gateway_pb2.Chunk) -> Json:
        return self._item("text", chunk.text, chunk)

    def last_piece(self, finish: gateway_pb2.Finish) -> Json:
        return self.whole(gateway_pb2.Chunk(), finish)

    def whole(self, chunk: gateway_pb2.Chunk, finish: gateway_pb2.Finish) -> Json:
        return self.piece(chunk) | self._reasons(finish)

    def _logprobs(self, positions: Positions) -> Json:
        return completion_logprobs(positions, self._echo.text_length)


class ChatChoice(Choice):
    id_prefix = "chatcmpl-"
    whole_object = "chat.completion"
    piece_object = "chat.completion.chunk"
    repeats_echo = False

    _is_first = True

    def piece(self, chunk: gateway_pb2.Chunk) -> Json:
        delta: Json = {"content": chunk.text}
        if chunk.reasoning:
            delta = {"content": chunk.text or None, **_reasoning(chunk.reasoning)}
        elif self._may_reason:  # DeepSeek's clients read the field of every chunk.
            delta |= _reasoning("")
        if chunk.tool_calls:
            delta["tool_calls"] = [{"index": i, **call} for i, call in _calls(chunk).items()]
        return self._chat_item("delta", delta, chunk)

    def last_piece(self, finish: gateway_pb2.Finish) -> Json:
        delta = {"content": "", **_reasoning("")} if self._may_reason else {}
        return self._chat_item("delta", delta, gateway_pb2.Chunk()) | self._reasons(finish)

    def whole(self, chunk: gateway_pb2.Chunk, finish: gateway_pb2.Finish) -> Json:
        message: Json = {"content": chunk.text, **_reasoning(chunk.reasoning)}
        if chunk.tool_calls:
            calls = list(_calls(chunk).values())
            message |= {"content": chunk.text or None, "tool_calls": calls}
        return self._chat_item("message", message, chunk) | self._reasons(finish)

    def _logprobs(self, positions: Positions) -> Json:
        return chat_logprobs(positions)

    def _chat_item(self, key: str, message: Json, chunk: gateway_pb2.Chunk) -> Json:
        # The role comes with the first token: load testers time the first chunk of any kind.
        if self._is_first:
            self._is_first = False
            message = {"role": "assistant", **message}
        return self._item(key, message, chunk)


def _reasoning(text: str) -> Json:
    """vLLM's name for it, and DeepSeek's."""
    return {"reasoning": text or None, "reasoning_content": text or None}


def _calls(chunk: gateway_pb2.Chunk) -> dict[int, Json]:
    """Joins each call's pieces, since clients expect one entry for an index in a delta."""
    calls: dict[int, Json] = {}
    for index, group in groupby(chunk.tool_calls, lambda piece: piece.index):
        first, *others = group
        function = {"arguments": first.arguments + "".join(each.arguments for each in others)}
        calls[index] = {"function": function}
        if first.name:
            function = {"name": first.name, **function}
            calls[index] = {"id": first.id, "type": "function", "function": function}
    return calls
