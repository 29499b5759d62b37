"""Chat choices whose calls take OpenAI's other forms: custom tools, and the older functions."""

from collections.abc import Collection
from typing import Any

from draftwire.v1 import gateway_pb2
from draftwire_gateway.entrypoints.http.common.json_wire import Json
from draftwire_gateway.entrypoints.http.common.tools import custom_input
from draftwire_gateway.entrypoints.http.openai.choices import ChatChoice


class FunctionCallChoice(ChatChoice):
    """Answers a request that has `functions`. Such an answer has at most one call."""

    def _chat_item(self, key: str, message: Json, chunk: gateway_pb2.Chunk) -> Json:
        if calls := message.pop("tool_calls", None):
            arguments = "".join(each["function"]["arguments"] for each in calls)
            message["function_call"] = calls[0]["function"] | {"arguments": arguments}
        return super()._chat_item(key, message, chunk)

    def _reasons(self, finish: gateway_pb2.Finish) -> Json:
        is_call = finish.reason == gateway_pb2.FINISH_REASON_TOOL_CALLS
        return super()._reasons(finish) | ({"finish_reason": "function_call"} if is_call else {})


class CustomCallChoice(ChatChoice):
    """A custom tool's input is inside the model's JSON, so a stream sends its calls at the end."""

    def __init__(self, *args: Any, custom_tools: Collection[str], **settings: Any) -> None:
        super().__init__(*args, **settings)
        self._custom_tools = custom_tools
        self._held: dict[int, Json] = {}

    def piece(self, chunk: gateway_pb2.Chunk) -> Json:
        item = super().piece(chunk)
        for call in item["delta"].pop("tool_calls", ()):
            if (held := self._held.setdefault(call["index"], call)) is not call:
                held["function"]["arguments"] += call["function"]["arguments"]
        return item

    def last_piece(self, finish: gateway_pb2.Finish) -> Json:
        item = super().last_piece(finish)
        if self._held:
            item["delta"]["tool_calls"] = list(map(self._in_form, self._held.values()))
        return item

    def whole(self, chunk: gateway_pb2.Chunk, finish: gateway_pb2.Finish) -> Json:
        item = super().whole(chunk, finish)
        if calls := item["message"].get("tool_calls"):
            item["message"]["tool_calls"] = list(map(self._in_form, calls))
        return item

    def _in_form(self, call: Json) -> Json:
        if call["function"]["name"] not in self._custom_tools:
            return call
        function = call.pop("function")
        custom = {"name": function["name"], "input": custom_input(function["arguments"])}
        return call | {"type": "custom", "custom": custom}
