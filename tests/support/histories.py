"""One history as each API's client would send it, and as the gateway then reads it."""

import json

from draftwire.client.options import build_request
from draftwire_gateway.entrypoints.http.anthropic.request import MessagesRequest
from draftwire_gateway.entrypoints.http.openai.chat_request import ChatRequest
from draftwire_gateway.entrypoints.http.responses.request import ResponsesRequest


def _grpc(messages, tools, variables):
    return build_request(messages, {"tools": tools, "template_variables": variables}).chat


def _chat(messages, tools, variables):
    def nested(call):
        return {"id": call["id"], "function": {key: call[key] for key in ("name", "arguments")}}

    messages = [m | {"tool_calls": list(map(nested, m.get("tool_calls", ())))} for m in messages]
    return _read(ChatRequest, variables, messages=messages, tools=[{"function": t} for t in tools])


def _messages(messages, tools, variables):
    def blocks(message):
        text = message.get("content", "")
        if message["role"] == "tool":
            yield {"type": "tool_result", "tool_use_id": message["tool_call_id"], "content": text}
            return
        if thought := message.get("reasoning"):
            yield {"type": "thinking", "thinking": thought}
        if text or "tool_calls" not in message:
            yield {"type": "text", "text": text}
        for call in message.get("tool_calls", ()):
            arguments = json.loads(call["arguments"])
            yield {"type": "tool_use", "id": call["id"], "name": call["name"], "input": arguments}

    roles = {"tool": "user", "developer": "system"}
    turns = [{"role": roles.get(m["role"], m["role"]), "content": [*blocks(m)]} for m in messages]
    tools = [
        {
            "name": tool["name"],
            "description": tool["description"],
            "input_schema": tool["parameters"],
        }
        for tool in tools
    ]
    return _read(MessagesRequest, variables, messages=turns, tools=tools, max_tokens=1)


def _responses(messages, tools, variables):
    def items(message):
        text = message.get("content", "")
        if message["role"] == "tool":
            yield {
                "type": "function_call_output",
                "call_id": message["tool_call_id"],
                "output": text,
            }
            return
        if thought := message.get("reasoning"):
            yield {"type": "reasoning", "content": [{"type": "reasoning_text", "text": thought}]}
        if text or "tool_calls" not in message:
            yield {"role": message["role"], "content": text}
        for call in message.get("tool_calls", ()):
            yield call | {"type": "function_call", "call_id": call["id"]}

    given = [item for message in messages for item in items(message)]
    tools = [tool | {"type": "function"} for tool in tools]
    return _read(ResponsesRequest, variables, input=given, tools=tools)


def _read(api, variables, **body):
    [request] = api.model_validate(body | {"chat_template_kwargs": variables}).to_requests(0)
    return request.chat


APIS = {"grpc": _grpc, "chat": _chat, "messages": _messages, "responses": _responses}
