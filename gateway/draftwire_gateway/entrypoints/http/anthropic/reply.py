"""An answer as Anthropic's Message, or its events."""

import json
import math

from pydantic_core import from_json

from draftwire.v1 import gateway_pb2
from draftwire_gateway.entrypoints.http.anthropic.request import OMITTED, MessagesRequest
from draftwire_gateway.entrypoints.http.common.block_reply import Block, BlockReply
from draftwire_gateway.entrypoints.http.common.json_wire import Json, error_body
from draftwire_gateway.entrypoints.http.common.reply import Exchange
from draftwire_gateway.errors import RequestError

# Each kind's type of delta, and the field that has its text.
_DELTAS = {
    "reasoning": ("thinking_delta", "thinking"),
    "text": ("text_delta", "text"),
    "call": ("input_json_delta", "partial_json"),
}
# Some clients drop a thinking block that has no signature. There is nothing to sign.
_SIGNATURE = "unsigned"


class MessagesReply(BlockReply):
    body: MessagesRequest

    def __init__(self, exchange: Exchange) -> None:
        super().__init__(exchange, "msg_")
        self._omits_thinking = bool(self.body.thinking and self.body.thinking.display == "omitted")

    def _whole(self) -> Json:
        content = [self._content(block) for block in self._blocks]
        return self._message() | {"content": content, **self._stop(), **self._totals()}

    def _started(self) -> list[Json]:
        return [{"type": "message_start", "message": self._message()}]

    def _opened(self, block: Block) -> list[Json]:
        content = self._content(block) | ({"signature": ""} if block.kind == "reasoning" else {})
        return [{"type": "content_block_start", "index": block.index, "content_block": content}]

    def _grew(self, block: Block, text: str) -> list[Json]:
        if self._omits_thinking and block.kind == "reasoning":
            return []
        kind, name = _DELTAS[block.kind]
        return [_delta(block, {"type": kind, name: text})]

    def _closed(self, block: Block) -> list[Json]:
        stop = {"type": "content_block_stop", "index": block.index}
        if block.kind != "reasoning":
            return [stop]
        signature = self._content(block)["signature"]
        return [_delta(block, {"type": "signature_delta", "signature": signature}), stop]

    def _pinged(self) -> list[Json]:
        return [{"type": "ping"}]

    def _ended(self) -> list[Json]:
        last = {"type": "message_delta", "delta": self._stop(), **self._totals()}
        return [last, {"type": "message_stop"}]

    def _failed(self, error: RequestError) -> list[Json]:
        return [error_body(self.request, error)]

    def _message(self) -> Json:
        """As it is before the first token."""
        return {
            "id": self._id,
            "type": "message",
            "role": "assistant",
            "model": self._usage.starts[0].model,
            "content": [],
            "stop_reason": None,
            "stop_sequence": None,
            "usage": {
                "input_tokens": len(self._usage.starts[0].prompt_token_ids),
                "output_tokens": 0,
            },
        }

    def _content(self, block: Block) -> Json:
        if block.kind == "reasoning":
            if self._omits_thinking:
                return {"type": "thinking", "thinking": "", "signature": OMITTED + block.text}
            return {"type": "thinking", "thinking": block.text, "signature": _SIGNATURE}
        if block.kind == "text":
            return {"type": "text", "text": block.text}
        if block.is_cut_short:  # Anthropic's SDKs read the same from the stream's pieces.
            arguments = from_json(block.text, allow_partial=True)
        else:
            arguments = json.loads(block.text or "{}", parse_float=_number)
        return {"type": "tool_use", "id": block.call_id, "name": block.name, "input": arguments}

    def _stop(self) -> Json:
        finish, reason = self._finish, "end_turn"
        if finish.reason == gateway_pb2.FINISH_REASON_TOOL_CALLS:
            reason = "tool_use"
        elif finish.reason == gateway_pb2.FINISH_REASON_LENGTH:
            length = finish.usage.prompt_tokens + finish.usage.completion_tokens
            is_full = length >= self._model.info.max_model_len
            reason = "model_context_window_exceeded" if is_full else "max_tokens"
        elif finish.stop_string:
            reason = "stop_sequence"
        return {"stop_reason": reason, "stop_sequence": finish.stop_string or None}

    def _totals(self) -> Json:
        """Anthropic's `input_tokens` leaves out those that were cached."""
        counts, cached = self._finish.usage, self._finish.cached_tokens
        usage = {
            "input_tokens": counts.prompt_tokens - cached,
            "cache_read_input_tokens": cached,
            "cache_creation_input_tokens": 0,
            "output_tokens": counts.completion_tokens,
            "output_tokens_details": {"thinking_tokens": counts.reasoning_tokens},
        }
        return {"usage": usage, "metrics": self._usage.metrics()}


def _number(text: str) -> float | str:
    """A model may write 1e999, which no float holds."""
    return float(text) if math.isfinite(float(text)) else text


def _delta(block: Block, delta: Json) -> Json:
    return {"type": "content_block_delta", "index": block.index, "delta": delta}
