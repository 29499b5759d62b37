"""An answer as OpenAI's Response, or its events."""

import json
import time

from draftwire.v1 import gateway_pb2
from draftwire_gateway.entrypoints.http.common.block_reply import Block, BlockReply
from draftwire_gateway.entrypoints.http.common.custom_input import CustomInput
from draftwire_gateway.entrypoints.http.common.fields import Object
from draftwire_gateway.entrypoints.http.common.json_wire import Json, error_body
from draftwire_gateway.entrypoints.http.common.reply import Exchange
from draftwire_gateway.entrypoints.http.responses.request import ResponsesRequest
from draftwire_gateway.entrypoints.http.responses.tools import (
    BuiltInTool,
    CustomTool,
    FunctionTool,
    Namespace,
)
from draftwire_gateway.errors import RequestError

# For each type of item: how its id starts, its events' name, and the field that has its text.
_ITEMS = {
    "reasoning": ("rs", "response.reasoning_text", "text"),
    "message": ("msg", "response.output_text", "text"),
    "function_call": ("fc", "response.function_call_arguments", "arguments"),
    "custom_tool_call": ("ctc", "response.custom_tool_call_input", "input"),
}
# For each built-in tool: the field of its item that has the arguments, and that field's defaults.
_BUILT_IN_CALLS: dict[str, tuple[str, Json]] = {
    "shell": ("action", {}),
    "local_shell": ("action", {"type": "exec", "env": {}}),
    "apply_patch": ("operation", {}),
}


