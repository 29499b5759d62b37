"""Chat choices whose calls take OpenAI's other forms: custom tools, and the older functions."""

from collections.abc import Collection
from typing import Any

from draftwire.v1 import gateway_pb2
from draftwire_gateway.entrypoints.http.common.custom_input import CustomInput
from draftwire_gateway.entrypoints.http.common.json_wire import Json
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
    """Answers a request that has custom tools, whose input is inside the model's JSON."""

    def __init__(self, *args: Any, custom_tools: Collection[str], **settings: Any) -> None:
        super().__init__(*args, **settings)
        self._custom_tools = custom_tools
        self._inputs: dict[int, CustomInput] = {}  # By the call's index.

    def piece(self, chunk: gateway_pb2.Chunk) -> Json:
        item = super().piece(chunk)
        for call in item["delta"].get("tool_calls", ()):
            self._rewrite(call["index"], call)
        return item

    def last_piece(self, finish: gateway_pb2.Finish) -> Json:
        item = super().last_piece(finish)
        rests = {index: reader.flush() for index, reader in self._inputs.items()}
        if calls := [{"index": i, "custom": {"input": rest}} for i, rest in rests.items() if rest]:
            item["delta"]["tool_calls"] = calls
        return item

    def whole(self, chunk: gateway_pb2.Chunk, finish: gateway_pb2.Finish) -> Json:
        item = super().whole(chunk, finish)
        for index, call in enumerate(item["message"].get("tool_calls", ())):
            self._rewrite(index, call)
            if reader := self._inputs.get(index):
                call["custom"]["input"] += reader.flush()
        return item

    def _rewrite(self, index: int, call: Json) -> None:
        """Only a call's first piece has its name and type."""
        if call["function"].get("name") in self._custom_tools:
            self._inputs[index], call["type"] = CustomInput(), "custom"
        if reader := self._inputs.get(index):
            custom = call["custom"] = call.pop("function")
            custom["input"] = reader.feed(custom.pop("arguments"))