class ResponsesReply(BlockReply):
    body: ResponsesRequest

    def __init__(self, exchange: Exchange) -> None:
        super().__init__(exchange, "resp_")
        self._created = int(time.time())
        self._sequence_number = 0
        self._tools = self.body.callable_tools()
        # These are the open item's type, and the fields with which its events name it.
        self._type = ""
        self._place: Json = {}
        self._input = CustomInput()

    def _whole(self) -> Json:
        counts = self._finish.usage
        is_cut_short = self._finish.reason == gateway_pb2.FINISH_REASON_LENGTH
        usage = {
            "input_tokens": counts.prompt_tokens,
            "input_tokens_details": {
                "cached_tokens": self._finish.cached_tokens,
                "cache_write_tokens": 0,
            },
            "output_tokens": counts.completion_tokens,
            "output_tokens_details": {"reasoning_tokens": counts.reasoning_tokens},
            "total_tokens": counts.prompt_tokens + counts.completion_tokens,
        }
        return self._response("incomplete" if is_cut_short else "completed") | {
            "incomplete_details": {"reason": "max_output_tokens"} if is_cut_short else None,
            "output": [self._item(block) for block in self._blocks],
            "usage": usage,
            "metrics": self._usage.metrics(),
        }

    def _started(self) -> list[Json]:
        response = self._response("in_progress")
        return [{"type": f"response.{s}", "response": response} for s in ("created", "in_progress")]

    def _opened(self, block: Block) -> list[Json]:
        return [] if self._is_built_in(block) else self._added(block, self._item(block))

    def _added(self, block: Block, item: Json) -> list[Json]:
        item = item | {"status": "in_progress"}
        self._type, self._place = item["type"], {"item_id": item["id"], "output_index": block.index}
        added = {"type": "response.output_item.added", "output_index": block.index, "item": item}
        if block.kind == "call":
            self._input = CustomInput()
            return [added]
        self._place["content_index"] = 0
        part = item["content"].pop()
        return [added, {"type": "response.content_part.added", **self._place, "part": part}]

    def _grew(self, block: Block, text: str) -> list[Json]:
        if self._is_built_in(block):
            return []
        if self._type == "custom_tool_call":
            text = self._input.feed(text)
        return [self._text("delta", "delta", text)] if text else []

    def _closed(self, block: Block) -> list[Json]:
        item = self._item(block)
        done = {"type": "response.output_item.done", "output_index": block.index, "item": item}
        if self._is_built_in(block):
            return [*self._added(block, item), done]
        name = _ITEMS[self._type][2]
        events = [self._text("done", name, item.get(name, block.text))]
        if self._type == "custom_tool_call" and (rest := self._input.flush()):
            events.insert(0, self._text("delta", "delta", rest))
        elif block.kind != "call":
            [part] = item["content"]
            events.append({"type": "response.content_part.done", **self._place, "part": part})
        return [*events, done]

    def _pinged(self) -> list[Json]:
        return [{"type": "response.in_progress", "response": self._response("in_progress")}]

    def _ended(self) -> list[Json]:
        response = self._whole()
        return [{"type": f"response.{response['status']}", "response": response}]

    def _failed(self, error: RequestError) -> list[Json]:
        cause = error_body(self.request, error)["error"]
        other = "invalid_prompt" if error.http_status < 500 else "server_error"
        response = self._response("failed") | {"error": cause | {"code": cause["code"] or other}}
        return [{"type": "response.failed", "response": response}]

    async def _emit(self, events: list[Json], *, more: bool = True) -> None:
        for event in events:
            event["sequence_number"] = self._sequence_number
            self._sequence_number += 1
        await super()._emit(events, more=more)

    def _text(self, step: str, name: str, text: str) -> Json:
        event = {"type": f"{_ITEMS[self._type][1]}.{step}", **self._place, name: text}
        if self._type == "message":
            event["logprobs"] = []
        return event

    def _item(self, block: Block) -> Json:
        item: Json
        if block.kind == "reasoning":
            content = [{"type": "reasoning_text", "text": block.text}]
            item = {"type": "reasoning", "summary": [], "content": content}
        elif block.kind == "text":
            part = {"type": "output_text", "text": block.text, "annotations": [], "logprobs": []}
            item = {"type": "message", "role": "assistant", "content": [part]}
        else:
            item = self._call(block)
        prefix = _ITEMS[item["type"]][0] if item["type"] in _ITEMS else "tc"
        item_id = f"{prefix}_{self._id.removeprefix('resp_')}{block.index}"
        return {
            "id": item_id,
            **item,
            "status": "incomplete" if block.is_cut_short else "completed",
        }

    def _is_built_in(self, block: Block) -> bool:
        """Such a call is held back until it is whole, since its arguments are not text."""
        return block.name in self._tools and isinstance(self._tools[block.name].tool, BuiltInTool)

    def _call(self, block: Block) -> Json:
        # Clients run a built-in call whatever its status, so one that is cut off is a function's.
        if self._is_built_in(block) and not block.is_cut_short:
            field, defaults = _BUILT_IN_CALLS[block.name]
            arguments = defaults | json.loads(block.text)
            return {"type": f"{block.name}_call", "call_id": block.call_id, field: arguments}
        tool, namespace = self._tools.get(block.name, (None, None))
        call = {"call_id": block.call_id, "name": tool.name if tool else block.name}
        if namespace:
            call["namespace"] = namespace.name
        if not isinstance(tool, CustomTool):
            return {"type": "function_call", **call, "arguments": block.text}
        reader = CustomInput()
        return {
            "type": "custom_tool_call",
            **call,
            "input": reader.feed(block.text) + reader.flush(),
        }

    def _response(self, status: str) -> Json:
        body, choice = self.body, self.body.tool_choice
        return {
            "id": self._id,
            "object": "response",
            "created_at": self._created,
            "model": self._usage.starts[0].model,
            "status": status,
            "error": None,
            "incomplete_details": None,
            "output": [],
            "usage": None,
            "store": False,
            "instructions": body.instructions or None,
            "max_output_tokens": body.max_output_tokens,
            "metadata": json.loads(body.metadata),
            "parallel_tool_calls": body.parallel_tool_calls,
            "temperature": body.temperature,
            "top_p": body.top_p,
            "tool_choice": choice if isinstance(choice, str) else _as_given(choice),
            "tools": [_as_given(tool) for tool in body.tools],
        }


def _as_given(tool: Object) -> Json:
    given = tool.model_dump(exclude_unset=True, exclude={"tools"})
    if isinstance(tool, FunctionTool):
        given["parameters"] = json.loads(tool.parameters or "null")
    elif isinstance(tool, Namespace):
        given["tools"] = [_as_given(member) for member in tool.tools]
    return given
